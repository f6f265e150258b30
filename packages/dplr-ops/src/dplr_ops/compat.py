"""RWKV-7 as rwkv-ops and RWKV-LM's trainer call it."""

import torch
from torch import Tensor

from dplr_ops._ops.arguments import check_rows
from dplr_ops._ops.chunk import chunk_rwkv7
from ops_common._linear.problem import state_shape
from ops_common._runtime.backends import Backend
from ops_common._runtime.checks import (
    FLOAT,
    MAX_HEAD_SIZE,
    check_flag,
    check_integer,
    check_shape,
    check_type,
)

__all__ = ["generalized_delta_rule", "rwkv7_clampw"]


def generalized_delta_rule(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = True,
    head_first: bool = False,
    *,
    chunk_size: int | None = None,
    mask: None = None,
    backend: Backend = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """rwkv-ops' native op: the decay is e^(−e^w), and states are `[B, H, V, K]`.

    Args:
        r, w, k, v, a, b: `[B, T, H, …]`, or `[B, H, T, …]` with `head_first`.
        initial_state: one for each row, or a batch of 1 for all.
        chunk_size: a hint that changes nothing.
        mask: only None is accepted.

    Returns:
        The output in `r`'s type, alone or with the final state. Like the native op's, it is
        `[B, T, H, V]` even with `head_first`.
    """
    if mask is not None:
        raise ValueError(
            f"mask is not supported: it must be None, got {type(mask).__name__}; "
            "pack the real tokens and pass cu_seqlens to chunk_rwkv7"
        )
    head_first = check_flag("head_first", head_first)
    rows = {"r": r, "w": w, "k": k, "v": v, "a": a, "b": b}
    check_rows(rows, "B, H, T" if head_first else "B, T, H")
    if head_first:
        r, w, k, v, a, b = (x.transpose(1, 2) for x in rows.values())
    shape = state_shape(k, v, None, state_v_first=True)
    if isinstance(initial_state, Tensor) and list(initial_state.shape) == [1, *shape[1:]]:
        initial_state = initial_state.expand(shape)
    out, final = chunk_rwkv7(
        *(r, w, k, v.to(torch.promote_types(v.dtype, r.dtype)), a, b),
        initial_state=initial_state,
        output_final_state=output_final_state,
        decay="loglog",
        state_v_first=True,
        chunk_size=chunk_size,
        backend=backend,
    )
    return out.to(r.dtype) if final is None else (out.to(r.dtype), final)


@torch.jit.ignore
def _flat(rows: list[Tensor], head_size: int, backend: str) -> Tensor:
    head_size = check_integer("head_size", head_size, 1, MAX_HEAD_SIZE)
    for name, x in zip("rwkvab", rows, strict=True):
        check_type(name, x, FLOAT)
        check_shape(name, x, "B, T, C", [None] * 3 if name == "r" else rows[0].shape)
    channels = rows[0].shape[2]
    if channels % head_size:
        raise ValueError(f"head_size must divide the {channels} channels of r, got {head_size}")
    r, w, k, v, a, b = (x.unflatten(2, (channels // head_size, head_size)) for x in rows)
    out, _ = chunk_rwkv7(r, w, k, v, a, b, decay="logit", backend=backend)  # type: ignore[arg-type]
    return out.flatten(2)


def rwkv7_clampw(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    head_size: int = 64,
    backend: str = "auto",  # TorchScript has no keyword-only defaults
) -> Tensor:
    """RWKV-LM's training kernel: all are `[B, T, C]`, and the log decay is −e^-0.5 sigmoid(w).

    TorchScript can call it, through Python, so such a script runs but cannot be saved.
    """
    return _flat([r, w, k, v, a, b], head_size, backend)
