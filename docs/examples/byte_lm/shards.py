"""Splitting each row among the processes that `torchrun` starts. Alone, a process has it all."""

import torch
import torch.distributed as dist
from torch import Tensor, nn


def group() -> dist.ProcessGroup | None:
    return dist.group.WORLD


def own(x: Tensor) -> Tensor:
    """This process's shard of `[B, T, …]`."""
    return x.chunk(dist.get_world_size(), 1)[dist.get_rank()] if group() else x


def first_token(shard: Tensor) -> int:
    return dist.get_rank() * shard.shape[1] if group() else 0


def total(x: Tensor) -> Tensor:
    """The sum over all processes, in place."""
    if group():
        dist.all_reduce(x)
    return x


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, x: Tensor) -> Tensor:
        return total(x.clone(memory_format=torch.contiguous_format))

    backward = forward


def with_preceding(shard: Tensor, steps: int) -> Tensor:
    """`[B, T, C]` with the `steps` tokens before it in front, which are zero at a row's start."""
    if not group() or not steps:
        return nn.functional.pad(shard, (0, 0, steps, 0))
    rank, ranks = dist.get_rank(), dist.get_world_size()
    # Each process puts its last tokens in the next one's place, and the sum holds them all.
    places = nn.functional.pad(
        shard[:, -steps:], (0, 0, (rank + 1) * steps, (ranks - rank) * steps)
    )
    return torch.cat([_Total.apply(places)[:, rank * steps : (rank + 1) * steps], shard], 1)
