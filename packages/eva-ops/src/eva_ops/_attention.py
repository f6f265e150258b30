"""`eva_attention`: pooling and attention as one op."""

from typing import Any

import torch
from torch import Tensor

from eva_ops import _operators
from eva_ops._arguments import check_qkv, check_window, pooling_parameter
from eva_ops._documents import document_bounds
from eva_ops._exchange import keys_and_values, share
from ops_common._backend import Backend, choose_backend
from ops_common._checks import IDS, check_shape, check_type, resolve_scale
from ops_common._dtypes import autocast, promote
from ops_common._library import refuse_second_derivative
from ops_common._sequences import check_cu_seqlens
from ops_common._shards import Group, failing_together, own_shard


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mu: Tensor,
        phi: Tensor,
        doc_ids: Tensor | None,
        bounds: Tensor | None,
        scale: float,
        window: int,
        chunk: int,
        backend: str,
        training: bool,
        group: str,
        rank: int,
        ranks: int,
    ) -> Tensor:
        settings, length, earlier = (scale, window, chunk), q.shape[2], None
        # Nothing reads the last window's summaries. Where that window starts is known here only
        # when the row is neither packed nor a shard.
        pooled = length if group or bounds is not None else max(length - 1, 0) // window * window
        save = training and backend == "triton"
        pooled_k, pooled_v, *saved = _operators.pool(
            backend, k, v, mu, phi, None, bounds, *settings, pooled // chunk, save
        )
        if group:
            own = [pooled_k, pooled_v]
            joined, *extended = share(
                group, ranks, q, own, doc_ids, bounds, *settings, backend, training
            )
            earlier, bounds = rank * (length // chunk), extended[0] if extended else None
            pooled_k, pooled_v = keys_and_values(joined[: earlier + length // chunk], k.shape[3])
        ctx.backend, ctx.group, ctx.settings = backend, group, (*settings, earlier)
        inputs = q, k, v, pooled_k, pooled_v
        out, lse = _operators.aggregate(backend, *inputs, None, None, bounds, *ctx.settings)
        ctx.save_for_backward(*inputs, bounds, out, lse, mu, phi, *saved)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        q, k, v, pooled_k, pooled_v, bounds, out, lse, mu, phi, *saved = ctx.saved_tensors
        problem = q, k, v, pooled_k, pooled_v, None, None, bounds, *ctx.settings
        grads = _operators.attention_backward(
            ctx.backend, *problem, out, lse, d_out, mu, phi, saved, ctx.group
        )
        return *grads, *[None] * 10


def _check_shard(length: int, window: int, cu_seqlens: Tensor | None) -> None:
    if cu_seqlens is not None:
        raise ValueError(
            "cu_seqlens is not supported with cp_group, since a sequence's own windows would cross "
            "shards; pack with doc_ids"
        )
    if length % window:
        raise ValueError(
            f"with cp_group, q's length must be a multiple of window_size {window}, got {length}"
        )


def eva_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mu: Tensor,
    phi: Tensor,
    *,
    window_size: int,
    chunk_size: int,
    scale: float | None = None,
    doc_ids: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    cp_group: Group | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Causal EVA attention: `eva_prep_kv`, then `eva_agg`, with one fused backward.

    Args:
        q: `[B, H, T, D]`.
        k: `[B, Hkv, T, D]`. Each head serves H/Hkv consecutive query heads.
        v: `[B, Hkv, T, Dv]`.
        mu, phi: `[Hkv, D]` or `[1, Hkv, 1, 1, D]`, of any float type.
        window_size: tokens in a window, a multiple of `chunk_size`.
        chunk_size: tokens in a summary, from 1 to 256.
        scale: by default D^-0.5.
        doc_ids: integer or bool `[B, T]`. A document is a run of equal non-zero ids, and 0 is
            padding. Windows and chunks follow the packed row, as EvaByte was trained.
        cu_seqlens: instead of `doc_ids`, the offsets `[N + 1]` of sequences joined in a batch of 1.
            Each has windows of its own, and so gets what it would get alone.
        cp_group: a process group whose ranks hold equal, consecutive shards of the tokens and of
            `doc_ids`, each a whole number of windows. It does not go with `cu_seqlens`.
        backend: `"auto"` is Triton on a GPU and PyTorch elsewhere.

    Returns:
        `[B, H, T, Dv]` in `v`'s type, zero on padding and past the last offset.
    """
    with failing_together(cp_group):
        check_qkv(q, k, v)
        batch, _, length, width = q.shape
        scale = resolve_scale("scale", scale, width)
        window, chunk = check_window(window_size, chunk_size)
        if doc_ids is not None and cu_seqlens is not None:
            raise ValueError("give either doc_ids or cu_seqlens, got both")
        if doc_ids is not None:
            check_type("doc_ids", doc_ids, IDS, q.device)
            check_shape("doc_ids", doc_ids, "B, T", [batch, length])
        if cu_seqlens is not None:
            check_cu_seqlens(cu_seqlens, batch, q.device)
        shard = own_shard(cp_group, length)
        if cp_group is not None:
            _check_shard(length, window, cu_seqlens)
        v = autocast(v)
        q, k, values = promote(q, k, v)
        inputs = q, k, values, pooling_parameter("mu", mu, k), pooling_parameter("phi", phi, k)
        chosen = choose_backend(backend, q)

        bounds = None
        if doc_ids is not None or cu_seqlens is not None:
            (bounds,) = document_bounds(k.detach(), doc_ids, cu_seqlens, cp_group is not None)
        training = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        out = _Attention.apply(
            *inputs, doc_ids, bounds, scale, window, chunk, chosen, training, *shard
        )
        return out.to(v.dtype)
