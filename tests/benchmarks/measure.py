"""Timers, and the time, memory and errors of one contender on one row."""

import argparse
import contextlib
import dataclasses
import fcntl
import gc
import itertools
import math
import os
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import triton
from torch import Tensor
from triton.testing import do_bench

from ops_common.testing._accuracy import relative_error, tensors
from tests.benchmarks.rows import Call, Contender, Row, Tensors

# A busy H100 reaches its power limit and slows by up to 13%, so each timing starts rested.
_REST_SECONDS = 0.5
# A check takes up to 12 GB, and the other processes hold about half of an 80 GB card.
_CHECKS_AT_ONCE = 3
_TRIES_FOR_MEMORY = 20


def require_gpu(parser: argparse.ArgumentParser) -> None:
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a GPU, and PyTorch finds none")


def worst(errors: Iterable[float]) -> float:
    """Unlike `max`, this keeps a NaN."""
    return float(torch.tensor(list(errors)).max())


def median(function: Callable[[], Any]) -> float:
    """In ms."""
    time.sleep(_REST_SECONDS)
    return do_bench(function, return_mode="median")


def medians(function: Callable[[], Any]) -> list[float]:
    return [median(function), median(function)]


def graphed(function: Callable[[], Any]) -> float:
    """The median in a CUDA graph, where the host takes no time."""
    function()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        function()
    return median(graph.replay)


def eager_us(function: Callable[[], Any], calls: int = 500, rounds: int = 7) -> float:
    """Wall time for each of many calls in a row, which at batch 1 is the host's."""
    times = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(calls):
            function()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - started) / calls * 1e6)
    return statistics.median(times)


def ceilings() -> dict[str, float]:
    """What this GPU reaches on a large bfloat16 matrix product and on a large copy."""
    a, b = torch.randn(2, 8192, 8192, dtype=torch.bfloat16, device="cuda")
    source, target = torch.randn(2, 2**28, device="cuda")
    return {
        "flops_per_ms": 2 * 8192**3 / min(medians(lambda: a @ b.T)),
        "bytes_per_ms": 2 * source.nbytes / min(medians(lambda: target.copy_(source))),
    }


def step(call: Call, d_outs: list[Tensor]) -> Tensors:
    """A forward and, if it has one, a backward. The outputs are `out`, `out1` and so on."""
    outs = tensors(call.run())
    grads = torch.autograd.grad(outs, list(call.leaves.values()), d_outs) if call.leaves else ()
    results = {f"out{i or ''}": x.detach() for i, x in enumerate(outs)}
    return results | {f"d{name}": grad for name, grad in zip(call.leaves, grads, strict=True)}


def parts(call: Call, d_outs: list[Tensor]) -> list[Callable[[], Any]]:
    """The forward alone, and the step with its backward on the calling thread.

    A model hands over to autograd's thread once for all its ops. On a virtual machine that can take
    longer than one op does.
    """

    def on_this_thread() -> Tensors:
        with torch.autograd.set_multithreading_enabled(False):
            return step(call, d_outs)

    return [torch.no_grad()(call.run), on_this_thread]


def peak_mib(call: Call, d_outs: list[Tensor]) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(call, d_outs)
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def errors(row: Row, results: Tensors, inputs: Tensors, d_outs: list[Tensor]) -> dict[str, float]:
    """Against the PyTorch backend in float64."""
    part = row.checked_part
    wide = {name: part(x).detach().double().requires_grad_() for name, x in inputs.items()}
    expected = step(row.reference(wide), [part(x).double() for x in d_outs])
    return {n: relative_error(part(results[n]), x) for n, x in expected.items() if n in results}


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def use_empty_caches(caches: str) -> None:
    """Give this process compiler caches of its own in `caches`.

    All share TileLang's, which spares FlashQLA minutes when the `curves` change its shapes.
    """
    for compiler in ("TRITON", "TORCHINDUCTOR", "CUTE_DSL", "CUDNN_FRONTEND_CAKE"):
        os.environ[f"{compiler}_CACHE_DIR"] = f"{caches}/{os.getpid()}"
    os.environ["FLASHINFER_WORKSPACE_BASE"] = f"{caches}/{os.getpid()}"
    os.environ["TILELANG_CACHE_DIR"] = caches
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"


