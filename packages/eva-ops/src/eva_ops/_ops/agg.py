"""`eva_agg`: attention over a query's window and the summaries of earlier windows."""

from typing import Any

from torch import Tensor

from eva_ops._ops import operators
from eva_ops._ops.arguments import check_mask, check_qkv
from ops_common._runtime.backends import Backend, choose_backend
from ops_common._runtime.checks import (
    FLOAT,
    MAX_LENGTH,
    check_integer,
    check_shape,
    check_type,
    resolve_scale,
)
from ops_common._runtime.dtypes import autocast, promote


def _check_summaries(rfa_k: Any, rfa_v: Any, chunk_mask: Any, k: Tensor, v: Tensor) -> None:
    check_type("rfa_k", rfa_k, FLOAT, k.device)
    check_shape("rfa_k", rfa_k, "B, Hkv, chunks, D", [*k.shape[:2], None, k.shape[3]])
    check_type("rfa_v", rfa_v, FLOAT, k.device)
    check_shape("rfa_v", rfa_v, "B, Hkv, chunks, Dv", [*rfa_k.shape[:3], v.shape[3]])
    if chunk_mask is not None and chunk_mask.shape[3] < rfa_k.shape[2]:
        raise ValueError(
            f"chunk_mask must have a column for each of the {rfa_k.shape[2]} summaries, "
            f"got shape {list(chunk_mask.shape)}"
        )


def eva_agg(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rfa_k: Tensor | None,
    rfa_v: Tensor | None,
    window_mask: Tensor | None = None,
    chunk_mask: Tensor | None = None,
    softmax_scale: float | None = None,
    window_size: int = 2048,
    chunks_per_window: int = 128,
    *,
    backend: Backend = "auto",
) -> Tensor:
    """One softmax over each query's window, up to itself, and the summaries of earlier windows.

    Args:
        q: `[B, H, T, D]`.
        k: `[B, Hkv, T, D]`. Each head serves H/Hkv consecutive query heads.
        v: `[B, Hkv, T, Dv]`.
        rfa_k, rfa_v: `[B, Hkv, chunks, D]` and `[B, Hkv, chunks, Dv]`, or both None. Query i sees
            those of the first `i // window_size * chunks_per_window` that exist.
        window_mask: bool `[B or 1, 1, T, window_size]`. True hides that token of the window.
        chunk_mask: bool `[B or 1, 1, T, chunks]`. True hides that summary.
        softmax_scale: by default D^-0.5.
        window_size: tokens in a window.
        chunks_per_window: summaries of a window. With summaries, it must divide `window_size`.
        backend: `"auto"` is Triton on a GPU and PyTorch elsewhere.

    Returns:
        `[B, H, T, Dv]` in `v`'s type. A query that sees nothing gives zeros.
    """
    check_qkv(q, k, v)
    scale = resolve_scale("softmax_scale", softmax_scale, q.shape[3])
    window = check_integer("window_size", window_size, 1, MAX_LENGTH)
    per_window = check_integer("chunks_per_window", chunks_per_window, 1, MAX_LENGTH)
    check_mask("window_mask", window_mask, k, "window_size", window)
    check_mask("chunk_mask", chunk_mask, k, "chunks", None)
    if rfa_k is None and rfa_v is None:
        rfa_k, rfa_v = (x.new_empty(*x.shape[:2], 0, x.shape[3]) for x in (k, v))
        chunk_mask, per_window = None, 1
    elif rfa_k is None or rfa_v is None:
        missing = "rfa_k" if rfa_k is None else "rfa_v"
        raise ValueError(f"rfa_k and rfa_v must be given together, got None for {missing} only")
    _check_summaries(rfa_k, rfa_v, chunk_mask, k, v)
    if window % per_window:
        raise ValueError(f"chunks_per_window must divide window_size {window}, got {per_window}")
    v = autocast(v)
    operands = promote(q, k, v, rfa_k, rfa_v)
    chosen, masks = choose_backend(backend, operands[0]), (window_mask, chunk_mask)
    settings = scale, window, window // per_window
    (out,) = operators.aggregate(chosen, *operands, *masks, None, *settings, None)
    return out.to(v.dtype)
