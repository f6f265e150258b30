"""The gated delta rule over all chunks at once, with a loop only for the state.

The equations and their names are those of `_kernels`. Problems come from `activated`.
"""

import torch
from torch import Tensor

from ops_common._linear._torch.chunks import Slots, invert_unit_lower, slot_groups
from ops_common._linear.context_parallel import ContextParallel, scan_across
from wy_ops._problems import DeltaRule

_CHUNK = 64


class _Chunked:
    """Tensors are `[B, slots, HV, chunk, …]`, and vectors are columns."""

    def __init__(self, p: DeltaRule, slots: Slots) -> None:
        if p.g is None or p.beta is None:
            raise ValueError("the PyTorch backend takes a problem from `activated`")
        self.group = p.v.shape[2] // p.k.shape[2]
        self.slots = slots
        self.q = slots.gather(p.q).repeat_interleave(self.group, 2) * p.scale
        self.k = slots.gather(p.k).repeat_interleave(self.group, 2)
        self.v, self.beta = slots.gather(p.v), slots.gather(p.beta)[..., None]
        # Each pair's exponent is a sum of its own: differences of running sums lose digits.
        steps = slots.gather(p.g)[..., None]
        self.decay = steps.expand(*steps.shape[:-1], slots.chunk).tril(-1).cumsum(-2).exp().tril()
        self.gamma = self.decay[..., :1] * steps[..., :1, :].exp()
        self.rho, self.total = self.decay[..., -1, :, None], self.gamma[..., -1:, :]
        self.scores = self.q @ self.k.mT * self.decay
        self.gram = (self.k @ self.k.mT * self.decay).tril(-1)
        self.inverse = invert_unit_lower(self.beta * self.gram)

    def scan(self, v: Tensor, initial: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each chunk's incoming state, U and outgoing state."""
        state = initial[: v.shape[0]]
        steps = []
        for c in range(self.slots.count):
            incoming = self.slots.restart(c, state, initial, self.slots.opens)
            residual = v[:, c] - self.gamma[:, c] * (self.k[:, c] @ incoming)
            u = self.inverse[:, c] @ (self.beta[:, c] * residual)
            state = self.total[:, c] * incoming + self.k[:, c].mT @ (self.rho[:, c] * u)
            steps.append((incoming, u, state))
        states, updates, outgoing = (torch.stack(x, 1) for x in zip(*steps, strict=True))
        return states, updates, outgoing

    def reverse_scan(self, do: Tensor, final: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each chunk's H, Z and dS."""
        grad = final[: do.shape[0]]
        within, read = self.scores.mT @ do, self.q.mT @ (self.gamma * do)
        steps = []
        for c in reversed(range(self.slots.count)):
            h = self.slots.restart(c, grad, final, self.slots.closes)
            z = self.inverse[:, c].mT @ (within[:, c] + self.rho[:, c] * (self.k[:, c] @ h))
            erased = self.k[:, c].mT @ (self.beta[:, c] * self.gamma[:, c] * z)
            grad = self.total[:, c] * h + read[:, c] - erased
            steps.append((h, z, grad))
        hs, zs, grads = (torch.stack(x, 1) for x in zip(*reversed(steps), strict=True))
        return hs, zs, grads


def delta_rule(
    p: DeltaRule, out: Tensor, final: Tensor | None, saved: list[Tensor], cp: ContextParallel | None
) -> None:
    for slots in slot_groups(p.v, p.cu_seqlens, _CHUNK, whole=cp is not None):
        x, initial = _Chunked(p, slots), slots.read_states(p, p.initial)
        states, u, outgoing = scan_across(cp, x.scan, x.v, initial, slots.last, False)
        slots.write(out, x.gamma * (x.q @ states) + x.scores @ u)
        slots.write_states(p, final, outgoing, slots.last)


def delta_rule_backward(
    p: DeltaRule,
    saved: list[Tensor],
    d_out: Tensor,
    d_final: Tensor | None,
    grads: list[Tensor],
    cp: ContextParallel | None,
) -> None:
    for slots in slot_groups(p.v, p.cu_seqlens, _CHUNK, whole=cp is not None):
        _backward(p, _Chunked(p, slots), d_out, d_final, grads, cp)


def _backward(
    p: DeltaRule,
    x: _Chunked,
    d_out: Tensor,
    d_final: Tensor | None,
    grads: list[Tensor],
    cp: ContextParallel | None,
) -> None:
    do = x.slots.gather(d_out)
    initial, final = (x.slots.read_states(p, given) for given in (p.initial, d_final))
    states, u, _ = scan_across(cp, x.scan, x.v, initial, x.slots.last, False)
    h, z, d_states = scan_across(cp, x.reverse_scan, do, final, x.slots.first, True)

    def rows(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum(-1, keepdim=True)

    dp, f = do @ u.mT, -(z @ u.mT).tril(-1)
    read, recalled, written = x.gamma * (do @ states.mT), x.gamma * (z @ states.mT), u @ h.mT
    pairs = (dp * x.scores).tril(-1) + x.beta * f * x.gram
    later = (pairs.sum(-1) - pairs.sum(-2))[..., None] + rows(x.q, read)
    later -= x.beta * rows(x.k, recalled)
    earlier = torch.nn.functional.pad(x.rho * rows(x.k, written), (0, 0, 1, -1))
    dg = later.flip(-2).cumsum(-2).flip(-2) + earlier.cumsum(-2)
    dg += x.total * (states * h).sum((-2, -1), keepdim=True)
    d_beta = rows(z, x.v) - rows(x.k, recalled) + rows(f, x.gram)

    dp, e = dp * x.decay, x.beta * f * x.decay
    dq = (read + dp @ x.k) * p.scale
    dk = x.rho * written - x.beta * recalled + dp.mT @ x.q + (e + e.mT) @ x.k
    dq, dk = (grad.unflatten(2, (-1, x.group)).sum(3) for grad in (dq, dk))
    results = dq, dk, x.beta * z, dg[..., 0], d_beta[..., 0]
    for target, result in zip(grads[:5], results, strict=True):
        x.slots.write(target, result)
    x.slots.write_states(p, grads[-1], d_states, x.slots.first)
