"""What the kernels fuse, as ordinary differentiable operations before the operator."""

import functools

from ops_common._linear._torch.chunks import LOWEST_DECAY, sigmoid, widen
from ops_common._linear._torch.gated import softplus_decay, unit_rows
from ops_common._runtime.dtypes import accumulator
from wy_ops._problems import DeltaRule


def activated(p: DeltaRule) -> DeltaRule:
    """The same problem in one wide type, with both gates, and with nothing left to fuse."""
    dtype, rows = accumulator(p.v.dtype), p.v.shape[:3]
    wide = functools.partial(widen, dtype=dtype, cu_seqlens=p.cu_seqlens)
    q, k = wide(p.q), wide(p.k)
    if p.use_qk_l2norm_in_kernel:
        q, k = unit_rows(q), unit_rows(k)
    g = q.new_zeros(rows) if p.g is None else wide(p.g)
    if p.A_log is not None:
        raw = g if p.dt_bias is None else g + p.dt_bias.to(dtype)
        g = softplus_decay(raw, p.A_log.to(dtype))
    beta = q.new_ones(rows) if p.beta is None else wide(p.beta)
    if p.sigmoid_factor:
        beta = p.sigmoid_factor * sigmoid(beta)
    initial_state = None if p.initial_state is None else p.initial_state.to(dtype)
    g = g.clamp(min=LOWEST_DECAY)
    return DeltaRule(
        *(q, k, p.v.to(dtype), g, beta, None, None, initial_state, p.cu_seqlens, p.scale),
        use_qk_l2norm_in_kernel=False,
        use_beta_sigmoid_in_kernel=False,
        allow_neg_eigval=False,
        state_v_first=p.state_v_first,
    )
