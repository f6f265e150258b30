"""What the kernels fuse, as ordinary differentiable operations before the operator."""

import math

from dplr_ops._problems import DeltaRule
from ops_common._linear._torch.chunks import LOWEST_DECAY, sigmoid, widen
from ops_common._runtime.dtypes import accumulator


def activated(p: DeltaRule) -> DeltaRule:
    """The same problem in one wide type, with a finite log decay."""
    dtype = accumulator(p.v.dtype)
    q, k, v, a, b = (x.to(dtype) for x in (p.q, p.k, p.v, p.a, p.b))
    g = widen(p.w, dtype, p.cu_seqlens)
    if p.decay == "loglog":
        g = -g.clamp(max=math.log(-LOWEST_DECAY)).exp()
    elif p.decay == "logit":
        g = -math.exp(-0.5) * sigmoid(g)
    initial_state = None if p.initial_state is None else p.initial_state.to(dtype)
    g = g.clamp(min=LOWEST_DECAY)
    return DeltaRule(q, k, v, a, b, g, initial_state, p.cu_seqlens, p.scale, "log", p.state_v_first)
