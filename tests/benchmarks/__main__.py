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
from tests.benchmarks.rows import Row

ROWS: dict[str, Any] = eva.ROWS | wy.ROWS | dplr.ROWS | kda.ROWS


def floor(row: Row, ceilings: dict[str, float]) -> dict[str, float]:
    return {
        f"{part}_ms": max(flops / ceilings["flops_per_ms"], size / ceilings["bytes_per_ms"])
        for part, (flops, size) in row.work().items()
    }


def _best_times(result: dict[str, Any]) -> list[str]:
    parts = "forward_ms", "training_ms", "threaded_ms"
    return [f"{min(result[part]):.2f}" if part in result else "" for part in parts]


def _worst(errors: dict[str, float], of_output: bool) -> str:
    found = [error for name, error in errors.items() if name.startswith("out") == of_output]
    return f"{measure.worst(found):.1e}" if found else ""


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
            if not r:
                cells.append([contender, "not run"])
                continue
            worst = [_worst(r["errors"], of_output) for of_output in (True, False)]
            costs = [f"{r['peak_mib']:,.0f}" if "peak_mib" in r else "", f"{r['first_call_s']:.0f}"]
            cells.append([contender, *_best_times(r), *costs, *worst])
            for variation, times in r.get("variations", {}).items():
                cells.append([f"{contender}, {variation}", *_best_times(times), "", "", "", ""])
        lines += [f"| {' | '.join([name, *line])} |" for line in cells]
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser("python -m tests.benchmarks", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    peers = "leave out FlexAttention, fla, FlashQLA, FlashInfer and cuDNN"
    parser.add_argument("--no-peers", action="store_true", help=peers)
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
    measure.require_gpu(parser)

    rows: dict[str, Any] = {
        row: {"shape": dataclasses.asdict(ROWS[row]), "floor": {}, "results": {}}
        for row in contenders
    }
    report: dict[str, Any] = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "rows": rows,
    }
    entries = [
        schedule.Entry(
            name,
            ROWS[row],
            contender,
            swept=args.charts is not None and row in curves.ROWS,
            result=rows[row]["results"].setdefault(name, {}),
        )
        for row in rows
        for name, contender in contenders[row].items()
    ]

    def save() -> None:
        args.json.write_text(json.dumps(report, indent=1) + "\n")

    with schedule.compiled(entries, args.timeout, save) as jobs:
        report["ceilings"] = measure.ceilings()
        measure.free_memory()
        for row in rows:
            rows[row]["floor"] = floor(ROWS[row], report["ceilings"])
        schedule.take_turns(jobs, args.timeout, save)
    print(table(report), flush=True)
    if args.rows == list(ROWS) or args.baseline:
        report["changing"] = changing.run(args.baseline)
        save()
        print(f"\n{changing.table(report['changing'])}")
    if args.charts:
        charts.draw(report["rows"], args.charts)
    return int(any("failure" in x.result for x in entries))


if __name__ == "__main__":
    sys.exit(main())
