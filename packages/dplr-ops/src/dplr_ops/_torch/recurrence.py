"""The rule over all chunks at once, with a loop only for the state.

The equations and their names are those of `_kernels`, and every chunk is treated as a hard one.
Problems come from `activated`.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from dplr_ops._problems import DeltaRule
from ops_common._linear._torch.chunks import Slots, invert_unit_lower
from ops_common._linear._torch.rule import ChunkedRule, Step


def _stack(*tiles: Tensor) -> Tensor:
    return torch.cat(tiles, -2)


class DplrRule(ChunkedRule):
    """Tensors are `[B, slots, H, rows, …]`. `readers` stacks q and a, and `writers` k and b."""

    CHUNK = 32

    def __init__(self, p: DeltaRule, slots: Slots) -> None:
        super().__init__(p, slots)
        self.chunk, self.scale = slots.chunk, p.scale
        q, k, a, b, self.g = map(slots.gather, (p.q, p.k, p.a, p.b, p.w))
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
        """For each level: the tokens from a row to its block's middle, their decay, the pairs."""
        for level in range(self.chunk.bit_length() - 1):
            later = self.row >> level & 1 == 1
            span = torch.where(later, self.before, self.after)
            span = span * (self.row >> level == self.token >> level)
            yield span, (span @ self.g).exp(), later & ((self.row ^ self.row.T) >> level == 1)

    def step(self, v: Tensor) -> Step:
        """The updates stack V and U."""
        a, writers = (self.readers * self.read)[..., self.chunk :, :], self.writers * self.write
        within = self.pairs[..., self.chunk :, : self.chunk] @ v

        def step(c: int, state: Tensor) -> tuple[Tensor, Tensor]:
            written = _stack(v[:, c], self.inverse[:, c] @ (a[:, c] @ state + within[:, c]))
            return written, self.total[:, c] * state + writers[:, c].mT @ written

        return step

    def reverse_step(self, do: Tensor) -> Step:
        """The updates stack dO and Z."""
        b, readers = (self.writers * self.write)[..., self.chunk :, :], self.readers * self.read
        within = self.pairs[..., : self.chunk, self.chunk :].mT @ do

        def step(c: int, h: Tensor) -> tuple[Tensor, Tensor]:
            d_read = _stack(do[:, c], self.inverse[:, c].mT @ (b[:, c] @ h + within[:, c]))
            return d_read, self.total[:, c] * h + readers[:, c].mT @ d_read

        return step

    def output(self, states: Tensor, values: Tensor) -> Tensor:
        q = (self.readers * self.read)[..., : self.chunk, :]
        return q @ states + self.pairs[..., : self.chunk, :] @ values

    def gradients(
        self, do: Tensor, states: Tensor, values: Tensor, h: Tensor, d_reads: Tensor, /
    ) -> dict[str, Tensor]:
        dv = (self.writers * self.write)[..., : self.chunk, :] @ h + self.pairs[
            ..., : self.chunk
        ].mT @ d_reads

        d_readers, d_writers = self.read * (d_reads @ states.mT), self.write * (values @ h.mT)
        dg = self.before.T @ (self.readers * d_readers) + self.after.T @ (self.writers * d_writers)
        dg += (self.total * states * h).sum(-1)[..., None, :]
        d_pairs = d_reads @ values.mT
        for span, factor, meet in self.levels():
            level = torch.where(meet, d_pairs, 0)
            to_readers = factor * (level @ (self.writers * factor))
            to_writers = factor * (level.mT @ (self.readers * factor))
            dg += span.T @ (self.readers * to_readers + self.writers * to_writers)
            d_readers += to_readers
            d_writers += to_writers

        dg += (self.readers * d_readers)[..., : self.chunk, :]
        d_own = torch.where(self.own, d_pairs[..., : self.chunk, :], 0)
        dq, da = d_readers.chunk(2, -2)
        dk, db = (d_writers + d_own.mT @ self.q).chunk(2, -2)
        dq = (dq * self.g.exp() + d_own @ self.writers) * self.scale
        return {"q": dq, "k": dk, "v": dv, "a": da, "b": db, "w": dg}


forward, backward = DplrRule.forward, DplrRule.backward
