"""Passing a recurrence's state from rank to rank.

A shard's two ends are cuts like those of `segments`, wherever a sequence crosses them. Each rank
composes its last sequence's segments into one map S ↦ MS + N, gathers every rank's, and chains
those before it to find its first state. The backward does the same from the other end.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from ops_common._shards import Group, all_gather


class Relay:
    def __init__(self, group: Group, rows: Tensor, offsets: Tensor | None) -> None:
        """`rows` is a `[B, T, …]` shard, and `offsets` are counted from its start."""
        self._group, self._length, self._packed = group, rows.shape[1], offsets is not None
        length, rank, ranks = self._length, group.rank(), group.size()
        self.offsets = None if offsets is None else offsets.clamp(0, length)
        """Those within the shard, where the other ranks' sequences are empty."""

        def pair(first: int, step: int) -> Tensor:
            stop = first + step + 1
            return torch.arange(first, stop, step, dtype=torch.int32, device=rows.device)

        self._bounds = pair(-rank * length, ranks * length) if offsets is None else offsets
        ends = pair(0, length)
        after = torch.searchsorted(self._bounds, ends, out_int32=True)
        crossed = after == torch.searchsorted(self._bounds, ends, out_int32=True, right=True)
        self.edges = after % len(self._bounds) * crossed - 1
        """The sequences that cross the shard's start and end, or −1. A plain batch's are all 0."""

    def gather(self, own: Tensor, reverse: bool) -> tuple[Tensor, Tensor | None]:
        """The maps of the ranks that the scan meets before this one, in its order.

        In a packed row, also the first of them that counts, as a `[1]` tensor.
        """
        maps, rank = all_gather(self._group, own), self._group.rank()
        maps = maps[rank + 1 :].flip(0) if reverse else maps[:rank]
        if not self._packed:
            return maps, None
        if reverse:
            outside = self._bounds[self.edges[1:] + 1] - self._length
        else:
            outside = -self._bounds[self.edges[:1]]
        return maps, (len(maps) + -outside // self._length).clamp(0, len(maps))

    def _keep(self, states: Tensor, owned: Tensor) -> None:
        states.masked_fill_(~owned.view(-1, 1, 1, 1), 0)

    def share_final(self, final: Tensor) -> None:
        """Give every rank each sequence's state from the rank where it ends."""
        ends = self._bounds[1:]
        self._keep(final, (ends <= self._length) & ((ends > 0) | (self._group.rank() == 0)))
        torch.distributed.all_reduce(final, group=self._group)

    def summed(self, d_final: Tensor) -> Tensor:
        total = d_final.clone(memory_format=torch.contiguous_format)
        torch.distributed.all_reduce(total, group=self._group)
        return total

    def keep_own_starts(self, d_initial: Tensor) -> None:
        """Zero the gradients of the sequences that start on other ranks."""
        starts, last = self._bounds[:-1], self._group.rank() == self._group.size() - 1
        self._keep(d_initial, (starts >= 0) & ((starts < self._length) | last))


def scan_across(
    relay: Relay | None,
    scan: Callable[[Tensor, Tensor], tuple[Tensor, ...]],
    values: Tensor,
    given: Tensor,
    end_slots: Tensor,
    reverse: bool,
) -> tuple[Tensor, ...]:
    """A PyTorch backend's `scan(values, given)`, from the state that other ranks pass on.

    States are `[N, H, K, V]`, and the scan's last result is the one that leaves each slot.
    """
    if relay is None:
        return scan(values, given)
    key, value = given.shape[2:]
    entering, leaving = relay.edges.flip(0) if reverse else relay.edges
    enters = (torch.arange(len(end_slots), device=given.device) == entering).view(-1, 1, 1, 1)
    identity = pad(torch.eye(key, dtype=given.dtype, device=given.device), (value, 0))
    states = scan(pad(values, (0, key)), torch.where(enters, identity, pad(given, (0, key))))[-1]
    maps, first = relay.gather(states[:, end_slots[leaving[None]]][:, 0], reverse)
    state = torch.zeros_like(given[: len(values)])
    for i, (n, m) in enumerate(x.split([value, key], 3) for x in maps):
        state = n + (m @ state if first is None else torch.where(first < i, m @ state, 0))
    return scan(values, torch.where(enters, state, given))
