"""`eva_attention`: pooling and attention as one op."""

from torch import Tensor

from eva_ops._ops.arguments import check_qkv, check_window, pooling_parameter
from eva_ops._ops.attention_operator import attention
from ops_common._runtime.backends import Backend, choose_backend
from ops_common._runtime.checks import IDS, check_shape, check_type, resolve_scale
from ops_common._runtime.distributed import Group, failing_together, own_shard
from ops_common._runtime.dtypes import autocast, promote
from ops_common._runtime.varlen import check_cu_seqlens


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
        (out,) = attention(chosen, *inputs, doc_ids, cu_seqlens, scale, window, chunk, *shard)
        return out.to(v.dtype)
