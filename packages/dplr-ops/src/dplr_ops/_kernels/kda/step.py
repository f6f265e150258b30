"""One token of KDA, with its gates and norms, for `fused_recurrent`.

S ← diag(e^g) S      S ← S + β k (v − Sᵀk)ᵀ      o = Sᵀq
"""

import triton
import triton.language as tl
from torch import Tensor

from dplr_ops._configs import KDA_STEP_TABLE
from dplr_ops._kernels.kda.gates import log_decay, settings, strength
from dplr_ops._problems import Kda
from ops_common._kernels.tile import Value
from ops_common._linear._kernels.fused_recurrent import decayed, fused_recurrent
from ops_common._linear.pools import PoolIndices


@triton.jit
def _advance(state: tl.tensor, token: Value, SETTINGS: tl.constexpr) -> Value:
    q, k, v, g, beta, A_log, dt_bias = token
    state = decayed(
        state, log_decay(g + dt_bias, tl.cast(A_log, tl.float32), 1.0, SETTINGS)[None, :]
    )
    if SETTINGS.l2norm:
        q *= tl.rsqrt(tl.sum(q * q) + 1e-6)
        k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
    update = (v - tl.sum(state * k[None, :], 1)) * strength(beta, SETTINGS)
    state += update[:, None] * k[None, :]
    return tl.sum(state * q[None, :], 1), state


def step(p: Kda, out: Tensor, final_state: Tensor | None, indices: PoolIndices) -> None:
    heads, key = p.g.shape[2:]
    config = KDA_STEP_TABLE.lookup("kda.step_v_first" if p.state_v_first else "kda.step", 4, key)
    if (bias := p.dt_bias) is not None:
        p = p._replace(
            dt_bias=bias.as_strided((heads, key), (key * bias.stride(0), bias.stride(0)))
        )
    fused_recurrent(p, out, final_state, indices, config, _advance, settings(p))
