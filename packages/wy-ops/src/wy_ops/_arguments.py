"""The argument checks that the ops share."""

import numbers
from typing import Any

from torch import Tensor

from ops_common._checks import FLOAT, check_head_size, check_length, check_shape, check_type


def check_kv(k: Any, v: Any, head_first: bool = False) -> None:
    time, head = (2, 1) if head_first else (1, 2)
    axes = "B, {}, T, {}" if head_first else "B, T, {}, {}"
    check_type("k", k, FLOAT)
    check_shape("k", k, axes.format("H", "K"), [None] * 4)
    check_type("v", v, FLOAT, k.device)
    sizes = [k.shape[axis] if axis in (0, time) else None for axis in range(4)]
    check_shape("v", v, axes.format("HV", "V"), sizes)
    check_head_size("k", k)
    check_head_size("v", v)
    check_length("k", k.shape[time])
    few, many = k.shape[head], v.shape[head]
    if many != few and not (0 < few < many and many % few == 0):
        raise ValueError(f"v's heads must be a multiple of k's {few}, got {many}")


def check_gate(name: str, gate: Any, v: Tensor, head_first: bool = False) -> None:
    if gate is not None:
        check_type(name, gate, FLOAT, v.device)
        check_shape(name, gate, "B, HV, T" if head_first else "B, T, HV", v.shape[:3])


def check_chunk_size(chunk_size: Any) -> int:
    if isinstance(chunk_size, bool) or not isinstance(chunk_size, (int, numbers.Integral)):
        raise TypeError(f"chunk_size must be an integer, got {chunk_size!r}")
    if chunk_size not in (16, 32, 64):
        raise ValueError(f"chunk_size must be 16, 32 or 64, got {chunk_size}")
    return int(chunk_size)
