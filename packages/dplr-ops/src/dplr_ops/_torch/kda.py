"""KDA on the PyTorch backend, as the DPLR rule with the keys βk, a = k e^g and b = −βk."""

import functools

from torch import Tensor

from dplr_ops._problems import DeltaRule, Kda
from dplr_ops._torch.recurrence import DplrRule
from ops_common._linear._torch.chunks import LOWEST_DECAY, Slots, sigmoid, widen
from ops_common._linear._torch.fused_recurrent import decayed
from ops_common._linear._torch.gated import delta_step, softplus_decay, unit_rows
from ops_common._linear.gated import LARGEST_A_LOG
from ops_common._runtime.dtypes import accumulator

# The sigmoid and its slope are exactly 0 or 1 beyond this, even in float64.
_SATURATED = 800.0


def _log_decay(p: Kda, g: Tensor) -> Tensor:
    if p.gate == "log":
        return g
    if p.dt_bias is not None:
        g = g + p.dt_bias.to(g.dtype).reshape(g.shape[2:])
    A_log = g.new_zeros(()) if p.A_log is None else p.A_log.to(g.dtype)[:, None]
    if p.gate == "softplus":
        return softplus_decay(g, A_log)
    # An infinite g would make NaN of the rate's gradient of 0.
    g = g.nan_to_num(nan=float("nan")) * A_log.clamp(max=LARGEST_A_LOG).exp()
    return p.lower_bound * sigmoid(g.clamp(-_SATURATED, _SATURATED))


def activated(p: Kda) -> Kda:
    """The same problem in one wide type, with a finite log decay and nothing left to fuse."""
    dtype = accumulator(p.v.dtype)
    q, k, g, beta = map(
        functools.partial(widen, dtype=dtype, cu_seqlens=p.cu_seqlens), (p.q, p.k, p.g, p.beta)
    )
    if p.use_qk_l2norm_in_kernel:
        q, k = unit_rows(q), unit_rows(k)
    if p.sigmoid_factor:
        beta = p.sigmoid_factor * sigmoid(beta)
    initial_state = None if p.initial_state is None else p.initial_state.to(dtype)
    g = _log_decay(p, g).clamp(min=LOWEST_DECAY)
    return Kda(
        *(q, k, p.v.to(dtype), g, beta, None, None, initial_state, p.cu_seqlens, p.scale),
        gate="log",
        lower_bound=0.0,
        use_qk_l2norm_in_kernel=False,
        use_beta_sigmoid_in_kernel=False,
        allow_neg_eigval=False,
        state_v_first=p.state_v_first,
    )


class _KdaRule(DplrRule):
    def __init__(self, p: Kda, slots: Slots) -> None:
        self.group = p.v.shape[2] // p.k.shape[2]
        q, k = (x.repeat_interleave(self.group, 2) for x in (p.q, p.k))
        written = k * p.beta[..., None]
        rows = q, written, p.v, k * p.g.exp(), -written, p.g
        super().__init__(DeltaRule(*rows, None, p.cu_seqlens, p.scale, "log", False), slots)
        self.k, self.beta = slots.gather(k), slots.gather(p.beta)[..., None]

    def gradients(self, *results: Tensor) -> dict[str, Tensor]:
        d = super().gradients(*results)
        read, written = d["a"] * self.g.exp(), d["k"] - d["b"]
        dq, dk = (
            x.unflatten(2, (-1, self.group)).sum(3) for x in (d["q"], read + self.beta * written)
        )
        gates = {"g": d["w"] + self.k * read, "beta": (self.k * written).sum(-1)}
        return {"q": dq, "k": dk, "v": d["v"], **gates}


forward, backward = _KdaRule.forward, _KdaRule.backward


def advance(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    return delta_step(decayed(state, g[..., None]), q, k, v, beta)
