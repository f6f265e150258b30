"""What the kernels fuse, as ordinary differentiable operations before the operator."""

import torch
from torch import Tensor

from ops_common._dtypes import accumulator
from wy_ops._problems import DeltaRule

# e^g is zero from here down, even in float64, and a g of −∞ would make NaN of its sums.
_FLOOR = -750.0


def activated(p: DeltaRule) -> DeltaRule:
    """The same problem in one wide type, with both gates, and with nothing left to fuse."""
    dtype, rows = accumulator(p.v.dtype), p.v.shape[:3]

    def widen(x: Tensor) -> Tensor:
        if p.cu_seqlens is None:
            return x.to(dtype)
        # Whatever lies past the last offset must not reach a gradient as 0 × NaN.
        used = torch.arange(rows[1], device=x.device) < p.cu_seqlens[-1]
        return torch.where(used.view(-1, *[1] * (x.dim() - 2)), x.to(dtype), 0)

    q, k = widen(p.q), widen(p.k)
    if p.l2norm:
        q, k = [x / ((x * x).sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k)]
    g = q.new_zeros(rows) if p.g is None else widen(p.g)
    if p.A_log is not None:
        raw = g if p.dt_bias is None else g + p.dt_bias.to(dtype)
        g = -p.A_log.to(dtype).exp() * torch.nn.functional.softplus(raw, threshold=40)
    beta = q.new_ones(rows) if p.beta is None else widen(p.beta)
    if p.sigmoid:
        beta = p.sigmoid * beta.sigmoid()
    initial = None if p.initial is None else p.initial.to(dtype)
    tensors = q, k, p.v.to(dtype), g.clamp(min=_FLOOR), beta, None, None, initial, p.cu_seqlens
    return DeltaRule(*tensors, p.scale, 0, False, p.v_first)
