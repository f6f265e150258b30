"""`cp_shard` and `cp_unshard`: from a whole tensor to one rank's shard of it, and back."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from eva_ops._layouts import (
    Layout,
    check_layout,
    gather_row,
    join,
    own_parts,
    parts_per_rank,
    reduce_row,
)
from ops_common._runtime.checks import check_integer
from ops_common._runtime.custom_op import define, define_differentiable
from ops_common._runtime.distributed import Group, agree, failing_together, find_group, own_shard
from ops_common._runtime.problems import schema


class _Exchange(NamedTuple):
    x: Tensor
    """A shard, or in the backward the whole row's gradient."""
    dim: int
    group: str
    ranks: int
    layout: str


def _time_first(p: _Exchange, length: int) -> Tensor:
    return p.x.new_empty(length, *p.x.shape[: p.dim], *p.x.shape[p.dim + 1 :])


def _allocate_row(backend: str, training: bool, *args: Any) -> list[Tensor]:
    p = _Exchange(*args)
    return [_time_first(p, p.x.shape[p.dim] * p.ranks).movedim(0, p.dim).contiguous()]


def _gather(backend: str, training: bool, *args: Any) -> list[Tensor]:
    p = _Exchange(*args)
    group, row = find_group(p.group), _time_first(p, p.x.shape[p.dim] * p.ranks)
    call = {"op": "cp_unshard", "x": p.x, "dim": p.dim, "cp_layout": p.layout}
    agree(group, p.x.device, **call, requires_grad=training)
    if row.numel():
        # As bytes, since neither gloo nor NCCL takes every integer type.
        shard = _time_first(p, p.x.shape[p.dim]).copy_(p.x.movedim(p.dim, 0))
        gather_row(group, p.layout, *(x.view(-1).view(torch.uint8) for x in (shard, row)))
    # Autograd would refuse in-place edits of a view.
    return [row.movedim(0, p.dim).contiguous().detach()]


def _allocate_shard(*args: Any) -> list[Tensor]:
    p = _Exchange(*args)
    return [_time_first(p, p.x.shape[p.dim] // p.ranks)]


def _reduce(*args: Any) -> list[Tensor]:
    p, (shard,) = _Exchange(*args), _allocate_shard(*args)
    if shard.numel():
        reduce_row(find_group(p.group), p.layout, p.x.movedim(p.dim, 0).contiguous(), shard)
    return [shard]


_backward = define("cp_unshard_backward", schema(_Exchange), _reduce, _allocate_shard)


def _save(ctx: Any, outputs: list[Tensor], x: Tensor, *settings: Any) -> list[Tensor]:
    ctx.settings = settings
    return outputs


def _gradients(ctx: Any, d_row: Tensor) -> list[Tensor]:
    p = _Exchange(d_row, *ctx.settings)
    return [_backward(*p)[0].movedim(0, p.dim)]


_unshard = define_differentiable(
    "cp_unshard", schema(_Exchange), _gather, _allocate_row, _save, _gradients
)


def _check_axis(x: Any, dim: Any) -> int:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, got {type(x).__name__}")
    if x.dim() == 0:
        raise ValueError("x must have an axis of tokens, got a scalar")
    return check_integer("dim", dim, -x.dim(), x.dim() - 1) % x.dim()


def _part_length(x: Tensor, dim: int, count: int, layout: str) -> int:
    if x.shape[dim] % count:
        raise ValueError(
            f"with cp_layout={layout!r}, x's size along dim {dim} must make {count} equal parts, "
            f"got {x.shape[dim]}"
        )
    return x.shape[dim] // count


def cp_shard(
    x: Tensor, cp_group: Group | None, *, dim: int, cp_layout: Layout = "contiguous"
) -> Tensor:
    """This rank's shard of a tensor that every rank has whole. Nothing is communicated.

    Args:
        x: of any type. Its gradient is zero outside the shard, so the ranks' add up to the whole.
        cp_group: a process group, or None to get `x` itself.
        dim: the axis of tokens.
        cp_layout: as for `eva_attention`. A contiguous shard is a view, and a zigzag one a copy.
    """
    dim, layout = _check_axis(x, dim), check_layout(cp_layout)
    if cp_group is None:
        return x
    _, rank, ranks = own_shard(cp_group, 0)
    length = _part_length(x, dim, ranks * parts_per_rank(layout), layout)
    return join([x.narrow(dim, i * length, length) for i in own_parts(layout, rank, ranks)], dim)


def cp_unshard(
    x: Tensor, cp_group: Group | None, *, dim: int, cp_layout: Layout = "contiguous"
) -> Tensor:
    """The whole tensor in the row's order, on every rank, from each rank's `cp_shard`.

    It is an all-gather, and its backward a reduce-scatter. So a shard's gradient is the sum of all
    ranks', and a loss that every rank computes from the result should be divided by their number.
    """
    with failing_together(cp_group):
        dim, layout = _check_axis(x, dim), check_layout(cp_layout)
        if cp_group is None:
            return x
        group, _, ranks = own_shard(cp_group, 0)
        _part_length(x, dim, parts_per_rank(layout), layout)
        return _unshard("torch", x, dim, group, ranks, layout)[0]
