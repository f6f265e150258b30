"""The ops by their definitions, a token at a time. Slow, and independent of both backends."""

import math

import torch
from torch import Tensor

from ops_common.testing._token_loop import run_tokens, spans, stack_rows


def _per_value_head(x: Tensor, v: Tensor) -> Tensor:
    return x.repeat_interleave(v.shape[2] // max(x.shape[2], 1), 2)


def _step(state: Tensor, value: Tensor, key: Tensor, decay: Tensor, strength: Tensor) -> Tensor:
    state = state * decay.exp()[..., None, None]
    error = value - (key[..., None] * state).sum(2)
    return state + (strength[..., None] * key)[..., None] * error[:, :, None]


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    state_v_first: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
) -> tuple[Tensor, Tensor | None]:
    if use_qk_l2norm_in_kernel:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q = _per_value_head(q, v) * (k.shape[3] ** -0.5 if scale is None else scale)
    k = _per_value_head(k, v)
    g = v.new_zeros(v.shape[:3]) if g is None else g
    if use_gate_in_kernel and A_log is not None:
        # An infinite factor would make NaN of a gradient of 0.
        largest = torch.finfo(g.dtype).max
        raw = (g if dt_bias is None else g + dt_bias).clamp(max=largest)
        rate = A_log.clamp(max=math.log(largest) - 1).exp()
        g = -rate * torch.logaddexp(raw, g.new_zeros(()))
    beta = v.new_ones(v.shape[:3]) if beta is None else beta
    if use_beta_sigmoid_in_kernel:
        beta = beta.sigmoid() * (2 if allow_neg_eigval else 1)
    o, final = run_tokens(_step, q, v, (k, g, beta), initial_state, cu_seqlens, state_v_first)
    return o, final if output_final_state else None


fused_recurrent_gated_delta_rule = chunk_gated_delta_rule


def wy_prepare(
    k: Tensor,
    v: Tensor,
    g_cumsum: Tensor | None,
    beta: Tensor | None,
    *,
    cu_seqlens: Tensor | None = None,
    chunk_size: int = 64,
    head_first: bool = False,
) -> tuple[Tensor, Tensor]:
    """Forward substitution: each row is its own value, less what earlier rows already explain."""
    g = v.new_zeros(v.shape[:3]) if g_cumsum is None else g_cumsum
    beta = v.new_ones(v.shape[:3]) if beta is None else beta
    if head_first:
        k, v, g, beta = (x.transpose(1, 2) for x in (k, v, g, beta))
    k = _per_value_head(k, v)
    w: list[Tensor] = []
    u: list[Tensor] = []
    for start, stop in spans(cu_seqlens, k.shape[1]):
        for t in range(start, stop):
            first = t - (t - start) % chunk_size
            key, value = k[:, t], v[:, t]
            if t > first:
                overlap = (k[:, first:t] * key[:, None]).sum(-1, keepdim=True)
                decay = (g[:, t, None] - g[:, first:t]).exp()[..., None]
                value = value - (overlap * decay * torch.stack(u[first:], 1)).sum(1)
                key = key - (overlap * torch.stack(w[first:], 1)).sum(1)
            w.append(beta[:, t, :, None] * key)
            u.append(beta[:, t, :, None] * value)
    results = stack_rows(w, k), stack_rows(u, v)
    return (results[0].transpose(1, 2), results[1].transpose(1, 2)) if head_first else results
