"""Time our ops and their peers on this GPU, with accuracy, peak memory and the hardware floor."""

import argparse
import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

import torch
import triton

from tests.benchmarks import changing, charts, curves, dplr, eva, kda, measure, schedule, wy
from tests.benchmarks.rows import Contender, Row

ROWS: dict[str, Any] = eva.ROWS | wy.ROWS | dplr.ROWS | kda.ROWS


def groups(contenders: dict[str, dict[str, Contender]]) -> list[list[tuple[str, str]]]:
    """The rows and names that run together, sized for 16 cores and an 80 GB GPU.

    The delta rules' peers take minutes to compile, so they all do that at once, after our ops.
    """
    found: list[list[tuple[str, str]]] = [[], [], []]
    for row, names in contenders.items():
        for place, name in enumerate(names):
            found[0 if row in eva.ROWS else 1 + (place > 0)].append((row, name))
    return [group for group in found if group]


def floor(row: Row, ceilings: dict[str, float]) -> dict[str, float]:
    return {
        f"{part}_ms": max(flops / ceilings["flops_per_ms"], size / ceilings["bytes_per_ms"])
        for part, (flops, size) in row.work().items()
    }


def _best_times(result: dict[str, Any]) -> list[str]:
    return [f"{min(result[part]):.2f}" for part in ("forward_ms", "training_ms", "threaded_ms")]


def table(report: dict[str, Any]) -> str:
    lines = [
        "| row | | forward, ms | with backward, ms | the same, two threads | peak, MiB "
        "| first call, s | output error | worst gradient error |",
        "| --- " * 9 + "|",
    ]
    for name, row in report["rows"].items():
        cells = [["floor", *(f"{ms:.2f}" for ms in row["floor"].values()), *[""] * 5]]
        for contender, r in row["results"].items():
            if "failure" in r:
                cells.append([contender, f"failed: {r['failure']}"])
                continue
            errors = torch.tensor(list(r["errors"].values()))
            of_output = torch.tensor([name.startswith("out") for name in r["errors"]])
            # Unlike `max`, a tensor's keeps a NaN.
            worst = [f"{errors[part].max():.1e}" for part in (of_output, ~of_output)]
            costs = [f"{r['peak_mib']:,.0f}", f"{r['first_call_s']:.0f}"]
            cells.append([contender, *_best_times(r), *costs, *worst])
            for variation, times in r.get("variations", {}).items():
                cells.append([f"{contender}, {variation}", *_best_times(times), "", "", "", ""])
        lines += [f"| {' | '.join([name, *line])} |" for line in cells]
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser("python -m tests.benchmarks", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument(
        "--no-peers", action="store_true", help="leave out FlexAttention, fla and FlashQLA"
    )
    files = f"EvaByte's {' and '.join(eva.UPSTREAM_FILES)}, or fla's {wy.UPSTREAM_FILE}"
    parser.add_argument("--upstream", type=Path, help=f"a folder with {files}")
    parser.add_argument("--json", type=Path, default=Path("benchmark.json"), help="file to write")
    more = "also sweep lengths and correlated keys, and draw everything in this folder"
    parser.add_argument("--charts", type=Path, help=more)
    parser.add_argument("--timeout", type=float, default=900, help="seconds allowed to compile")
    changing.add_baseline_option(parser)
    args = parser.parse_args()

    contenders = {row: ROWS[row].contenders(not args.no_peers, args.upstream) for row in args.rows}
    if args.upstream and all(
        row.contenders(False, args.upstream).keys() == row.contenders(False, None).keys()
        for row in ROWS.values()
    ):
        parser.error(f"--upstream must hold {files}, got {args.upstream}")
    if args.json.is_dir() or not args.json.parent.is_dir():
        parser.error(f"--json must be a file in an existing folder, got {args.json}")
    if args.charts and not args.charts.is_dir():
        parser.error(f"--charts must be an existing folder, got {args.charts}")
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a GPU, and PyTorch finds none")

    ceilings = measure.ceilings()
    measure.free_memory()
    report: dict[str, Any] = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "ceilings": ceilings,
        "rows": {
            row: {
                "shape": dataclasses.asdict(ROWS[row]),
                "floor": floor(ROWS[row], ceilings),
                "results": {name: {} for name in contenders[row]},
            }
            for row in args.rows
        },
    }
    results = []
    for group in groups(contenders):
        entries = [
            schedule.Entry(
                ROWS[row],
                contenders[row][name],
                swept=args.charts is not None and row in curves.ROWS,
                result=report["rows"][row]["results"][name],
            )
            for row, name in group
        ]
        for _ in schedule.run(entries, args.timeout):
            args.json.write_text(json.dumps(report, indent=1) + "\n")
        results += [x.result for x in entries]
    print(table(report), flush=True)
    if args.rows == list(ROWS) or args.baseline:
        report["changing"] = changing.run(args.baseline)
        args.json.write_text(json.dumps(report, indent=1) + "\n")
        print(f"\n{changing.table(report['changing'])}")
    if args.charts:
        charts.draw(report["rows"], args.charts)
    return int(any("failure" in result for result in results))


if __name__ == "__main__":
    sys.exit(main())
