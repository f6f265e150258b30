"""Keeping a tree's nodes in the cache's `Drafts`, and finding each node's ancestors."""

from typing import Any

import torch
import triton
import triton.language as tl

from eva_ops import _problems
from eva_ops._kernels.segments import place
from eva_ops._problems import Decoding, Drafts, Tree
from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import pointer_operand
from ops_common._kernels.tile import Value, load_tile, open_rows, store_tile
from ops_common._runtime.sizes import block_width, cdiv, padded

UNUSED = tl.constexpr(_problems.UNUSED)
_NODES = tl.constexpr(16)
_CHECKED = tl.constexpr(128)


@triton.jit
def _is_real(real: Value, node: tl.tensor, valid: tl.tensor) -> tl.tensor:
    if real is not None:
        valid &= tl.load(real + node, mask=valid, other=0) != 0
    return valid


@triton.jit
def _parent_of(parents: Value, node: tl.tensor, valid: tl.tensor) -> Value:
    """The parent, or −1 in place of a bad one, and whether it is in range."""
    given = tl.load(parents[0] + node.to(tl.int64) * parents[1], mask=valid, other=-1)
    in_range = (given >= -1) & (given < node)
    return tl.where(in_range, given, -1).to(tl.int32), in_range


@triton.jit
def _has_bad_parent(parents: Value, real: Value, length: tl.tensor) -> tl.tensor:
    bad = tl.zeros([_CHECKED], tl.int32)
    for first in tl.range(0, length, _CHECKED, num_stages=1):
        node = first + tl.arange(0, _CHECKED)
        present = _is_real(real, node, node < length)
        parent, in_range = _parent_of(parents, node, present)
        bad |= (~in_range | (_is_real(real, parent, parent >= 0) != (parent >= 0))).to(tl.int32)
    return tl.max(bad) != 0


@triton.jit
def _mark_ancestors(
    parents: Value, ancestors: Value, slot: tl.tensor, present: tl.tensor, length: tl.tensor
) -> tl.tensor:
    """Fill this slot's rows of `ancestors` as far as the diagonal, and return the nodes' depths.

    A parent comes before its child, so the climb passes each tile of columns once, from the right.
    """
    current = tl.where(present, slot * _NODES + tl.arange(0, _NODES), -1)
    depth = tl.zeros([_NODES], tl.int32)
    for back in tl.range(slot + 1, num_stages=1):
        first = (slot - back) * _NODES
        marks = tl.zeros([_NODES, _NODES], tl.int32)
        while tl.max(current) >= first:
            here = current >= first
            marks |= (current[:, None] == first + tl.arange(0, _NODES)[None, :]).to(tl.int32)
            depth += here.to(tl.int32)
            current = tl.where(here, _parent_of(parents, current, here)[0], current)
        store_tile(ancestors, slot * _NODES, length, marks, first)
    return depth


@triton.jit
def _isolated(k: tl.tensor, v: tl.tensor) -> Value:
    """Move a value's NaN or inf to its key. A weight of 0 would not hide it from other branches."""
    finite = tl.abs(v.to(tl.float32)) < float("inf")
    sound = tl.min(finite.to(tl.int32), 1) != 0
    k = tl.where(sound[:, None], k.to(tl.float32), float("nan"))
    return k, tl.where(finite, v, tl.zeros_like(v))


@triton.jit
def _copy_parameter(pair: Value, head: tl.tensor, K: tl.constexpr) -> None:
    row = load_tile(open_rows(pair[0], 0, head), 0, 1, 1, K)
    store_tile(open_rows(pair[1], 0, head), 0, 1, row)


@triton.jit(
    do_not_specialize=("per_row", "per_node", "slots", "heads", "length", "window", "max_len"),
    do_not_specialize_on_alignment=("parents",),
)
def _eva_keep_drafts(
    k: Value,
    v: Value,
    mu: Value,
    phi: Value,
    parents: tl.tensor,
    real: Value,
    positions: tl.tensor,
    ancestors: Value,
    kept_parents: tl.tensor,
    scored: tl.tensor,
    per_row: tl.tensor,
    per_node: tl.tensor,
    slots: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    capacity: tl.tensor,
    window: tl.tensor,
    max_len: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
) -> None:
    """Each of the first four is the caller's operand and then the cache's."""
    batch, head, slot = place(slots, heads)
    k_tile, v_tile = _isolated(
        load_tile(open_rows(k[0], batch, head), slot * _NODES, length, _NODES, K),
        load_tile(open_rows(v[0], batch, head), slot * _NODES, length, _NODES, V),
    )
    store_tile(open_rows(k[1], batch, head), slot * _NODES, length, k_tile)
    store_tile(open_rows(v[1], batch, head), slot * _NODES, length, v_tile)
    if (batch == 0) & (slot == 0):
        _copy_parameter(mu, head, K)
        _copy_parameter(phi, head, K)

    if head == 0:
        row, position = batch.to(tl.int64), tl.load(positions + batch)
        given = parents + row * per_row, per_node
        if real is not None:
            real += row * length
        node = slot * _NODES + tl.arange(0, _NODES)
        present = _is_real(real, node, node < length)
        depth = _mark_ancestors(given, open_rows(ancestors, batch, 0), slot, present, length)
        used = present & (depth <= tl.minimum(window - position % window, max_len - position))
        parent = tl.where(used, _parent_of(given, node, used)[0], UNUSED)
        tl.store(kept_parents + row * capacity + node, parent, mask=node < length)
        if slot == 0:
            tl.store(scored + row * 2, tl.where(_has_bad_parent(given, real, length), -1, position))
            tl.store(scored + row * 2 + 1, length)


def keep_drafts(p: Decoding, tree: Tree, drafts: Drafts) -> tuple[Any, ...]:
    """Returns the operand of uint8 `[B, 1, n, n]`, where a node marks itself and its ancestors.

    Only the tiles on and below the diagonal are written.
    """
    batch, heads, length, key = p.k.shape
    slots = cdiv(length, _NODES.value)
    ancestors = pointer_operand(p.k.new_empty(batch, 1, length, padded(length), dtype=torch.uint8))
    pairs = zip((p.k, p.v, p.mu, p.phi), drafts[:4], strict=True)
    launch(
        _eva_keep_drafts,
        (slots * batch * heads,),
        *((pointer_operand(given), pointer_operand(kept)) for given, kept in pairs),
        tree.parents,
        None if tree.real is None else tree.real.view(torch.uint8),
        p.positions,
        ancestors,
        drafts.parents,
        drafts.scored,
        *tree.parents.stride(),
        slots=slots,
        heads=heads,
        length=length,
        capacity=drafts.parents.shape[1],
        window=p.window,
        max_len=p.max_len,
        K=block_width(key),
        V=block_width(p.v.shape[3]),
    )
    return ancestors
