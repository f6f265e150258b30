"""The argument checks that the EVA ops share."""

from typing import Any

from torch import Tensor

from ops_common._runtime.checks import (
    BOOL,
    FLOAT,
    MAX_LENGTH,
    check_head_size,
    check_integer,
    check_length,
    check_shape,
    check_type,
)
from ops_common._runtime.dtypes import accumulator

MAX_CHUNK = 256


def check_kv(k: Any, v: Any) -> None:
    check_type("k", k, FLOAT)
    check_shape("k", k, "B, Hkv, T, D", [None] * 4)
    check_type("v", v, FLOAT, k.device)
    check_shape("v", v, "B, Hkv, T, Dv", [*k.shape[:3], None])
    check_head_size("k", k)
    check_head_size("v", v)
    check_length("k", k.shape[2])


def check_qkv(q: Any, k: Any, v: Any) -> None:
    check_type("q", q, FLOAT)
    check_shape("q", q, "B, H, T, D", [None] * 4)
    check_head_size("q", q)
    batch, heads, length, width = q.shape
    check_type("k", k, FLOAT, q.device)
    check_shape("k", k, "B, Hkv, T, D", [batch, None, length, width])
    check_kv(k, v)
    if heads != k.shape[1] and not (0 < k.shape[1] < heads and heads % k.shape[1] == 0):
        raise ValueError(f"q's heads must be a multiple of k's {k.shape[1]}, got {heads}")


def check_mask(name: str, mask: Any, k: Tensor, last: str, width: int | None) -> None:
    """A dense mask `[B or 1, 1, T, width]`, or None."""
    if mask is not None:
        check_type(name, mask, BOOL, k.device)
        batch = 1 if mask.dim() > 0 and mask.shape[0] == 1 else k.shape[0]
        check_shape(name, mask, f"B or 1, 1, T, {last}", [batch, 1, k.shape[2], width])


def check_window(window_size: Any, chunk_size: Any) -> tuple[int, int]:
    window = check_integer("window_size", window_size, 1, MAX_LENGTH)
    chunk = check_integer("chunk_size", chunk_size, 1, MAX_CHUNK)
    if window % chunk:
        raise ValueError(f"window_size must be a multiple of chunk_size {chunk}, got {window}")
    return window, chunk


def check_parameter(name: str, x: Any, k: Tensor) -> Tensor:
    """Check `mu` or `phi`, and return it as `[1, Hkv, 1, D]`."""
    heads, width = k.shape[1], k.shape[3]
    check_type(name, x, FLOAT, k.device)
    if x.dim() == 5:
        check_shape(name, x, "1, Hkv, 1, 1, D", [1, heads, 1, 1, width])
    else:
        check_shape(name, x, "Hkv, D", [heads, width])
    return x.reshape(1, heads, 1, width)


def pooling_parameter(name: str, x: Any, k: Tensor) -> Tensor:
    """`check_parameter`, in the accumulator's type. `k` is already promoted."""
    return check_parameter(name, x, k).to(accumulator(k.dtype))
