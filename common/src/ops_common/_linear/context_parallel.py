"""Context parallelism for a delta rule: passing the state from rank to rank.

Where a sequence crosses a shard's end, that end is a split point like those of `split`. Each rank
composes its last sequence's segments into one transition S ↦ MS + N. It gathers every rank's, and
applies those of the earlier ranks to find its own first state. The backward does the same from the
other end.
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
    global_cu_seqlens: Tensor
    """The caller's, counted from this shard's start. A plain batch has one sequence in them."""
    cu_seqlens: Tensor | None
    """Those clamped to the shard, so that the other ranks' sequences are empty."""


@opaque
def _fill(cp: ContextParallel) -> None:
    if cp.cu_seqlens is None:
        first, whole = -cp.shard.rank * cp.length, cp.shard.ranks * cp.length
        torch.arange(first, first + whole + 1, whole, out=cp.global_cu_seqlens)
    else:
        torch.clamp(cp.global_cu_seqlens, 0, cp.length, out=cp.cu_seqlens)


def locate_shard(shard: Shard, rows: Tensor, cu_seqlens: Tensor | None) -> ContextParallel:
    """`rows` is a `[B, T, …]` shard, and `cu_seqlens` are counted from its start."""
    global_cu_seqlens = rows.new_empty(2, dtype=torch.int32) if cu_seqlens is None else cu_seqlens
    within = None if cu_seqlens is None else cu_seqlens.new_empty(cu_seqlens.shape)
    _fill(cp := ContextParallel(shard, rows.shape[0], rows.shape[1], global_cu_seqlens, within))
    return cp


def _keep(states: Tensor, owned: Tensor) -> None:
    states.masked_fill_(~owned.view(-1, 1, 1, 1), 0)


@opaque
def sum_over_ranks(cp: ContextParallel, x: Tensor) -> None:
    torch.distributed.all_reduce(x, group=find_group(cp.shard.group))


@opaque
def share_final(cp: ContextParallel, final_state: Tensor) -> None:
    """Give every rank each sequence's state from the rank where it ends."""
    ends = cp.global_cu_seqlens[1:]
    _keep(final_state, (ends <= cp.length) & ((ends > 0) | (cp.shard.rank == 0)))
    sum_over_ranks(cp, final_state)


@opaque
def keep_own_starts(cp: ContextParallel, d_initial_state: Tensor) -> None:
    """Zero the gradients of the sequences that start on other ranks."""
    starts, last = cp.global_cu_seqlens[:-1], cp.shard.rank == cp.shard.ranks - 1
    _keep(d_initial_state, (starts >= 0) & ((starts < cp.length) | last))


def scan_across(
    cp: ContextParallel | None,
    scan: Callable[[Tensor, Tensor], tuple[Tensor, ...]],
    values: Tensor,
    h_in: Tensor,
    end_slots: Tensor,
    reverse: bool,
) -> tuple[Tensor, ...]:
    """A PyTorch backend's `scan(values, given)`, from the state that other ranks pass on.

    States are `[N, H, K, V]`, and the scan's last result is the one that leaves each slot.
    """
    if cp is None:
        return scan(values, h_in)
    (key, value), length, rank = h_in.shape[2:], cp.length, cp.shard.rank
    starts, ends = cp.global_cu_seqlens[:-1], cp.global_cu_seqlens[1:]
    if reverse:
        starts, ends, rank = length - ends, length - starts, cp.shard.ranks - 1 - rank
    enters, leaves = (starts < 0) & (ends > 0), (starts < length) & (ends > length)
    first = rank + (starts * enters).sum() // length
    enters = enters.view(-1, 1, 1, 1)

    identity = pad(torch.eye(key, dtype=h_in.dtype, device=h_in.device), (value, 0))
    states = scan(pad(values, (0, key)), torch.where(enters, identity, pad(h_in, (0, key))))[-1]
    leaving = states[:, (end_slots * leaves).amax(0, keepdim=True)][:, 0]
    transitions = all_gather(find_group(cp.shard.group), leaving)
    state = torch.zeros_like(h_in[: cp.batch])
    for other in range(rank):
        n, m = transitions[-1 - other if reverse else other].split([value, key], 3)
        state = n + torch.where(first < other, m @ state, 0)
    return scan(values, torch.where(enters, state, h_in))
