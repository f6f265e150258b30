"""The ops by their definitions. Slow, and independent of both backends."""

import itertools

import torch
from torch import Tensor


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    activation: str | None = None,
    *,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    (batch, length, channels), width = x.shape, weight.shape[1]
    spans = [(row, 0, length) for row in range(batch)]
    if cu_seqlens is not None:
        spans = [(0, *pair) for pair in itertools.pairwise(cu_seqlens.tolist())]
    state = x.new_zeros(len(spans), channels, width) if initial_state is None else initial_state
    kept = state.shape[2]
    y, final_state = torch.zeros_like(x), state.clone()
    for n, (row, start, stop) in enumerate(spans):
        window = torch.cat([state.new_zeros(channels, width - kept), state[n]], 1)
        for t in range(start, stop):
            window = torch.cat([window[:, 1:], x[row, t, :, None]], 1)
            z = (window * weight).sum(1) + (0 if bias is None else bias)
            z = z if activation is None else z / (1 + (-z).exp())
            y[row, t] = z if residual is None else z + residual[row, t]
        final_state[n] = window[:, width - kept :]
    return y, final_state if output_final_state else None


def rms_norm_gated(
    x: Tensor,
    g: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    activation: str = "swish",
    *,
    eps: float = 1e-6,
) -> Tensor:
    y = x / (x.square().mean(-1, keepdim=True) + eps).sqrt()
    y = y * (1 if weight is None else weight) + (0 if bias is None else bias)
    return y * g.sigmoid() * (1 if activation == "sigmoid" else g)


def l2norm(x: Tensor, eps: float = 1e-6) -> Tensor:
    return x / (x.square().sum(-1, keepdim=True) + eps).sqrt()
