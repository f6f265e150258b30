"""Time the rows under several versions side by side: other releases of Triton, or other commits."""

import argparse
import contextlib
import dataclasses
import os
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

from tests.benchmarks import measure, schedule
from tests.benchmarks.__main__ import ROWS
from tests.benchmarks.rows import Call

_ROUNDS = 2
_parts: list[Callable[[], Any]] = []


def _call(row: Any) -> tuple[Call, list[Tensor]]:
    inputs, d_outs = row.make_inputs("cuda")
    return next(iter(row.contenders(False, None).values()))(row, inputs), d_outs


def compile_rows(names: list[str]) -> None:
    """Fill Triton's cache. A short call compiles the same kernels as a long one."""
    for name in names:
        short = {"length": 256} | ({"document_ends": (9, 256)} if _is_packed(name) else {})
        for part in measure.parts(*_call(dataclasses.replace(ROWS[name], **short))):
            part()


def _is_packed(name: str) -> bool:
    return bool(getattr(ROWS[name], "document_ends", None))


def prepare(name: str) -> dict[str, Any]:
    _parts.clear()
    measure.free_memory()
    call, d_outs = _call(ROWS[name])
    _parts.extend(measure.parts(call, d_outs))
    results = measure.step(call, d_outs)
    error = measure.worst(measure.errors(ROWS[name], results, call.leaves, d_outs).values())
    checked = [ROWS[name].checked_part(x).contiguous().view(torch.uint8) for x in results.values()]
    checksum = zlib.crc32(b"".join(x.cpu().numpy().tobytes() for x in checked))
    del results
    figures = {"error": error, "peak": measure.peak_mib(call, d_outs)}
    return figures | {"checksum": checksum, "triton": triton.__version__}


def time_parts() -> list[float]:
    return [measure.median(part) for part in _parts]


def _version(text: str) -> tuple[str, list[Path]]:
    name, _, folders = text.partition("=")
    paths = [Path(folder) for folder in folders.split(os.pathsep) if folder]
    if missing := [str(path) for path in paths if not path.is_dir()]:
        raise argparse.ArgumentTypeError(f"must name folders, got {', '.join(missing)}")
    return name, paths


def main() -> None:
    parser = argparse.ArgumentParser("python -m tests.benchmarks.versions", description=__doc__)
    help = (
        "a name, and the folders to import from first: a checkout, or where a Triton is installed"
    )
    parser.add_argument("versions", nargs="+", type=_version, metavar="NAME[=FOLDERS]", help=help)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    args = parser.parse_args()
    measure.require_gpu(parser)

    def compile_share(paths: list[Path], names: list[str]) -> None:
        with schedule.start_worker(paths) as process:
            process.apply(compile_rows, (names,))

    shares = min(max((os.cpu_count() or 1) // len(args.versions), 1), len(args.rows))
    jobs = [(paths, args.rows[i::shares]) for _, paths in args.versions for i in range(shares)]
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(jobs)) as threads:
        workers = {name: stack.enter_context(schedule.start_worker(x)) for name, x in args.versions}
        list(threads.map(compile_share, *zip(*jobs, strict=True)))
        print(f"{torch.cuda.get_device_name()}\n")
        print("| row | version | Triton | forward, ms | with backward, ms | peak, MiB ", end="")
        print("| worst error | checksum |\n" + "| --- " * 8 + "|")
        for row in args.rows:
            pending = {name: x.apply_async(prepare, (row,)) for name, x in workers.items()}
            found = {name: job.get() for name, job in pending.items()}
            rounds = [{n: x.apply(time_parts) for n, x in workers.items()} for _ in range(_ROUNDS)]
            for name, x in found.items():
                forward, training = map(min, zip(*(times[name] for times in rounds), strict=True))
                cells = f"{forward:.3f} | {training:.3f} | {x['peak']:,.0f} | {x['error']:.1e}"
                line = f"| {row} | {name} | {x['triton']} | {cells} | {x['checksum']:08x} |"
                print(line, flush=True)


if __name__ == "__main__":
    main()
