"""Which tokens each rank holds under context parallelism.

A row is divided into equal *parts*, and a rank's shard is its parts joined: one in the contiguous
layout, and an early and a late one in the zigzag layout.
"""

from typing import Any, Literal, cast

import torch
from torch import Tensor

from ops_common._runtime.distributed import Group, all_gather, reduce_scatter

Layout = Literal["contiguous", "zigzag"]


def check_layout(cp_layout: Any) -> Layout:
    if not isinstance(cp_layout, str) or cp_layout not in ("contiguous", "zigzag"):
        raise ValueError(f"cp_layout must be 'contiguous' or 'zigzag', got {cp_layout!r}")
    return cast(Layout, cp_layout)


def own_parts(layout: str, rank: int, ranks: int) -> list[int]:
    """The places of a rank's parts in the row, in rising order."""
    return [rank, 2 * ranks - 1 - rank] if layout == "zigzag" else [rank]


def parts_per_rank(layout: str) -> int:
    return len(own_parts(layout, 0, 1))


def split(x: Tensor, axis: int, count: int) -> list[Tensor]:
    """Views of `count` equal parts."""
    if count == 1:
        return [x]
    length = x.shape[axis] // count
    return [x.narrow(axis, i * length, length) for i in range(count)]


def join(parts: list[Tensor], axis: int) -> Tensor:
    """`torch.cat`, with no copy of a single part."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def _by_rank(layout: str, ranks: int) -> list[int]:
    """The parts in the order in which a collective has them."""
    return [part for rank in range(ranks) for part in own_parts(layout, rank, ranks)]


def gather_row(group: Group, layout: str, shard: Tensor, row: Tensor) -> None:
    """Fill the contiguous `row` with all ranks' shards, in one all-gather. Time comes first."""
    if layout == "contiguous":
        all_gather(group, shard, row)
        return
    order = _by_rank(layout, group.size())
    gathered = all_gather(group, shard).flatten(0, 1)
    parts = dict(zip(order, split(gathered, 0, len(order)), strict=True))
    torch.cat([parts[i] for i in sorted(parts)], out=row)


def reduce_row(group: Group, layout: str, row: Tensor, shard: Tensor) -> None:
    """`gather_row`'s backward: `shard` gets its parts of the sum of all ranks' rows."""
    if layout != "contiguous":
        order = _by_rank(layout, group.size())
        parts = split(row, 0, len(order))
        row = torch.cat([parts[i] for i in order])
    reduce_scatter(group, row, shard)
