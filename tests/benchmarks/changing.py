"""Time eager calls whose length, or a decode step's batch size, has not been seen before.

Each time is the wall time of one call, from an idle GPU until it is idle again.
"""

import argparse
import contextlib
import dataclasses
import functools
import random
import resource
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import opregistry
from ops_common.testing._accuracy import relative_error
from tests.benchmarks import decode, dplr, eva, measure, schedule, wy
from tests.benchmarks.rows import Call, Tensors

# Each op's heads, its time axis, and its options.
OPS: dict[str, tuple[Any, int, dict[str, Any]]] = {
    "chunk_gated_delta_rule": (wy.ROWS["G2"], 1, {"use_qk_l2norm_in_kernel": True}),
    "chunk_rwkv7": (dplr.ROWS["R3"], 1, {}),
    "eva_attention": (eva.ROWS["E1"], 2, {"window_size": 2048, "chunk_size": 16}),
}
REPEATED, SHORTEST, LONGEST = 2000, 1500, 2500
_ROUNDS, _CALLS = 8, 15
_MANY = 10_000

Report = dict[str, dict[str, dict[str, float]]]
"""By op, then by version, each figure."""


@functools.cache
def _inputs(name: str, device: str) -> tuple[Tensors, list[Tensor]]:
    return dataclasses.replace(OPS[name][0], length=_MANY).make_inputs(device)


