"""`eva_prep_kv`: one summary for each chunk of tokens."""

from torch import Tensor

from eva_ops._ops import operators
from eva_ops._ops.arguments import MAX_CHUNK, check_kv, check_mask, pooling_parameter
from eva_ops._problems import Pooling
from ops_common._runtime.backends import Backend, choose_backend
from ops_common._runtime.checks import check_integer, resolve_scale
from ops_common._runtime.dtypes import autocast, promote
from ops_common._runtime.sizes import cdiv


def eva_prep_kv(
    k: Tensor,
    v: Tensor,
    param_mu: Tensor,
    param_phi: Tensor,
    mask: Tensor | None = None,
    softmax_scale: float | None = None,
    chunksize: int = 16,
    *,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """Pool each chunk of tokens, a last partial one too, into one key and one value.

        rfa_k = Σ softmax(k·mu) k        rfa_v = Σ softmax(s (k·phi − ‖k‖²/2)) v

    Args:
        k: `[B, Hkv, T, D]`.
        v: `[B, Hkv, T, Dv]`.
        param_mu, param_phi: `[Hkv, D]` or `[1, Hkv, 1, 1, D]`, of any float type.
        mask: bool `[B or 1, 1, T, 1]`. True hides a token; a wholly hidden chunk gives zeros.
        softmax_scale: s, by default D^-0.5.
        chunksize: tokens in a chunk, from 1 to 256.
        backend: `"auto"` is Triton on a GPU and PyTorch elsewhere.

    Returns:
        `rfa_k [B, Hkv, ⌈T/chunksize⌉, D]` and `rfa_v [B, Hkv, ⌈T/chunksize⌉, Dv]`, in `v`'s type.
    """
    check_kv(k, v)
    check_mask("mask", mask, k, "1", 1)
    scale = resolve_scale("softmax_scale", softmax_scale, k.shape[3])
    chunk = check_integer("chunksize", chunksize, 1, MAX_CHUNK)
    v = autocast(v)
    keys, values = promote(k, v)
    mu = pooling_parameter("param_mu", param_mu, keys)
    phi = pooling_parameter("param_phi", param_phi, keys)
    hidden = None if mask is None else mask[:, 0, :, 0].expand(k.shape[0], -1)
    p = Pooling(keys, values, mu, phi, hidden, None, scale, chunk, chunk)
    rfa_k, rfa_v = operators.pool(choose_backend(backend, keys), *p, cdiv(k.shape[2], chunk))
    return rfa_k.to(v.dtype), rfa_v.to(v.dtype)
