"""`eva_prep_kv`: one summary for each chunk of tokens."""

from typing import Any

import torch
from torch import Tensor

from eva_ops import _operators
from eva_ops._arguments import MAX_CHUNK, check_kv, check_mask, pooling_parameter
from ops_common._backend import Backend, choose_backend
from ops_common._checks import check_integer, resolve_scale
from ops_common._dtypes import autocast, promote
from ops_common._library import refuse_second_derivative


class _PrepKV(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        k: Tensor,
        v: Tensor,
        mu: Tensor,
        phi: Tensor,
        hidden: Tensor | None,
        scale: float,
        chunk: int,
        backend: str,
        training: bool,
    ) -> tuple[Tensor, Tensor]:
        summaries = (k.shape[2] + chunk - 1) // chunk
        ctx.backend, ctx.settings = backend, (None, scale, chunk, chunk)
        save = training and backend == "triton"
        pooled_k, pooled_v, *saved = _operators.pool(
            backend, k, v, mu, phi, hidden, *ctx.settings, summaries, save
        )
        ctx.save_for_backward(k, v, mu, phi, hidden, *saved)
        return pooled_k, pooled_v

    @staticmethod
    def backward(ctx: Any, x: Tensor, y: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        k, v, mu, phi, hidden, *saved = ctx.saved_tensors
        grads = _operators.pool_backward(
            ctx.backend, k, v, mu, phi, hidden, *ctx.settings, saved, [x, y]
        )
        return *grads, None, None, None, None, None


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
    training = torch.is_grad_enabled() and any(x.requires_grad for x in (k, v, mu, phi))
    rfa_k, rfa_v = _PrepKV.apply(
        keys, values, mu, phi, hidden, scale, chunk, choose_backend(backend, keys), training
    )
    return rfa_k.to(v.dtype), rfa_v.to(v.dtype)
