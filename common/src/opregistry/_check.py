"""The `check` command: each op against its reference, on this machine's device."""

import importlib.util
import pkgutil
import time

import torch

from opregistry._registry import get, spec
from ops_common._runtime.gpu import current_device
from ops_common.testing import Sizes, compare, make_example
from ops_common.testing._accuracy import evaluate


def _why_untuned(dtype: torch.dtype) -> str | None:
    if not torch.cuda.is_available():
        return "there is no GPU"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    from ops_common._kernels.releases import SUPPORTED

    if (arch := current_device().arch) != "sm_90":
        return f"they are for sm_90 (H100, H200), and this is {arch}"
    if not SUPPORTED:
        return "they need Triton 3.6 to 3.9"
    return None if dtype.itemsize == 2 else "they take 16-bit types"


def _machine(dtype: torch.dtype) -> str:
    """The card, the releases, and whether the tuned kernels serve this type on them."""
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    triton = "not installed"
    if importlib.util.find_spec("triton"):
        triton = importlib.import_module("triton").__version__
    reason = _why_untuned(dtype)
    tuned = f"not in use, since {reason}" if reason else "in use"
    return f"{card}, torch {torch.__version__}, Triton {triton}\ntuned kernels: {tuned}"


def _check_one(name: str, dtype: torch.dtype, device: str) -> bool:
    op, function = spec(name), get(name)
    size = op.head_size if device == "cuda" else 32
    sizes = Sizes(batch=2, length=300, heads=2, group=2, key=size, value=size)
    example = make_example(pkgutil.resolve_name(op.example), sizes, dtype, device)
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
    print(f"{_machine(dtype)}\n{dtype}, errors against float64")
    passed = 0
    for name in names:
        try:
            passed += _check_one(name, dtype, "cuda" if gpu else "cpu")
        except (Exception, SystemExit) as error:
            print(f"{name}: FAILED, {type(error).__name__}: {error}")
    print(f"{passed} of {len(names)} ops passed")
    return passed == len(names)
