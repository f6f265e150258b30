"""Checking each row's accepted path against the tree that the cache has kept."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eva_ops._kernels.drafts.keep import UNUSED
from eva_ops._problems import Drafts
from ops_common._kernels.launcher import launch

_STEPS = tl.constexpr(128)


@triton.jit(
    do_not_specialize=("per_row", "per_node", "length"), do_not_specialize_on_alignment=("nodes",)
)
def _eva_check_path(
    nodes: tl.tensor,
    positions: tl.tensor,
    kept_parents: tl.tensor,
    scored: tl.tensor,
    counts: tl.tensor,
    order: tl.tensor,
    per_row: tl.tensor,
    per_node: tl.tensor,
    length: tl.tensor,
    capacity: tl.tensor,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    fresh = tl.load(scored + row * 2) == tl.load(positions + row)
    size = tl.where(fresh, tl.load(scored + row * 2 + 1), 0)
    taken, bad = tl.zeros([_STEPS], tl.int32), tl.zeros([_STEPS], tl.int32)
    for first in tl.range(0, length, _STEPS, num_stages=1):
        step = first + tl.arange(0, _STEPS)
        given, inside = nodes + row * per_row + step.to(tl.int64) * per_node, step < length
        node = tl.load(given, mask=inside, other=-1)
        before = tl.load(given - per_node, mask=inside & (step > 0), other=-1)
        known = (node >= 0) & (node < size)
        parent = tl.load(kept_parents + row * capacity + node, mask=known, other=UNUSED)
        follows = known & (parent == before) & ((step == 0) | (before >= 0)) & (parent != UNUSED)
        taken += follows.to(tl.int32)
        bad |= (~follows & (node != -1)).to(tl.int32)
        tl.store(order + row * length + step, node, mask=inside)
    tl.store(counts + row, tl.where(tl.max(bad) == 0, tl.sum(taken), 0))


def check_path(nodes: Tensor, positions: Tensor, drafts: Drafts, counts: Tensor) -> Tensor:
    """Fill `counts`, with 0 for a bad path. Returns the nodes as a `Decoding`'s `order`."""
    order = nodes.new_empty(nodes.shape, dtype=torch.int64)
    tensors = nodes, positions, drafts.parents, drafts.scored, counts, order
    sizes = *nodes.stride(), nodes.shape[1], drafts.parents.shape[1]
    launch(_eva_check_path, (nodes.shape[0],), *tensors, *sizes)
    return order
