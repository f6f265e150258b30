"""The gated delta rule over all chunks at once, with a loop only for the state.

The equations and their names are those of `_kernels`. Problems come from `activated`.
"""

import torch
from torch import Tensor

from ops_common._linear._torch.chunks import Slots, invert_unit_lower
from ops_common._linear._torch.rule import ChunkedRule, Step
from wy_ops._problems import DeltaRule


class _GatedDeltaRule(ChunkedRule):
    """Tensors are `[B, slots, HV, chunk, …]`, and vectors are columns."""

    CHUNK = 64

    def __init__(self, p: DeltaRule, slots: Slots) -> None:
        if p.g is None or p.beta is None:
            raise ValueError("the PyTorch backend takes a problem from `activated`")
        super().__init__(p, slots)
        self.group, self.scale = p.v.shape[2] // p.k.shape[2], p.scale
        self.q = slots.gather(p.q).repeat_interleave(self.group, 2) * p.scale
        self.k = slots.gather(p.k).repeat_interleave(self.group, 2)
        self.beta = slots.gather(p.beta)[..., None]
        # Sum g separately for each pair of tokens: a difference of two cumsums loses digits.
        steps = slots.gather(p.g)[..., None]
        self.decay = steps.expand(*steps.shape[:-1], slots.chunk).tril(-1).cumsum(-2).exp().tril()
        self.gamma = self.decay[..., :1] * steps[..., :1, :].exp()
        self.rho, self.total = self.decay[..., -1, :, None], self.gamma[..., -1:, :]
        self.scores = self.q @ self.k.mT * self.decay
        self.gram = (self.k @ self.k.mT * self.decay).tril(-1)
        self.inverse = invert_unit_lower(self.beta * self.gram)

    def step(self, v: Tensor) -> Step:
        def step(c: int, state: Tensor) -> tuple[Tensor, Tensor]:
            residual = v[:, c] - self.gamma[:, c] * (self.k[:, c] @ state)
            u = self.inverse[:, c] @ (self.beta[:, c] * residual)
            return u, self.total[:, c] * state + self.k[:, c].mT @ (self.rho[:, c] * u)

        return step

    def reverse_step(self, do: Tensor) -> Step:
        within, read = self.scores.mT @ do, self.q.mT @ (self.gamma * do)

        def step(c: int, h: Tensor) -> tuple[Tensor, Tensor]:
            z = self.inverse[:, c].mT @ (within[:, c] + self.rho[:, c] * (self.k[:, c] @ h))
            erased = self.k[:, c].mT @ (self.beta[:, c] * self.gamma[:, c] * z)
            return z, self.total[:, c] * h + read[:, c] - erased

        return step

    def output(self, states: Tensor, u: Tensor) -> Tensor:
        return self.gamma * (self.q @ states) + self.scores @ u

    def gradients(
        self, do: Tensor, states: Tensor, u: Tensor, h: Tensor, z: Tensor
    ) -> dict[str, Tensor]:
        def rows(a: Tensor, b: Tensor) -> Tensor:
            return (a * b).sum(-1, keepdim=True)

        dp, f = do @ u.mT, -(z @ u.mT).tril(-1)
        read, recalled, written = (
            self.gamma * (do @ states.mT),
            self.gamma * (z @ states.mT),
            u @ h.mT,
        )
        pairs = (dp * self.scores).tril(-1) + self.beta * f * self.gram
        later = (pairs.sum(-1) - pairs.sum(-2))[..., None] + rows(self.q, read)
        later -= self.beta * rows(self.k, recalled)
        earlier = torch.nn.functional.pad(self.rho * rows(self.k, written), (0, 0, 1, -1))
        dg = later.flip(-2).cumsum(-2).flip(-2) + earlier.cumsum(-2)
        dg += self.total * (states * h).sum((-2, -1), keepdim=True)
        d_beta = rows(z, self.v) - rows(self.k, recalled) + rows(f, self.gram)

        dp, e = dp * self.decay, self.beta * f * self.decay
        dq = (read + dp @ self.k) * self.scale
        dk = self.rho * written - self.beta * recalled + dp.mT @ self.q + (e + e.mT) @ self.k
        dq, dk = (grad.unflatten(2, (-1, self.group)).sum(3) for grad in (dq, dk))
        return {"q": dq, "k": dk, "v": self.beta * z, "g": dg[..., 0], "beta": d_beta[..., 0]}


forward, backward = _GatedDeltaRule.forward, _GatedDeltaRule.backward
