"""One contender on one row, in a process of its own with empty compiler caches."""

import gc
import os
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from triton.testing import do_bench

from ops_common.testing._accuracy import relative_error, tensors
from tests.benchmarks.rows import Call, Contender, Row, Tensors

# A busy H100 reaches its power limit and slows by up to 13%, so each timing starts rested.
_REST_SECONDS = 0.5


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


def ceilings() -> dict[str, float]:
    """What this GPU reaches on a large bfloat16 matrix product and on a large copy."""
    a, b = torch.randn(2, 8192, 8192, dtype=torch.bfloat16, device="cuda")
    source, target = torch.randn(2, 2**28, device="cuda")
    return {
        "flops_per_ms": 2 * 8192**3 / min(medians(lambda: a @ b.T)),
        "bytes_per_ms": 2 * source.nbytes / min(medians(lambda: target.copy_(source))),
    }


def step(call: Call, d_outs: list[Tensor]) -> Tensors:
    """A forward and backward. The outputs are `out`, `out1` and so on."""
    outs = tensors(call.run())
    grads = torch.autograd.grad(outs, list(call.leaves.values()), d_outs)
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


_prepared: list[tuple[Row, Call, list[Tensor]]] = []


def warm_up(row: Row, contender: Contender, caches: str) -> dict[str, Any]:
    """Compile and check. All processes do this at once, each with caches of its own in `caches`.

    They share TileLang's, which spares FlashQLA minutes when the `curves` change its shapes.
    """
    for compiler in ("TRITON", "TORCHINDUCTOR"):
        os.environ[f"{compiler}_CACHE_DIR"] = f"{caches}/{os.getpid()}"
    os.environ["TILELANG_CACHE_DIR"] = caches
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    inputs, d_outs = row.make_inputs("cuda")
    call = contender(row, inputs)
    started = time.perf_counter()
    results = step(call, d_outs)
    torch.cuda.synchronize()
    first_call = time.perf_counter() - started
    with torch.no_grad():
        call.run()
    _prepared.append((row, call, d_outs))
    found = errors(row, results, inputs, d_outs)
    del results
    free_memory()
    return {"first_call_s": first_call, "errors": found}


def _times(call: Call, d_outs: list[Tensor]) -> dict[str, Any]:
    forward, training = map(medians, parts(call, d_outs))
    threaded = [median(lambda: step(call, d_outs))]
    return {"forward_ms": forward, "training_ms": training, "threaded_ms": threaded}


def time_prepared() -> dict[str, Any]:
    """Time what `warm_up` prepared. Only one process does this at a time."""
    row, call, d_outs = _prepared.pop()
    result = {"peak_mib": peak_mib(call, d_outs), **_times(call, d_outs), "variations": {}}
    for name, change in row.variations().items():
        with torch.no_grad():
            change(call.leaves)
        result["variations"][name] = _times(call, d_outs)
    del call, d_outs
    free_memory()
    return result
