"""One token of the DPLR delta rule, for the loop of the recurrent ops."""

from torch import Tensor

from ops_common._linear._torch.fused_recurrent import decayed


def advance(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, g: Tensor
) -> tuple[Tensor, Tensor]:
    recalled = (a[..., None] * state).sum(2, keepdim=True)
    state = decayed(state, g[..., None])
    state.addcmul_(b[..., None], recalled).addcmul_(k[..., None], v[:, :, None])
    return (q[..., None] * state).sum(2), state
