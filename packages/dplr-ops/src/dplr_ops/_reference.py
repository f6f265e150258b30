"""The ops by their definitions, a token at a time. Slow, and independent of both backends."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ops_common.testing._token_loop import run_tokens


def _step(state: Tensor, v: Tensor, k: Tensor, a: Tensor, b: Tensor, gk: Tensor) -> Tensor:
    recalled = (a[..., None] * state).sum(2, keepdim=True)
    return gk.exp()[..., None] * state + b[..., None] * recalled + k[..., None] * v[:, :, None]


def chunk_dplr_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    gk: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    state_v_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    q = q * (k.shape[3] ** -0.5 if scale is None else scale)
    o, final = run_tokens(_step, q, v, (k, a, b, gk), initial_state, cu_seqlens, state_v_first)
    return o, final if output_final_state else None


def chunk_rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    decay: str = "log",
    state_v_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    # An infinite e^w would make NaN of a gradient of 0. Long before this, e^gk is 0.
    gk = {"log": w, "loglog": -w.clamp(max=10).exp(), "logit": -math.exp(-0.5) * w.sigmoid()}[decay]
    states = initial_state, output_final_state, cu_seqlens
    return chunk_dplr_delta_rule(r, k, v, a, b, gk, scale, *states, state_v_first=state_v_first)


fused_recurrent_dplr_delta_rule = chunk_dplr_delta_rule
fused_recurrent_rwkv7 = functools.partial(chunk_rwkv7, output_final_state=True)


def fused_mul_recurrent_rwkv7(
    r: Tensor, w: Tensor, k: Tensor, v: Tensor, kk: Tensor, a: Tensor, **options: Any
) -> tuple[Tensor, Tensor | None]:
    return chunk_rwkv7(r, w, k, v, -kk, kk * a, **options)


def _kda_step(state: Tensor, v: Tensor, k: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    state = g.exp()[..., None] * state
    error = v - torch.einsum("bhk,bhkv->bhv", k, state)
    return state + torch.einsum("bh,bhk,bhv->bhkv", beta, k, error)


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    if use_qk_l2norm_in_kernel:
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // max(x.shape[2], 1), 2) for x in (q, k))
    if use_gate_in_kernel:
        # An infinite factor would make NaN of a gradient of 0.
        raw = (g if dt_bias is None else g + dt_bias.reshape(g.shape[2:])).clamp(-1e100, 1e100)
        rate = 1 if A_log is None else A_log.clamp(max=400).exp()[:, None]
        if lower_bound is None:
            g = -rate * torch.logaddexp(raw, g.new_zeros(()))
        else:
            g = lower_bound * (rate * raw).sigmoid()
    if use_beta_sigmoid_in_kernel:
        beta = beta.sigmoid() * (2 if allow_neg_eigval else 1)
    q = q * (k.shape[3] ** -0.5 if scale is None else scale)
    o, final = run_tokens(_kda_step, q, v, (k, g, beta), initial_state, cu_seqlens, state_v_first)
    return o, final if output_final_state else None


fused_recurrent_kda = chunk_kda