def shortened(row: Any) -> Any:
    """The same batch and heads at a quarter of the length."""
    changes: dict[str, Any] = {"length": row.length // 4}
    if ends := getattr(row, "document_ends", ()):
        changes["document_ends"] = tuple(end // 4 for end in ends)
    return dataclasses.replace(row, **changes)


def _first_step(call: Call, d_outs: list[Tensor]) -> tuple[Tensors, float]:
    """The results and the seconds taken. The forward alone, which may differ, is compiled after."""
    started = time.perf_counter()
    results = step(call._replace(leaves=call.sources or call.leaves), d_outs)
    if d_outs[0].is_cuda:
        torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    with torch.no_grad():
        call.run()
    return results, seconds


def _compile(row: Row, contender: Contender, device: str) -> float:
    inputs, d_outs = row.make_inputs(device)
    return _first_step(contender(row, inputs), d_outs)[1]


def check(row: Row, contender: Contender, device: str) -> tuple[dict[str, float], float]:
    """The errors, and the call's seconds. A result that is not finite in every head gets NaN."""
    inputs, d_outs = row.make_inputs(device)
    results, seconds = _first_step(contender(row, inputs), d_outs)
    broken = {name: math.nan for name, x in results.items() if not x.isfinite().all()}
    free_memory()
    return errors(row, results, inputs, d_outs) | broken, seconds


def _when_it_fits(function: Callable[..., Any], *args: Any) -> Any:
    """Try again while other processes hold the memory. What was compiled is kept."""
    for _ in range(_TRIES_FOR_MEMORY - 1):
        try:
            return function(*args)
        except RuntimeError as error:
            if "out of memory" not in str(error):
                raise
        free_memory()
        time.sleep(3)
    return function(*args)


@contextlib.contextmanager
def _place_to_check(folder: str) -> Iterator[None]:
    """The places are locks on files, so a process that dies gives its own back."""
    for place in itertools.cycle(range(_CHECKS_AT_ONCE)):
        with open(f"{folder}/place{place}", "w") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.05)
                continue
            yield
            return


def warm_up(
    row: Row, contender: Contender, shorten: bool, caches: str, device: str = "cuda"
) -> dict[str, Any]:
    """Compile and check, and keep no tensors. All processes compile at once, and a few check."""
    compiling = _when_it_fits(_compile, shortened(row) if shorten else row, contender, device)
    free_memory()
    with _place_to_check(caches):
        found, rest = _when_it_fits(check, row, contender, device)
        free_memory()
    return {"triton": triton.__version__, "first_call_s": compiling + rest, "errors": found}


def _times(call: Call, d_outs: list[Tensor]) -> dict[str, Any]:
    forward, training = parts(call, d_outs)
    times = {"forward_ms": medians(forward)}
    if call.leaves:
        times["training_ms"] = medians(training)
        times["threaded_ms"] = [median(lambda: step(call, d_outs))]
    return times


def costs(row: Row, contender: Contender, device: str = "cuda") -> dict[str, Any]:
    """The times, and a training step's memory. Only one process does this at a time."""
    inputs, d_outs = row.make_inputs(device)
    call = contender(row, inputs)
    result: dict[str, Any] = _times(call, d_outs) | {"variations": {}}
    if call.leaves:
        result["peak_mib"] = peak_mib(call, d_outs)
    for name, change in row.variations().items():
        with torch.no_grad():
            change(inputs)
        result["variations"][name] = _times(contender(row, inputs), d_outs)
    return result
