"""Choosing between an op's Triton and PyTorch implementations."""

import importlib
import importlib.util
from collections.abc import Callable
from types import ModuleType
from typing import Any, Literal, TypeVar, cast

import torch
from torch import Tensor

from ops_common._runtime import gpu
from ops_common._runtime.custom_op import Operator, has_tokens
from ops_common._runtime.plans import planned
from ops_common._runtime.problems import take

Backend = Literal["auto", "triton", "torch"]

_Result = TypeVar("_Result")

TRITON_DEVICES: tuple[str, ...] = ("cuda",)


def check_backend(backend: Any) -> Backend:
    if backend not in ("auto", "triton", "torch"):
        raise ValueError(f"backend must be 'auto', 'triton' or 'torch', got {backend!r}")
    return cast(Backend, backend)


def choose_backend(backend: str, operand: Tensor) -> str:
    """Resolve `auto`. `operand` has the type that the op computes in."""
    if check_backend(backend) == "auto":
        backend = "triton" if operand.is_cuda else "torch"
    if backend == "triton" and operand.dtype == torch.float64:
        raise TypeError(
            "the Triton backend takes bfloat16, float16 or float32, got float64; "
            "pass backend='torch' for float64"
        )
    return backend


def load_backend(package: str, backend: str, operand: Tensor, rule: str = "") -> ModuleType:
    """The module that implements `package`'s operators, or its submodule for a second `rule`.

    Triton is first imported here.
    """
    submodule = rule and f".{rule}"
    if backend == "torch":
        return importlib.import_module(f"{package}._torch{submodule}")
    if importlib.util.find_spec("triton") is None:
        raise ValueError("backend 'triton' needs the triton package; install it or pass 'torch'")
    if gpu.interpreting():
        from ops_common._kernels.interpreter import mend_interpreter

        mend_interpreter()
    elif operand.device.type not in TRITON_DEVICES:
        raise ValueError(
            f"backend='triton' needs GPU tensors, got tensors on {operand.device}; "
            "pass backend='torch', or set TRITON_INTERPRET=1 before starting Python"
        )
    elif (arch := gpu.current_device().arch).startswith("sm_") and int(arch[3:]) < 80:
        raise ValueError(
            f"the Triton backend needs an NVIDIA card of sm_80 (A100) or later, got {arch} "
            f"on {operand.device}; pass backend='torch'"
        )
    return importlib.import_module(f"{package}._kernels{submodule}")


def either_backend(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """`function(backend, *args)` on its tensors' device: from a plan, if the backend is Triton."""
    from_plan = planned(function)

    def call(backend: str, *args: Any) -> _Result:
        if backend == "triton":
            return from_plan(backend, *args)
        first = next(x for x in args if isinstance(x, Tensor))
        with torch.cuda.device_of(first), torch._C._DisableAutocast():
            return function(backend, *args)

    return call


def filled_by(
    package: str, name: str, problem: Any, allocate: Callable[..., list[Tensor]]
) -> tuple[Operator, Operator]:
    """An operator's real and fake implementations, which take `(backend, *problem, *extras)`.

    `problem` is a named tuple class that starts with a tensor. `allocate(problem, *extras)` makes
    the outputs, and the backend's function of this `name` fills them. With no tokens they are zero.
    """

    def fake(backend: str, *args: Any) -> list[Tensor]:
        rest = iter(args)
        return allocate(take(problem, rest), *rest)

    def run(backend: str, *args: Any) -> list[Tensor]:
        fill = getattr(load_backend(package, backend, args[0]), name)
        outputs, rest = fake(backend, *args), iter(args)
        p = take(problem, rest)
        if has_tokens(args[0], getattr(p, "cu_seqlens", None)) and 0 not in outputs[0].shape:
            fill(outputs, p, *rest)
        else:
            for x in outputs:
                x.zero_()
        return outputs

    return either_backend(run), fake
