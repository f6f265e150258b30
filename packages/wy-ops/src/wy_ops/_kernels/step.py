"""One token of the gated delta rule, with its gates and norms, for `fused_recurrent`.

S ← e^g S      S ← S + β k (v − Sᵀk)ᵀ      o = Sᵀq
"""

import triton
import triton.language as tl
from torch import Tensor

from ops_common._kernels.tile import Value
from ops_common._linear._kernels.fused_recurrent import OutputNorm, decayed, fused_recurrent
from ops_common._linear._kernels.gated.gates import gate_terms, softplus
from ops_common._linear.pools import PoolIndices
from ops_common._runtime.configs import Config
from ops_common._runtime.sizes import block_width
from wy_ops._configs import STEP_TABLE
from wy_ops._problems import DeltaRule

# The bits of OPTIONS.
_GATED, _RAW_GATE, _BETA, _SIGMOID, _DOUBLED, _L2NORM = (tl.constexpr(2**i) for i in range(6))


@triton.jit
def _advance(state: tl.tensor, token: Value, OPTIONS: tl.constexpr) -> Value:
    q, k, v, g, beta, A_log, dt_bias = token
    if _RAW_GATE & OPTIONS:
        raw, rate = gate_terms(g + dt_bias, A_log)
        g = rate * softplus(raw)
    if _GATED & OPTIONS:
        state = decayed(state, g)
    if _SIGMOID & OPTIONS:
        beta = tl.sigmoid(beta) * (2 if _DOUBLED & OPTIONS else 1)
    if _L2NORM & OPTIONS:
        q *= tl.rsqrt(tl.sum(q * q) + 1e-6)
        k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
    update = v - tl.sum(state * k[None, :], 1)
    if _BETA & OPTIONS:
        update *= beta
    state += update[:, None] * k[None, :]
    return tl.sum(state * q[None, :], 1), state


def step(
    p: DeltaRule,
    out: Tensor,
    final_state: Tensor | None,
    indices: PoolIndices,
    norm: OutputNorm | None = None,
) -> None:
    config = STEP_TABLE.lookup("wy.step_v_first" if p.state_v_first else "wy.step", 4, p.k.shape[3])
    if norm is not None:
        # Each thread holds 64 of the state's entries, as it does in the table's settings.
        values, keys = block_width(p.v.shape[3]), max(block_width(p.k.shape[3]), 64)
        config = Config(values, 16, max(values * keys // (32 * 64), 1), 1)
    flags = {
        _GATED: p.g is not None,
        _RAW_GATE: p.A_log is not None,
        _BETA: p.beta is not None,
        _SIGMOID: p.use_beta_sigmoid_in_kernel,
        _DOUBLED: p.allow_neg_eigval,
        _L2NORM: p.use_qk_l2norm_in_kernel,
    }
    options = sum(bit.value for bit, on in flags.items() if on)
    fused_recurrent(p, out, final_state, indices, config, _advance, options, norm)
