"""The argument checks that the ops share."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

from dplr_ops._problems import DeltaRule
from ops_common._runtime.checks import (
    FLOAT,
    MAX_HEAD_SIZE,
    MAX_VALUE_SIZE,
    check_flag,
    check_head_size,
    check_integer,
    check_length,
    check_shape,
    check_type,
    refuse_option,
    resolve_scale,
)

Decay = Literal["log", "loglog", "logit"]

DPLR_NAMES = "q", "k", "v", "a", "b", "gk"
RWKV7_NAMES = "r", "k", "v", "a", "b", "w"


def check_rows(rows: Mapping[str, Any], axes: str = "B, T, H") -> None:
    """The six tensors, by the caller's names for them. The first sets the sizes."""
    first = next(iter(rows.values()))
    for name, x in rows.items():
        check_type(name, x, FLOAT, None if x is first else first.device)
        sizes = [None] * 4 if x is first else [*first.shape]
        if name == "v":
            sizes[3] = None
        check_shape(name, x, f"{axes}, {'V' if name == 'v' else 'K'}", sizes)
        check_head_size(name, x, MAX_VALUE_SIZE if name == "v" else MAX_HEAD_SIZE)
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
    refuse_option("cp_context", cp_context)


class Options(NamedTuple):
    """The ops' arguments that are not tensors, as the caller gave them."""

    scale: Any
    decay: Any
    state_v_first: Any
    names: tuple[str, ...]
    """The op's own names for the problem's six inputs."""


def check_delta_rule(tensors: Sequence[Any], options: Options) -> DeltaRule:
    """`tensors` are the problem's. `initial_state` and `cu_seqlens` are checked later."""
    q, k, v, a, b, w, initial_state, cu_seqlens = tensors
    check_rows(dict(zip(options.names, (q, k, v, a, b, w), strict=True)))
    check_decay(options.decay)
    return DeltaRule(
        *(q, k, v, a, b, w, initial_state, cu_seqlens),
        scale=resolve_scale("scale", options.scale, q.shape[3]),
        decay=options.decay,
        state_v_first=check_flag("state_v_first", options.state_v_first),
    )


def refuse_no_scale(scale: Any) -> None:
    if scale is None:
        raise ValueError(
            "scale must be a number for RWKV-7, got None, which is ambiguous: pass 1.0 for "
            "RWKV-7's own scale, which is the default, or K ** -0.5 for what None means in fla"
        )
