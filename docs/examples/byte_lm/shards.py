"""Splitting each row among the processes that `torchrun` starts. Alone, a process has it all."""

import torch.distributed as dist
from torch import Tensor


def group() -> dist.ProcessGroup | None:
    return dist.group.WORLD


def own(x: Tensor) -> Tensor:
    """This process's shard of `[B, T, …]`."""
    return x.chunk(dist.get_world_size(), 1)[dist.get_rank()] if group() else x


def total(x: Tensor) -> Tensor:
    """The sum over all processes, in place."""
    if group():
        dist.all_reduce(x)
    return x
