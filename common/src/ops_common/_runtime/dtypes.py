"""Which type an op computes in."""

import functools
from typing import Any

import torch
from torch import Tensor


def autocast(x: Tensor) -> Tensor:
    """`x` as `torch.autocast` would hand it to a matrix product."""
    kind = x.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind) and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(kind))
    return x


def autocast_type(x: Any) -> torch.dtype | None:
    """What tensors on `x`'s device are being cast to. `x` need not have been checked."""
    kind = "cuda" if getattr(x, "is_cuda", False) else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def common_type(*operands: Tensor) -> torch.dtype:
    return functools.reduce(torch.promote_types, [x.dtype for x in operands])


def promote(*operands: Tensor) -> list[Tensor]:
    """The operands in one common type. The first has the key size."""
    operands = tuple(autocast(x) for x in operands)
    dtype = common_type(*operands)
    if operands[0].shape[-1] < 16:
        # Keys this short cannot help being correlated, and 16 bits then miss the accuracy bounds.
        dtype = accumulator(dtype)
    return [x if x.dtype == dtype else x.to(dtype) for x in operands]


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def working_type(dtype: torch.dtype) -> torch.dtype:
    """The type of all that the delta rules' kernels derive from operands of this type.

    States, their gradients and the scores can leave float16's range while the results fit it. So
    they are kept in float32 and multiplied as TF32, which has float16's digits.
    """
    return torch.float32 if dtype == torch.float16 else dtype
