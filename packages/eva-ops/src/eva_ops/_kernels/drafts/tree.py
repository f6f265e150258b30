"""Attention for a tree of drafts.

No node passes the edge of its row's window, so all of them see the same range of the cache, and
none sees a summary that its path would complete. They differ only in their ancestors, which the
first split takes.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from eva_ops._configs import STEP_TABLE
from eva_ops._kernels.decode.splits import (
    add_keys,
    allocate_parts,
    load_pairs,
    merge_parts,
    store_parts,
)
from eva_ops._kernels.drafts.keep import UNUSED
from eva_ops._kernels.segments import place
from eva_ops._problems import Decoding, Drafts
from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import dot_precision, pointer_operand
from ops_common._kernels.tile import LOG2E, LOWEST, Value, gather_rows, load_tile, open_rows
from ops_common._runtime.sizes import block_width, cdiv


@triton.jit(do_not_specialize=("tiles", "splits", "heads", "group", "length", "window", "chunk"))
def _eva_tree(
    q: Value,
    k: Value,
    v: Value,
    keys: Value,
    values: Value,
    ancestors: Value,
    parts: tl.tensor,
    positions: tl.tensor,
    kept_parents: tl.tensor,
    scale: tl.float32,
    tiles: tl.tensor,
    splits: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    length: tl.tensor,
    capacity: tl.tensor,
    window: tl.tensor,
    chunk: tl.tensor,
    PAIRS: tl.constexpr,
    STREAMED: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    batch, kv_head, slot = place(tiles * splits, heads)
    split, pair = slot // tiles, slot % tiles * PAIRS + tl.arange(0, PAIRS)
    node, head = pair // group, kv_head * group + pair % group
    kept_parents += batch.to(tl.int64) * capacity
    used = tl.load(kept_parents + node, mask=node < length, other=UNUSED) != UNUSED
    nodes = tl.max(tl.where(used, node + 1, 0))

    # A full row has no used node, and its range below could lie past the cache's end.
    if nodes > 0:
        q_tile = load_pairs(q, batch, (head, node, node), nodes, K)
        scale2 = tl.cast(scale, tl.float32) * LOG2E
        peak = tl.full([PAIRS], LOWEST, tl.float32)
        state = tl.zeros([PAIRS, V], tl.float32), peak, tl.zeros([PAIRS], tl.float32)

        position = tl.load(positions + batch)
        start, stop = window - position % window, window + position // window * window // chunk
        steps = tl.cdiv(stop - start, STREAMED)
        cached_k, cached_v = open_rows(keys, batch, kv_head), open_rows(values, batch, kv_head)
        for step in range(steps * split // splits, steps * (split + 1) // splits):
            first = start + step * STREAMED
            k_tile = load_tile(cached_k, first, stop, STREAMED, K)
            v_tile = load_tile(cached_v, first, stop, STREAMED, V)
            seen = first + tl.arange(0, STREAMED)[None, :] < stop
            state = add_keys(state, q_tile, k_tile, v_tile, seen, scale2, PRECISION)

        new_k, new_v = open_rows(k, batch, kv_head), open_rows(v, batch, kv_head)
        for first in tl.range(0, tl.where(split == 0, nodes, 0), STREAMED, num_stages=1):
            k_tile = load_tile(new_k, first, nodes, STREAMED, K)
            v_tile = load_tile(new_v, first, nodes, STREAMED, V)
            marks = gather_rows(open_rows(ancestors, batch, 0), node, used, STREAMED, first)
            written = first + tl.arange(0, STREAMED)[None, :] <= node[:, None]
            state = add_keys(
                state, q_tile, k_tile, v_tile, written & (marks != 0), scale2, PRECISION
            )

        query = (batch.to(tl.int64) * heads * group + head) * length + node
        store_parts(parts, query * splits + split, used, state)


@triton.jit(do_not_specialize=("splits", "heads", "length"))
def _eva_merge_tree(
    parts: tl.tensor,
    out: Value,
    kept_parents: tl.tensor,
    scored: tl.tensor,
    splits: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    capacity: tl.tensor,
    V: tl.constexpr,
) -> None:
    batch, head, node = place(length, heads)
    used = tl.load(kept_parents + batch.to(tl.int64) * capacity + node) != UNUSED
    result = merge_parts(parts, splits, used, V)
    result = tl.where(tl.load(scored + batch.to(tl.int64) * 2) < 0, float("nan"), result)
    rows, columns = open_rows(out, batch, head), tl.arange(0, V)
    tl.store(rows.base + node * rows.stride + columns, result, mask=columns < rows.width)


def attend_tree(p: Decoding, ancestors: tuple[Any, ...], drafts: Drafts, out: Tensor) -> None:
    batch, heads, length, key = p.q.shape
    kv_heads, value = p.k.shape[1], p.v.shape[3]
    config = STEP_TABLE.lookup("eva.tree", p.q.itemsize, max(key, value))
    tiles = cdiv(heads // kv_heads * length, config.resident)
    parts = allocate_parts(p, tiles)
    sizes = {"splits": parts.shape[3], "length": length, "capacity": drafts.parents.shape[1]}
    launch(
        _eva_tree,
        (batch * kv_heads * tiles * parts.shape[3],),
        *map(pointer_operand, (p.q, drafts.k, drafts.v, p.keys, p.values)),
        ancestors,
        parts,
        p.positions,
        drafts.parents,
        p.scale,
        tiles=tiles,
        heads=kv_heads,
        group=heads // kv_heads,
        window=p.window,
        chunk=p.chunk,
        PAIRS=config.resident,
        STREAMED=config.streamed,
        K=block_width(key),
        V=block_width(value),
        PRECISION=dot_precision(p.q.dtype),
        **sizes,
        **config.options,
    )
    tensors = parts, pointer_operand(out), drafts.parents, drafts.scored
    grid = (batch * heads * length,)
    launch(_eva_merge_tree, grid, *tensors, heads=heads, V=block_width(value), **sizes)
