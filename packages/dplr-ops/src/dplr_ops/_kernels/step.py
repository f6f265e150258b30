"""One token of the DPLR delta rule, with its decay's activation, for `fused_recurrent`.

S ← diag(e^g) S + b (aᵀS) + k vᵀ      o = Sᵀq
"""

import triton
import triton.language as tl
from torch import Tensor

from dplr_ops._configs import STEP_TABLE
from dplr_ops._kernels.decay import log_decay
from dplr_ops._problems import DeltaRule
from ops_common._kernels.tile import Value
from ops_common._linear._kernels.fused_recurrent import decayed, fused_recurrent
from ops_common._linear.pools import PoolIndices


@triton.jit
def _advance(state: tl.tensor, token: Value, DECAY: tl.constexpr) -> Value:
    q, k, _, a, b, w = [x[None, :] for x in token]
    recalled = tl.sum(state * a, 1)
    state = decayed(state, log_decay(w, 1, DECAY))
    state += token[2][:, None] * k + recalled[:, None] * b
    return tl.sum(state * q, 1), state


def step(p: DeltaRule, out: Tensor, final_state: Tensor | None, indices: PoolIndices) -> None:
    name = "dplr.step_v_first" if p.state_v_first else "dplr.step"
    config = STEP_TABLE.lookup(name, 4, p.k.shape[3])
    fused_recurrent(p, out, final_state, indices, config, _advance, p.decay)
