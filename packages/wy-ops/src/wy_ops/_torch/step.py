"""One token of the gated delta rule, for the loop of the recurrent op."""

from torch import Tensor

from ops_common._linear._torch.fused_recurrent import decayed


def advance(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    q, k = (x.repeat_interleave(v.shape[1] // k.shape[1], 1)[..., None] for x in (q, k))
    state = decayed(state, g[..., None, None])
    state.addcmul_(k, (beta[..., None] * (v - (k * state).sum(2)))[:, :, None])
    return (q * state).sum(2), state
