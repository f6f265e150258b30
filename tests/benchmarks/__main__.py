"""Time our ops and their peers on this GPU, with accuracy, peak memory and the hardware floor."""

import argparse
import contextlib
import dataclasses
import json
import multiprocessing
import sys
import tempfile
import time
from multiprocessing.pool import AsyncResult
from pathlib import Path
from typing import Any

import torch
import triton
from tqdm import tqdm

from tests.benchmarks import charts, curves, dplr, eva, measure, wy
from tests.benchmarks.rows import Contender, Row

ROWS: dict[str, Any] = eva.ROWS | wy.ROWS | dplr.ROWS

Key = tuple[str, str]
Results = dict[Key, dict[str, Any]]


def run(contenders: dict[str, dict[str, Contender]], timeout: float, with_curves: bool) -> Results:
    """A contender that fails or stalls gets that as its result, and the rest go on."""
    results: Results = {(row, name): {} for row in contenders for name in contenders[row]}
    with contextlib.ExitStack() as stack:
        workers, warming = {}, {}
        for row, name in results:
            cache = stack.enter_context(tempfile.TemporaryDirectory())
            workers[row, name] = stack.enter_context(multiprocessing.get_context("spawn").Pool(1))
            job = ROWS[row], contenders[row][name], cache
            warming[row, name] = workers[row, name].apply_async(measure.warm_up, job)

        def record(key: Key, job: AsyncResult[Any], seconds: float, result: dict[str, Any]) -> bool:
            try:
                result |= job.get(max(seconds, 0))
            except Exception as error:
                result["failure"] = repr(error)
                workers[key].terminate()
            return "failure" not in result

        deadline = time.monotonic() + timeout
        for key in tqdm(results, "compiling"):
            record(key, warming[key], deadline - time.monotonic(), results[key])
        for key in tqdm(results, "timing"):
            if "failure" not in results[key]:
                record(key, workers[key].apply_async(measure.time_prepared), timeout, results[key])
        for key in tqdm([x for x in results if with_curves and x[0] in curves.ROWS], "curves"):
            row, name = key
            for curve, function, at in (
                curves.points(ROWS[row]) if "peak_mib" in results[key] else ()
            ):
                point: dict[str, Any] = {"at": at}
                results[key].setdefault(curve, []).append(point)
                arguments = ROWS[row], contenders[row][name], at
                if not record(key, workers[key].apply_async(function, arguments), timeout, point):
                    break
    return results


def floor(row: Row, ceilings: dict[str, float]) -> dict[str, float]:
    return {
        f"{part}_ms": max(flops / ceilings["flops_per_ms"], size / ceilings["bytes_per_ms"])
        for part, (flops, size) in row.work().items()
    }


def _best_times(result: dict[str, Any]) -> list[str]:
    return [f"{min(result[part]):.2f}" for part in ("forward_ms", "training_ms")]


def table(report: dict[str, Any]) -> str:
    lines = [
        "| row | | forward, ms | with backward, ms | peak, MiB | first call, s "
        "| output error | worst gradient error |",
        "| --- " * 8 + "|",
    ]
    for name, row in report["rows"].items():
        cells = [["floor", *(f"{ms:.2f}" for ms in row["floor"].values()), "", "", "", ""]]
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
    parser.add_argument("--timeout", type=float, default=600, help="seconds allowed to compile")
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

    results: Results = {}
    # One package's rows at a time, or their processes would not fit in a GPU's memory.
    for rows in (eva.ROWS, wy.ROWS, dplr.ROWS):
        chosen = {row: contenders[row] for row in contenders if row in rows}
        results |= run(chosen, args.timeout, with_curves=args.charts is not None)
    ceilings = measure.ceilings()
    report: dict[str, Any] = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "ceilings": ceilings,
        "rows": {
            row: {
                "shape": dataclasses.asdict(ROWS[row]),
                "floor": floor(ROWS[row], ceilings),
                "results": {name: results[row, name] for name in contenders[row]},
            }
            for row in args.rows
        },
    }
    args.json.write_text(json.dumps(report, indent=1) + "\n")
    print(table(report))
    if args.charts:
        charts.draw(report["rows"], args.charts)
    return int(any("failure" in result for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
