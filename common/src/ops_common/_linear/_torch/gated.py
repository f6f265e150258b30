"""What the gated delta rule and KDA share on the PyTorch backend."""

import torch
from torch import Tensor

from ops_common._linear.gated import LARGEST_A_LOG


def unit_rows(x: Tensor) -> Tensor:
    return x / ((x * x).sum(-1, keepdim=True) + 1e-6).sqrt()


def softplus_decay(raw: Tensor, A_log: Tensor) -> Tensor:
    """Both factors are finite, so a gate that wipes the state has gradients of 0, not 0 × ∞."""
    raw = (raw + (A_log - LARGEST_A_LOG).relu()).clamp(max=torch.finfo(raw.dtype).max)
    return -A_log.clamp(max=LARGEST_A_LOG).exp() * torch.nn.functional.softplus(raw, threshold=40)


def delta_step(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """One token, after its decay: Sᵀq and the state, which is updated in place."""
    q, k = (x.repeat_interleave(v.shape[1] // k.shape[1], 1)[..., None] for x in (q, k))
    state.addcmul_(k, (beta[..., None] * (v - (k * state).sum(2)))[:, :, None])
    return (q * state).sum(2), state
