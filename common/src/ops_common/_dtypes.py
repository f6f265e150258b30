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


def autocast_type() -> torch.dtype | None:
    """What GPU tensors are being cast to."""
    return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None


def common_type(*operands: Tensor) -> torch.dtype:
    return functools.reduce(torch.promote_types, [x.dtype for x in operands])


def promote(*operands: Tensor) -> list[Tensor]:
    """The operands in one common type, for an `autograd.Function`. The first has the key size."""
    operands = tuple(autocast(x) for x in operands)
    dtype = common_type(*operands)
    if operands[0].shape[-1] < 16:
        # Keys this short cannot help being correlated, and 16 bits then miss the accuracy bounds.
        dtype = accumulator(dtype)
    return distinct(*(x if x.dtype == dtype else x.to(dtype) for x in operands))


def distinct(*tensors: Any) -> list[Any]:
    """Dynamo refuses a Function that is given one tensor twice, as in f(x, x, x)."""
    if torch.compiler.is_compiling():
        return [None if x is None else x.view_as(x) for x in tensors]
    return list(tensors)


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32
