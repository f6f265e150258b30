"""Real processes that stay up between tests, and what they run."""

import datetime
import multiprocessing
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import opregistry
from ops_common._linear import split
from ops_common.testing import Example
from ops_common.testing._accuracy import cotangent, differentiate

_TIMEOUT = 300
_groups: dict[int, Any] = {}


def _start(rank: int, ranks: int, folder: Path, backend: str) -> None:
    from conftest import hasten_interpreter

    warnings.filterwarnings("ignore", module="triton.runtime.interpreter")
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True, warn_only=True)
    hasten_interpreter(setattr)
    # Short shards are cut too.
    split.SHORTEST_SPAN = split.LONGEST_UNSPLIT = 64
    timeout = datetime.timedelta(seconds=_TIMEOUT)
    dist.init_process_group(backend, f"file://{folder}/store", timeout, ranks, rank)
    # The smaller groups are the last processes, so that their ranks differ from the global ones.
    _groups.update({n: dist.new_group(range(ranks - n, ranks)) for n in range(1, ranks + 1)})


def _serve(function: Callable[..., Any], ranks: int, *args: Any) -> Any:
    try:
        return function(_groups[ranks], *args)
    except (TypeError, ValueError) as error:
        return error


class Ranks:
    def __init__(self, count: int, folder: Path, backend: str) -> None:
        self._pools = [multiprocessing.get_context("spawn").Pool(1) for _ in range(count)]
        jobs = [
            x.apply_async(_start, (i, count, folder, backend)) for i, x in enumerate(self._pools)
        ]
        for job in jobs:
            job.get(_TIMEOUT)

    def __call__(self, count: int, function: Callable[..., Any], *args: Any) -> list[Any]:
        """`function(group, *args)` on that many ranks: their results, or their argument errors."""
        jobs = [x.apply_async(_serve, (function, count, *args)) for x in self._pools[-count:]]
        return [job.get(_TIMEOUT) for job in jobs]

    def close(self) -> None:
        for pool in self._pools:
            pool.terminate()


def time_axis(example: Example, name: str) -> int:
    """That of an argument, or of a result of `differentiate`. It is −1 for replicated ones."""
    axes = {"doc_ids": "bt", **example.axes}
    axes |= {f"d{n}": x for n, x in axes.items()}
    axes |= {f"output{i}": x for i, x in enumerate(example.output_axes)}
    return axes.get(name, "").find("t")


def shards(x: Tensor, axis: int, ranks: int, layout: str = "contiguous") -> list[Tensor]:
    """Each rank's. Like `whole`, it shares no code with the package's layouts."""
    if layout == "contiguous":
        return list(x.tensor_split(ranks, axis))
    parts = x.tensor_split(2 * ranks, axis)
    return [torch.cat([parts[rank], parts[-1 - rank]], axis) for rank in range(ranks)]


def whole(pieces: list[Tensor], axis: int, layout: str = "contiguous") -> Tensor:
    """From each rank's shard."""
    if layout == "zigzag":
        early, late = zip(*(x.tensor_split(2, axis) for x in pieces), strict=True)
        pieces = [*early, *reversed(late)]
    return torch.cat(pieces, axis)


def layout_of(example: Example) -> str:
    return example.arguments.get("cp_layout", "contiguous")


def own_arguments(group: Any, example: Example, device: str) -> dict[str, Any]:
    arguments, layout = {"cp_group": group, **example.arguments}, layout_of(example)
    for name, x in arguments.items():
        if isinstance(x, Tensor):
            axis = time_axis(example, name)
            part = x if axis < 0 else shards(x, axis, group.size(), layout)[group.rank()]
            arguments[name] = part.to(device)
    return arguments


def run_shard(
    group: Any, name: str, example: Example, device: str, wrap: Callable[..., Any] | None = None
) -> dict[str, Tensor]:
    """The ranks' incoming gradients add up to those of the whole call."""
    rank, ranks = group.rank(), group.size()

    def incoming(i: int, x: Tensor) -> Tensor:
        if (axis := time_axis(example, f"output{i}")) < 0:
            return cotangent(i, x) * (2 - ranks if rank == 0 else 1)
        row = cotangent(i, torch.cat([x] * ranks, axis))
        return shards(row, axis, ranks, layout_of(example))[rank]

    function = wrap(opregistry.get(name)) if wrap else opregistry.get(name)
    results = differentiate(function, own_arguments(group, example, device), incoming)
    return {name: x.cpu() for name, x in results.items()}


def run_own(group: Any, calls: list[tuple[str, dict[str, Any]]], compile: bool = False) -> None:
    """Each rank has a call of its own."""
    name, arguments = calls[group.rank()]
    function = opregistry.get(name)
    if compile:
        torch.compiler.reset()
        function = torch.compile(function, backend="aot_eager")
    function(**arguments, cp_group=group)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")


def checkpointed(function: Callable[..., Any]) -> Callable[..., Any]:
    from torch.utils.checkpoint import checkpoint

    return lambda **arguments: checkpoint(function, use_reentrant=False, **arguments)


def replay_graph(group: Any, name: str, example: Example) -> dict[str, Tensor]:
    """A forward and backward captured on zeros, and replayed on the example with no host wait."""
    function, given = opregistry.get(name), own_arguments(group, example, "cuda")
    static = {n: torch.zeros_like(x) if isinstance(x, Tensor) else x for n, x in given.items()}
    incoming: dict[int, Tensor] = {}
    differentiate(function, static, lambda i, x: incoming.setdefault(i, cotangent(i, x)))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = differentiate(function, static, lambda i, x: incoming[i])
    for n, x in given.items():
        if isinstance(x, Tensor):
            static[n].copy_(x)
    graph.replay()
    return {name: x.cpu() for name, x in results.items()}
