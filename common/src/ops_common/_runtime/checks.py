"""Argument checks. Each error names the argument, what was expected and what was given."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ops_common._runtime.plans import is_tensor

MAX_HEAD_SIZE = 256
# The delta rules hold whole keys on chip, but take their values a tile at a time.
MAX_VALUE_SIZE = 512

# Positions are 32-bit in the kernels, and a position plus a window must fit too.
MAX_LENGTH = 2**30 - 1

FLOAT = ("a float type", (torch.bfloat16, torch.float16, torch.float32, torch.float64))
BOOL = ("type bool", (torch.bool,))
OFFSETS = ("type int32 or int64", (torch.int32, torch.int64))
_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
_UNSIGNED = (torch.uint8, torch.uint16, torch.uint32, torch.uint64)
IDS = ("an integer or bool type", (torch.bool, *_SIGNED, *_UNSIGNED))


def check_type(
    name: str,
    x: Any,
    kind: tuple[str, tuple[torch.dtype, ...]],
    device: torch.device | None = None,
) -> None:
    if not is_tensor(x):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.dtype not in kind[1]:
        raise TypeError(f"{name} must have {kind[0]}, got {x.dtype}")
    if device is not None and x.device != device:
        raise ValueError(f"{name} must be on {device} like the other tensors, got {x.device}")


def check_shape(name: str, x: Tensor, layout: str, sizes: Sequence[int | None]) -> None:
    """`layout` names the axes, as in `"B, H, T, D"`. A size of None is free."""
    shape = x.shape
    fits = len(shape) == len(sizes)
    for size, given in zip(sizes, shape, strict=False):
        fits = fits and (size is None or size == given)
    if not fits:
        expected = ", ".join("*" if size is None else str(size) for size in sizes)
        raise ValueError(f"{name} must have shape [{layout}] = [{expected}], got {list(x.shape)}")


def check_integer(name: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not least <= int(value) <= most:
        raise ValueError(f"{name} must be from {least} to {most}, got {value}")
    return int(value)


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, int)) and value is not None:
        raise TypeError(f"{name} must be True or False, got {type(value).__name__}")
    return bool(value)


def refuse_option(name: str, value: Any) -> None:
    """For a peer's option that we lack."""
    if value is not None:
        given = "a tensor" if isinstance(value, Tensor) else repr(value)
        raise ValueError(f"{name} is not supported: it must be None, got {given}")


def check_length(name: str, length: int) -> None:
    if length > MAX_LENGTH:
        raise ValueError(f"{name} must have a length of at most {MAX_LENGTH}, got {length}")


def check_head_size(name: str, x: Tensor, most: int = MAX_HEAD_SIZE) -> None:
    if not 1 <= x.shape[-1] <= most:
        raise ValueError(f"{name} must have a head size from 1 to {most}, got {x.shape[-1]}")


def resolve_scale(name: str, scale: Any, head_size: int) -> float:
    """Only None means the default: 0.0 and negative values mean themselves."""
    if scale is None:
        return float(head_size**-0.5)
    if isinstance(scale, bool) or not isinstance(scale, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number or None, got {type(scale).__name__}")
    if not -math.inf < float(scale) < math.inf:
        raise ValueError(f"{name} must be finite, got {scale}")
    return float(scale)
