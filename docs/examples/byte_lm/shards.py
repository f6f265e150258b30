"""Splitting each row among the processes that `torchrun` starts. Alone, a process has it all."""

from typing import Literal

import torch.distributed as dist
from torch import Tensor

from eva_ops import cp_shard

Layout = Literal["contiguous", "zigzag"]


def group() -> dist.ProcessGroup | None:
    return dist.group.WORLD


def eva_layout(context: int, window: int) -> Layout:
    """Zigzag evens out the processes' work, but needs an even number of windows in each."""
    ranks = dist.get_world_size() if group() else 1
    return "contiguous" if context % (2 * ranks * window) else "zigzag"


def own(x: Tensor, layout: Layout) -> Tensor:
    """This process's shard of `[B, T, …]`."""
    return cp_shard(x, group(), dim=1, cp_layout=layout)


def total(x: Tensor) -> Tensor:
    """The sum over all processes, in place."""
    if group():
        dist.all_reduce(x)
    return x
