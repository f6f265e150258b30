"""One token of the gated delta rule, for the loop of the recurrent op."""

from torch import Tensor

from ops_common._linear._torch.fused_recurrent import decayed
from ops_common._linear._torch.gated import delta_step


def advance(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    return delta_step(decayed(state, g[..., None, None]), q, k, v, beta)
