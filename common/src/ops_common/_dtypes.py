"""Which type an op computes in."""

import functools

import torch
from torch import Tensor


def autocast(x: Tensor) -> Tensor:
    """`x` as `torch.autocast` would hand it to a matrix product."""
    kind = x.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind) and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(kind))
    return x


def promote(*operands: Tensor) -> list[Tensor]:
    """The operands in one common type, for an `autograd.Function`."""
    operands = tuple(autocast(x) for x in operands)
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in operands])
    if torch.compiler.is_compiling():
        # Dynamo refuses a Function that is given one tensor twice, as in f(x, x, x).
        return [x.to(dtype).view_as(x) for x in operands]
    return [x.to(dtype) for x in operands]


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32
