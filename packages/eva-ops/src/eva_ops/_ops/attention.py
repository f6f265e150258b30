"""`eva_attention`: pooling and attention as one op."""

from typing import Any

from torch import Tensor

from eva_ops._layouts import Layout, check_layout, parts_per_rank
from eva_ops._ops.arguments import check_qkv, check_window, pooling_parameter
from eva_ops._ops.attention_operator import attention
from ops_common._runtime.backends import Backend, choose_backend
from ops_common._runtime.checks import IDS, check_shape, check_type, resolve_scale
from ops_common._runtime.distributed import Group, Shard, failing_together, own_shard
from ops_common._runtime.dtypes import autocast, promote
from ops_common._runtime.varlen import check_cu_seqlens


def check_shard(
    name: str, length: int, window: int, cu_seqlens: Tensor | None, cp_group: Any, cp_layout: Any
) -> tuple[Shard, Layout]:
    """This rank and its layout, where `name` has `length` tokens. A whole row is one part."""
    shard, layout = own_shard(cp_group, length), check_layout(cp_layout)
    if cp_group is None:
        return shard, "contiguous"
    if cu_seqlens is not None:
        raise ValueError(
            "cu_seqlens is not supported with cp_group, since a sequence's own windows would cross "
            "shards; pack with doc_ids"
        )
    if length % (parts_per_rank(layout) * window):
        given, times = ("cp_layout='zigzag'", "twice ") if layout == "zigzag" else ("cp_group", "")
        raise ValueError(
            f"with {given}, {name}'s length must be a multiple of {times}window_size {window}, "
            f"got {length}"
        )
    return shard, layout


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
    cp_layout: Layout = "contiguous",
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
        cp_group: a process group whose ranks hold equal shards of the tokens and of `doc_ids`.
            It does not go with `cu_seqlens`.
        cp_layout: which tokens rank r of R holds. `"contiguous"` is the r-th of R equal parts.
            `"zigzag"` is parts r and 2R − 1 − r of 2R, joined, which evens out the ranks' work.
            Each part is a whole number of windows. `cp_shard` takes a rank's shard of a tensor.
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
        shard, layout = check_shard("q", length, window, cu_seqlens, cp_group, cp_layout)
        v = autocast(v)
        q, k, values = promote(q, k, v)
        inputs = q, k, values, pooling_parameter("mu", mu, k), pooling_parameter("phi", phi, k)
        chosen = choose_backend(backend, q)
        settings = scale, window, chunk, *shard, layout
        (out,) = attention(chosen, *inputs, doc_ids, cu_seqlens, *settings)
        return out.to(v.dtype)
