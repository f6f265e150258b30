"""`wy_prepare`: the WY representation of each chunk."""

from torch import Tensor

from ops_common._linear.gated import check_kv
from ops_common._runtime.backends import Backend, choose_backend
from ops_common._runtime.checks import check_flag
from ops_common._runtime.dtypes import accumulator, autocast, promote
from ops_common._runtime.varlen import own_cu_seqlens
from wy_ops._ops import operators
from wy_ops._ops.arguments import check_chunk_size, check_gate


def wy_prepare(
    k: Tensor,
    v: Tensor,
    g_cumsum: Tensor | None,
    beta: Tensor | None,
    *,
    cu_seqlens: Tensor | None = None,
    chunk_size: int = 64,
    head_first: bool = False,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """Solve each chunk's delta rule for its keys and values. With L = strictly lower (β kkᵀ),

        w = (I + L)⁻¹ (β k)        u = (I + L ∘ e^(Gi − Gj))⁻¹ (β v)

    Args:
        k: `[B, T, H, K]`.
        v: `[B, T, HV, V]`. Each key head serves HV/H consecutive value heads.
        g_cumsum: G, `[B, T, HV]`: the log decay's inclusive sum within each chunk. None is 0.
        beta: `[B, T, HV]`. None is 1.
        cu_seqlens: `[N + 1]` offsets of the sequences packed in a batch of 1. Each sequence's
            chunks start where it does.
        chunk_size: 16, 32 or 64.
        head_first: heads come before time in every tensor, the results too.
        backend: `"auto"` is Triton on a GPU and PyTorch elsewhere.

    Returns:
        `w [B, T, HV, K]` and `u [B, T, HV, V]`, in `v`'s type.
    """
    head_first = check_flag("head_first", head_first)
    check_kv(k, v, head_first)
    check_gate("g_cumsum", g_cumsum, v, head_first)
    check_gate("beta", beta, v, head_first)
    chunk = check_chunk_size(chunk_size)
    v = autocast(v)
    keys, values = promote(k, v)
    chosen, wide = choose_backend(backend, keys), accumulator(keys.dtype)
    g = v.new_zeros(v.shape[:3], dtype=wide) if g_cumsum is None else g_cumsum.to(wide)
    beta = v.new_ones(v.shape[:3], dtype=wide) if beta is None else beta.to(wide)
    if head_first:
        keys, values, beta, g = [x.transpose(1, 2) for x in (keys, values, beta, g)]
    cu_seqlens = own_cu_seqlens(cu_seqlens, values)
    if keys.shape[2] != values.shape[2]:
        group = values.shape[2] // keys.shape[2]
        keys = keys[:, :, :, None].expand(-1, -1, -1, group, -1).flatten(2, 3)
    w, u = operators.prepare(chosen, keys, values, beta, cu_seqlens, chunk, g)
    if head_first:
        w, u = w.transpose(1, 2), u.transpose(1, 2)
    return w.to(v.dtype), u.to(v.dtype)
