"""The `check` command: each op against its reference, on this machine's device."""

import pkgutil
import time

import torch

from opregistry._registry import get, spec
from ops_common.testing import Sizes, compare, make_example
from ops_common.testing._accuracy import evaluate

_SIZES = Sizes(batch=2, length=300, heads=2, group=2, key=64, value=64)


def _check_one(name: str, dtype: torch.dtype, device: str) -> bool:
    op, function = spec(name), get(name)
    example = make_example(pkgutil.resolve_name(op.example), _SIZES, dtype, device)
    seconds = []
    for _ in range(2):
        started = time.perf_counter()
        evaluate(function, example)
        torch.get_device_module(device).synchronize()
        seconds.append(time.perf_counter() - started)
    errors = compare(function, pkgutil.resolve_name(op.reference), example)
    passed = all(error.passed for error in errors)
    passes = "forward" if example.updated else "forward and backward"
    print(
        f"{name}: {'ok' if passed else 'FAILED'}, {passes} in "
        f"{seconds[1] * 1e3:.1f} ms (first call {seconds[0]:.1f} s)"
    )
    for error in errors:
        print(f"    {error}")
    return passed


def check(names: list[str], dtype_name: str | None) -> bool:
    """Print every op's errors and times, and return whether all are within tolerance."""
    gpu = torch.cuda.is_available()
    dtype = getattr(torch, dtype_name or ("bfloat16" if gpu else "float32"))
    print(f"{torch.cuda.get_device_name() if gpu else 'CPU'}, {dtype}, errors against float64")
    passed = 0
    for name in names:
        try:
            passed += _check_one(name, dtype, "cuda" if gpu else "cpu")
        except (Exception, SystemExit) as error:
            print(f"{name}: FAILED, {type(error).__name__}: {error}")
    print(f"{passed} of {len(names)} ops passed")
    return passed == len(names)
