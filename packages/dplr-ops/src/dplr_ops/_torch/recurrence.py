"""The rule over all chunks at once, with a loop only for the state.

The equations and their names are those of `_kernels`, and every chunk is treated as a hard one.
Problems come from `activated`.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from dplr_ops._problems import DeltaRule
from ops_common._linear._torch.chunks import Slots, invert_unit_lower, slot_groups
from ops_common._linear.context_parallel import ContextParallel, scan_across

_CHUNK = 32


def _stack(*tiles: Tensor) -> Tensor:
    return torch.cat(tiles, -2)


class _Chunked:
    """Tensors are `[B, slots, H, rows, …]`. `readers` has q above a, and `writers` k above b."""

    def __init__(self, p: DeltaRule, slots: Slots) -> None:
        self.slots, self.chunk = slots, slots.chunk
        q, k, self.v, a, b, self.g = (self.slots.gather(x) for x in p[:6])
        # With its own token's decay folded in, q reads the state before its step, as a does.
        self.q = q * p.scale
        self.readers, self.writers = _stack(self.q * self.g.exp(), a), _stack(k, b)
        self.token = torch.arange(self.chunk, device=q.device)
        self.row = self.token.repeat(2)[:, None]
        self.before, self.after = (self.token < self.row).to(q), (self.token > self.row).to(q)
        self.read, self.write = (self.before @ self.g).exp(), (self.after @ self.g).exp()
        self.total = self.g.sum(-2)[..., None].exp()

        self.pairs = q.new_zeros(*q.shape[:3], 2 * self.chunk, 2 * self.chunk)
        self.own = self.token[:, None] == self.row.T
        self.pairs[..., : self.chunk, :] = torch.where(self.own, self.q @ self.writers.mT, 0)
        for _, factor, meet in self.levels():
            level = (self.readers * factor) @ (self.writers * factor).mT
            self.pairs += torch.where(meet, level, 0)
        self.inverse = invert_unit_lower(-self.pairs[..., self.chunk :, self.chunk :])

    def levels(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """The tokens from each row to its block's middle, their decay, and the pairs that meet."""
        for level in range(self.chunk.bit_length() - 1):
            later = self.row >> level & 1 == 1
            span = torch.where(later, self.before, self.after)
            span = span * (self.row >> level == self.token >> level)
            yield span, (span @ self.g).exp(), later & ((self.row ^ self.row.T) >> level == 1)

    def scan(self, v: Tensor, initial: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each chunk's incoming state, V above U, and outgoing state."""
        state = initial[: v.shape[0]]
        a, writers = (self.readers * self.read)[..., self.chunk :, :], self.writers * self.write
        within = self.pairs[..., self.chunk :, : self.chunk] @ v
        steps = []
        for c in range(self.slots.count):
            incoming = self.slots.restart(c, state, initial, self.slots.opens)
            u = self.inverse[:, c] @ (a[:, c] @ incoming + within[:, c])
            written = _stack(v[:, c], u)
            state = self.total[:, c] * incoming + writers[:, c].mT @ written
            steps.append((incoming, written, state))
        states, values, outgoing = (torch.stack(x, 1) for x in zip(*steps, strict=True))
        return states, values, outgoing

    def reverse_scan(self, do: Tensor, final: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each chunk's H, dO above Z, and dS."""
        grad = final[: do.shape[0]]
        b, readers = (self.writers * self.write)[..., self.chunk :, :], self.readers * self.read
        within = self.pairs[..., : self.chunk, self.chunk :].mT @ do
        steps = []
        for c in reversed(range(self.slots.count)):
            h = self.slots.restart(c, grad, final, self.slots.closes)
            d_read = _stack(do[:, c], self.inverse[:, c].mT @ (b[:, c] @ h + within[:, c]))
            grad = self.total[:, c] * h + readers[:, c].mT @ d_read
            steps.append((h, d_read, grad))
        hs, d_reads, grads = (torch.stack(x, 1) for x in zip(*reversed(steps), strict=True))
        return hs, d_reads, grads


def delta_rule(
    p: DeltaRule, out: Tensor, final: Tensor | None, saved: list[Tensor], cp: ContextParallel | None
) -> None:
    for slots in slot_groups(p.v, p.cu_seqlens, _CHUNK, whole=cp is not None):
        x, initial = _Chunked(p, slots), slots.read_states(p, p.initial)
        states, values, outgoing = scan_across(cp, x.scan, x.v, initial, slots.last, False)
        q = (x.readers * x.read)[..., : x.chunk, :]
        slots.write(out, q @ states + x.pairs[..., : x.chunk, :] @ values)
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
    states, values, _ = scan_across(cp, x.scan, x.v, initial, x.slots.last, False)
    h, d_reads, d_states = scan_across(cp, x.reverse_scan, do, final, x.slots.first, True)
    dv = (x.writers * x.write)[..., : x.chunk, :] @ h + x.pairs[..., : x.chunk].mT @ d_reads

    d_readers, d_writers = x.read * (d_reads @ states.mT), x.write * (values @ h.mT)
    dg = x.before.T @ (x.readers * d_readers) + x.after.T @ (x.writers * d_writers)
    dg += (x.total * states * h).sum(-1)[..., None, :]
    d_pairs = d_reads @ values.mT
    for span, factor, meet in x.levels():
        level = torch.where(meet, d_pairs, 0)
        to_readers = factor * (level @ (x.writers * factor))
        to_writers = factor * (level.mT @ (x.readers * factor))
        dg += span.T @ (x.readers * to_readers + x.writers * to_writers)
        d_readers += to_readers
        d_writers += to_writers

    dg += (x.readers * d_readers)[..., : x.chunk, :]
    d_own = torch.where(x.own, d_pairs[..., : x.chunk, :], 0)
    dq, da = d_readers.chunk(2, -2)
    dk, db = (d_writers + d_own.mT @ x.q).chunk(2, -2)
    dq = (dq * x.g.exp() + d_own @ x.writers) * p.scale
    for target, result in zip(grads[:6], (dq, dk, dv, da, db, dg), strict=True):
        x.slots.write(target, result)
    x.slots.write_states(p, grads[6], d_states, x.slots.first)
