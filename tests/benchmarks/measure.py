"""One contender on one row, in a process of its own with empty compiler caches."""

import os
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from triton.testing import do_bench

from ops_common.testing._accuracy import relative_error
from tests.benchmarks import eva

# A busy H100 reaches its power limit and slows by up to 13%, so each timing starts rested.
_REST_SECONDS = 0.5
_CHECKED_HEADS = 2

Contender = Callable[[eva.Row, dict[str, Tensor]], eva.Call]


def _times(function: Callable[[], Any]) -> list[float]:
    """Two medians, in ms."""
    times = []
    for _ in range(2):
        time.sleep(_REST_SECONDS)
        times.append(do_bench(function, return_mode="median"))
    return times


def ceilings() -> dict[str, float]:
    """What this GPU reaches on a large bfloat16 matrix product and on a large copy."""
    a, b = torch.randn(2, 8192, 8192, dtype=torch.bfloat16, device="cuda")
    source, target = torch.randn(2, 2**28, device="cuda")
    return {
        "flops_per_ms": 2 * 8192**3 / min(_times(lambda: a @ b.T)),
        "bytes_per_ms": 2 * source.nbytes / min(_times(lambda: target.copy_(source))),
    }


def _step(call: eva.Call, d_out: Tensor) -> dict[str, Tensor]:
    out = call.run()
    grads = torch.autograd.grad(out, list(call.leaves.values()), d_out)
    return {"out": out.detach()} | {f"d{n}": g for n, g in zip(call.leaves, grads, strict=True)}


def _errors(row: eva.Row, results: dict[str, Tensor], inputs: Any, d_out: Tensor) -> Any:
    """Against the PyTorch backend in float64, on the first heads."""
    heads = slice(_CHECKED_HEADS)
    wide = {name: x[:, heads].detach().double().requires_grad_() for name, x in inputs.items()}
    expected = _step(eva.fused(row, wide, backend="torch"), d_out[:, heads].double())
    return {n: relative_error(results[n][:, heads], x) for n, x in expected.items() if n in results}


_prepared: list[tuple[eva.Call, Tensor]] = []


def warm_up(row: eva.Row, contender: Contender, cache: str) -> dict[str, Any]:
    """Compile and check. All processes do this at once."""
    os.environ.update(TRITON_CACHE_DIR=cache, TORCHINDUCTOR_CACHE_DIR=cache)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    inputs, d_out = eva.make_inputs(row, "cuda")
    call = contender(row, inputs)
    started = time.perf_counter()
    results = _step(call, d_out)
    torch.cuda.synchronize()
    first_call = time.perf_counter() - started
    with torch.no_grad():
        call.run()
    _prepared.append((call, d_out))
    errors = _errors(row, results, inputs, d_out)
    del results
    torch.cuda.empty_cache()
    return {"first_call_s": first_call, "errors": errors}


def time_prepared() -> dict[str, Any]:
    """Time what `warm_up` prepared. Only one process does this at a time."""
    call, d_out = _prepared.pop()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    _step(call, d_out)
    peak = torch.cuda.max_memory_allocated() - before
    return {
        "forward_ms": _times(torch.no_grad()(call.run)),
        "training_ms": _times(lambda: _step(call, d_out)),
        "peak_mib": peak / 2**20,
    }