def packed_call(name: str, length: int, device: str = "cuda") -> tuple[Call, list[Tensor]]:
    """Three sequences of this many tokens in all."""
    (_, axis, options), (inputs, d_outs) = OPS[name], _inputs(name, device)

    def cut(x: Tensor) -> Tensor:
        return (x if x.dim() == 5 else x.narrow(axis, 0, length)).detach().clone()

    leaves = {n: cut(x).requires_grad_() for n, x in inputs.items()}
    offsets = torch.tensor([0, length // 5, length // 2, length], device=device)
    run = functools.partial(opregistry.get(name), **leaves, cu_seqlens=offsets, **options)
    return Call(run, leaves), [cut(x) for x in d_outs]


def _wall_us(function: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    function()
    torch.cuda.synchronize()
    return (time.perf_counter() - started) * 1e6


def _parts(name: str, size: int) -> dict[str, Callable[[], Any]]:
    if name in decode.RULES:
        return {"step": functools.partial(opregistry.get(name), **decode.rule_call(name, size))}
    call, d_outs = packed_call(name, size)
    return {"forward": torch.no_grad()(call.run), "training": lambda: measure.step(call, d_outs)}


def _error(name: str, length: int) -> float:
    """The worst of the output's and the gradients', against the PyTorch backend in float64."""
    call, d_outs = packed_call(name, length)
    wide = {n: x.detach().double().requires_grad_() for n, x in call.leaves.items()}
    changes: dict[str, Any] = wide | {"backend": "torch"}
    reference = Call(functools.partial(call.run, **changes), wide)
    results = measure.step(call, d_outs)
    expected = measure.step(reference, [x.double() for x in d_outs])
    return measure.worst(relative_error(results[n], x) for n, x in expected.items())


def warm_up(name: str) -> dict[str, float]:
    for size in (1, 2, 64) if name in decode.RULES else (SHORTEST, REPEATED, LONGEST):
        for part in _parts(name, size).values():
            part()
    if name in decode.RULES:
        return {"error": decode.rule_error(name, decode.rule_call(name, 3))}
    return {"error": _error(name, 2117)}


def kernels_alone(name: str) -> dict[str, float]:
    """How many kernels, copies and fills a call runs, and the sum of their times."""
    figures: dict[str, float] = {}
    for label, part in _parts(name, REPEATED).items():
        part()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            _wall_us(part)
        events = [x for x in profile.events() or [] if x.device_type.name == "CUDA"]
        figures[f"{label} launches"] = len(events)
        figures[f"{label} kernels"] = sum(x.device_time for x in events)
    return figures


def one_round(name: str, sizes: list[int]) -> dict[str, list[float]]:
    """Each part gets sizes of its own. A decode step's are also timed once they are old."""
    times: dict[str, list[float]] = {}
    if name in decode.RULES:
        for label in "new", "second", "repeated":
            steps = [_parts(name, size)["step"] for size in sizes]
            _wall_us(_parts(name, 2)["step"])  # the first call after making inputs is slow
            times[f"step {label}"] = [_wall_us(step) for step in steps]
        return times
    for i, label in enumerate(["forward", "training"]):
        same = [_parts(name, REPEATED)[label] for _ in sizes[i::2]]
        new = [_parts(name, size)[label] for size in sizes[i::2]]
        for part in same[:3]:
            part()
        times[f"{label} repeated"] = [_wall_us(part) for part in same]
        times[f"{label} new"] = [_wall_us(part) for part in new]
    return times


def growth(name: str) -> dict[str, float]:
    """In MiB, from the first thousand of 10,000 training calls at different lengths to the last."""
    marks = []
    for i, length in enumerate(random.Random(0).sample(range(1, _MANY + 1), _MANY), 1):
        measure.parts(*packed_call(name, length))[1]()
        if i in (1000, _MANY):
            host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
            marks.append((host, torch.cuda.memory_allocated() / 2**20))
    return {"host growth": marks[1][0] - marks[0][0], "GPU growth": marks[1][1] - marks[0][1]}


def run(baseline: Path | None) -> Report:
    """All processes compile at once. Then the versions take turns, so that they meet one host."""
    versions: dict[str, list[Path]] = {"ours": []}
    versions |= {"baseline": [baseline]} if baseline else {}
    names, choose = [*OPS, *decode.RULES], random.Random(0)
    with contextlib.ExitStack() as stack:
        workers = {
            (n, v): stack.enter_context(schedule.start_worker(versions[v]))
            for n in names
            for v in versions
        }
        jobs = {key: worker.apply_async(warm_up, key[:1]) for key, worker in workers.items()}
        report: Report = {n: {v: jobs[n, v].get() for v in versions} for n in names}
        for name in names:
            unseen = range(3, 64) if name in decode.RULES else range(SHORTEST + 1, LONGEST)
            count = 2 * _CALLS * _ROUNDS if name in OPS else len(unseen)
            sizes = choose.sample([x for x in unseen if x not in (REPEATED, 2117)], count)
            rounds: dict[str, list[dict[str, list[float]]]] = {version: [] for version in versions}
            for i in range(_ROUNDS):
                for version, found in rounds.items():
                    found.append(workers[name, version].apply(one_round, (name, sizes[i::_ROUNDS])))
            for version, found in rounds.items():
                for label in found[0]:
                    times = [us for times in found for us in times[label]]
                    report[name][version][label] = statistics.median(times)
        for name in OPS:
            report[name]["ours"] |= workers[name, "ours"].apply(growth, (name,))
            for version in versions:
                report[name][version] |= workers[name, version].apply(kernels_alone, (name,))
    return report


def table(report: Report) -> str:
    lines = [
        "| op | | launches | the kernels alone, µs | a repeated size, µs | a new size, µs | error "
        "| growth over 10,000 lengths, MiB: host, GPU |",
        "| --- " * 8 + "|",
    ]
    for name, versions in report.items():
        for version, x in versions.items():
            cells = [
                " / ".join(f"{value:,.0f}" for label, value in x.items() if label.endswith(column))
                for column in ("launches", "kernels", "repeated", "new")
            ]
            grown = ", ".join(f"{value:.1f}" for label, value in x.items() if "growth" in label)
            lines.append(
                f"| {' | '.join([f'`{name}`', version, *cells])} | {x['error']:.1e} | {grown} |"
            )
    return "\n".join(lines)


def add_baseline_option(parser: argparse.ArgumentParser) -> None:
    def checkout(text: str) -> Path:
        if not Path(text, "common/src").is_dir():
            raise argparse.ArgumentTypeError(f"must be a checkout of this repository, got {text}")
        return Path(text).resolve()

    help = "another checkout, whose ops are timed beside ours at lengths that change"
    parser.add_argument("--baseline", type=checkout, metavar="CHECKOUT", help=help)


def main() -> None:
    parser = argparse.ArgumentParser("python -m tests.benchmarks.changing", description=__doc__)
    add_baseline_option(parser)
    args = parser.parse_args()
    measure.require_gpu(parser)
    print(f"{torch.cuda.get_device_name()}\n\n{table(run(args.baseline))}")


if __name__ == "__main__":
    main()
