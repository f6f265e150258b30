"""The argument checks that the ops share."""

import numbers
from collections.abc import Mapping
from typing import Any, Literal, get_args

from ops_common._checks import (
    FLOAT,
    check_flag,
    check_head_size,
    check_integer,
    check_length,
    check_shape,
    check_type,
)

Decay = Literal["log", "loglog", "logit"]


def check_rows(rows: Mapping[str, Any], axes: str = "B, T, H") -> None:
    """The six tensors, by the caller's names for them. The first sets the sizes."""
    first = next(iter(rows.values()))
    for name, x in rows.items():
        check_type(name, x, FLOAT, None if x is first else first.device)
        sizes = [None] * 4 if x is first else [*first.shape]
        if name == "v":
            sizes[3] = None
        check_shape(name, x, f"{axes}, {'V' if name == 'v' else 'K'}", sizes)
        check_head_size(name, x)
    check_length("v", first.shape[axes.split(", ").index("T")])


def check_decay(decay: Any) -> None:
    if not isinstance(decay, str) or decay not in get_args(Decay):
        raise ValueError(f"decay must be 'log', 'loglog' or 'logit', got {decay!r}")


def check_hints(
    lower_bound: Any, safe_gate: Any, chunk_size: Any, disable_recompute: Any, cp_context: Any
) -> None:
    if lower_bound is not None:
        if isinstance(lower_bound, bool) or not isinstance(lower_bound, (float, int, numbers.Real)):
            kind = type(lower_bound).__name__
            raise TypeError(f"lower_bound must be a number or None, got {kind}")
        if not float(lower_bound) <= 0:
            raise ValueError(f"lower_bound must be a log decay, at most 0, got {lower_bound}")
    check_flag("safe_gate", safe_gate)
    check_flag("disable_recompute", disable_recompute)
    if chunk_size is not None:
        check_integer("chunk_size", chunk_size, 1, 256)
    if cp_context is not None:
        raise ValueError(f"cp_context is not supported: it must be None, got {cp_context!r}")
