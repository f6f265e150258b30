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
        self.group, self.batch, self.length = group, *rows.shape[:2]
        self.offsets = None if offsets is None else offsets.clamp(0, self.length)
        """Those within the shard, where the other ranks' sequences are empty."""
        if offsets is None:
            first, whole = -group.rank() * self.length, group.size() * self.length
            offsets = torch.arange(
                first, first + whole + 1, whole, dtype=torch.int32, device=rows.device
            )
        self.bounds = offsets
        """The offsets as given. A plain batch has one pair for all its rows."""

    def _keep(self, states: Tensor, owned: Tensor) -> None:
        states.masked_fill_(~owned.view(-1, 1, 1, 1), 0)

    def share_final(self, final: Tensor) -> None:
        """Give every rank each sequence's state from the rank where it ends."""
        ends = self.bounds[1:]
        self._keep(final, (ends <= self.length) & ((ends > 0) | (self.group.rank() == 0)))
        torch.distributed.all_reduce(final, group=self.group)

    def summed(self, d_final: Tensor) -> Tensor:
        total = d_final.clone(memory_format=torch.contiguous_format)
        torch.distributed.all_reduce(total, group=self.group)
        return total

    def keep_own_starts(self, d_initial: Tensor) -> None:
        """Zero the gradients of the sequences that start on other ranks."""
        starts, last = self.bounds[:-1], self.group.rank() == self.group.size() - 1
        self._keep(d_initial, (starts >= 0) & ((starts < self.length) | last))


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
    (key, value), length, rank = given.shape[2:], relay.length, relay.group.rank()
    starts, ends = relay.bounds[:-1], relay.bounds[1:]
    if reverse:
        starts, ends, rank = length - ends, length - starts, relay.group.size() - 1 - rank
    enters, leaves = (starts < 0) & (ends > 0), (starts < length) & (ends > length)
    first = rank + (starts * enters).sum() // length
    enters = enters.view(-1, 1, 1, 1)

    identity = pad(torch.eye(key, dtype=given.dtype, device=given.device), (value, 0))
    states = scan(pad(values, (0, key)), torch.where(enters, identity, pad(given, (0, key))))[-1]
    maps = all_gather(relay.group, states[:, (end_slots * leaves).amax(0, keepdim=True)][:, 0])
    state = torch.zeros_like(given[: relay.batch])
    for other in range(rank):
        n, m = maps[-1 - other if reverse else other].split([value, key], 3)
        state = n + torch.where(first < other, m @ state, 0)
    return scan(values, torch.where(enters, state, given))
