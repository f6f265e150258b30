"""Passing a recurrence's state from rank to rank.

A shard's two ends are cuts like those of `segments`, wherever a sequence crosses them. Each rank
composes its last sequence's segments into one map S ↦ MS + N, gathers every rank's, and chains
those before it to find its first state. The backward does the same from the other end.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ops_common._runtime.distributed import Shard, all_gather, find_group
from ops_common._runtime.plans import opaque


class ContextParallel(NamedTuple):
    shard: Shard
    batch: int
    length: int
    bounds: Tensor
    """The global offsets, counted from the shard's start. A plain batch has one pair."""
    offsets: Tensor | None
    """Those within the shard, where the other ranks' sequences are empty."""


@opaque
def _fill(cp: ContextParallel) -> None:
    if cp.offsets is None:
        first, whole = -cp.shard.rank * cp.length, cp.shard.ranks * cp.length
        torch.arange(first, first + whole + 1, whole, out=cp.bounds)
    else:
        torch.clamp(cp.bounds, 0, cp.length, out=cp.offsets)


def locate_shard(shard: Shard, rows: Tensor, offsets: Tensor | None) -> ContextParallel:
    """`rows` is a `[B, T, …]` shard, and `offsets` are counted from its start."""
    bounds = rows.new_empty(2, dtype=torch.int32) if offsets is None else offsets
    within = None if offsets is None else offsets.new_empty(offsets.shape)
    _fill(cp := ContextParallel(shard, rows.shape[0], rows.shape[1], bounds, within))
    return cp


def _keep(states: Tensor, owned: Tensor) -> None:
    states.masked_fill_(~owned.view(-1, 1, 1, 1), 0)


@opaque
def sum_over_ranks(cp: ContextParallel, x: Tensor) -> None:
    torch.distributed.all_reduce(x, group=find_group(cp.shard.group))


@opaque
def share_final(cp: ContextParallel, final: Tensor) -> None:
    """Give every rank each sequence's state from the rank where it ends."""
    ends = cp.bounds[1:]
    _keep(final, (ends <= cp.length) & ((ends > 0) | (cp.shard.rank == 0)))
    sum_over_ranks(cp, final)


@opaque
def keep_own_starts(cp: ContextParallel, d_initial: Tensor) -> None:
    """Zero the gradients of the sequences that start on other ranks."""
    starts, last = cp.bounds[:-1], cp.shard.rank == cp.shard.ranks - 1
    _keep(d_initial, (starts >= 0) & ((starts < cp.length) | last))


def scan_across(
    cp: ContextParallel | None,
    scan: Callable[[Tensor, Tensor], tuple[Tensor, ...]],
    values: Tensor,
    given: Tensor,
    end_slots: Tensor,
    reverse: bool,
) -> tuple[Tensor, ...]:
    """A PyTorch backend's `scan(values, given)`, from the state that other ranks pass on.

    States are `[N, H, K, V]`, and the scan's last result is the one that leaves each slot.
    """
    if cp is None:
        return scan(values, given)
    (key, value), length, rank = given.shape[2:], cp.length, cp.shard.rank
    starts, ends = cp.bounds[:-1], cp.bounds[1:]
    if reverse:
        starts, ends, rank = length - ends, length - starts, cp.shard.ranks - 1 - rank
    enters, leaves = (starts < 0) & (ends > 0), (starts < length) & (ends > length)
    first = rank + (starts * enters).sum() // length
    enters = enters.view(-1, 1, 1, 1)

    identity = pad(torch.eye(key, dtype=given.dtype, device=given.device), (value, 0))
    states = scan(pad(values, (0, key)), torch.where(enters, identity, pad(given, (0, key))))[-1]
    leaving = states[:, (end_slots * leaves).amax(0, keepdim=True)][:, 0]
    maps = all_gather(find_group(cp.shard.group), leaving)
    state = torch.zeros_like(given[: cp.batch])
    for other in range(rank):
        n, m = maps[-1 - other if reverse else other].split([value, key], 3)
        state = n + torch.where(first < other, m @ state, 0)
    return scan(values, torch.where(enters, state, given))
