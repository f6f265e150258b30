"""Choosing between an op's Triton and PyTorch implementations."""

import importlib
import importlib.util
from types import ModuleType
from typing import Literal

import torch
from torch import Tensor

from ops_common import _device
from ops_common._tape import no_tape

Backend = Literal["auto", "triton", "torch"]

TRITON_DEVICES: tuple[str, ...] = ("cuda",)


def choose_backend(backend: str, operand: Tensor) -> str:
    """Resolve `auto`. `operand` has the type that the op computes in."""
    if backend not in ("auto", "triton", "torch"):
        raise ValueError(f"backend must be 'auto', 'triton' or 'torch', got {backend!r}")
    if backend == "auto":
        backend = "triton" if operand.is_cuda else "torch"
    if backend == "triton" and operand.dtype == torch.float64:
        raise TypeError(
            "the Triton backend takes bfloat16, float16 or float32, got float64; "
            "pass backend='torch' for float64"
        )
    return backend


def load_backend(package: str, backend: str, operand: Tensor) -> ModuleType:
    """The module that implements `package`'s operators. Triton is first imported here."""
    if backend == "torch":
        no_tape()
        return importlib.import_module(f"{package}._torch")
    if importlib.util.find_spec("triton") is None:
        raise ValueError("backend 'triton' needs the triton package; install it or pass 'torch'")
    if _device.interpreting():
        from ops_common._interpreter import mend_bfloat16

        mend_bfloat16()
    elif operand.device.type not in TRITON_DEVICES:
        raise ValueError(
            f"backend='triton' needs GPU tensors, got tensors on {operand.device}; "
            "pass backend='torch', or set TRITON_INTERPRET=1 before starting Python"
        )
    return importlib.import_module(f"{package}._kernels")
