"""Attention for a few new tokens, which is bound by reading the cache.

A program takes 16 pairs and one split. The kernel that merges the splits also appends the tokens.
"""

import triton
import triton.language as tl
from torch import Tensor

from eva_ops._configs import STEP_TABLE
from eva_ops._kernels.decode.append import TILE, append_operands, append_tile
from eva_ops._kernels.decode.progress import given_place, read_progress, unless_overrun
from eva_ops._kernels.decode.splits import (
    add_keys,
    allocate_parts,
    load_pairs,
    merge_parts,
    store_parts,
)
from eva_ops._kernels.segments import place
from eva_ops._problems import Decoding
from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import dot_precision, pointer_operand
from ops_common._kernels.tile import LOG2E, LOWEST, Value, load_tile, open_rows
from ops_common._runtime.sizes import block_width, cdiv

FEW = TILE.value
_PAIRS = tl.constexpr(16)


@triton.jit(do_not_specialize=("tiles", "splits", "heads", "group", "length", "window", "chunk"))
def _eva_step(
    q: Value,
    k: Value,
    v: Value,
    keys: Value,
    values: Value,
    parts: tl.tensor,
    order: Value,
    progress: tl.tensor,
    scale: tl.float32,
    tiles: tl.tensor,
    splits: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    length: tl.tensor,
    window: tl.tensor,
    chunk: tl.tensor,
    STREAMED: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    batch, kv_head, slot = place(tiles * splits, heads)
    split, pair = slot // tiles, slot % tiles * _PAIRS + tl.arange(0, _PAIRS)
    token, head = pair // group, kv_head * group + pair % group
    position, count = read_progress(progress, batch)
    scale2 = tl.cast(scale, tl.float32) * LOG2E

    row = given_place(order, batch, length, token, token < count)
    q_tile = load_pairs(q, batch, (head, token, row), count, K)

    # Each pair's window starts at token `edge`, and it sees the cache's rows `low` to `high`.
    edge = (position + token) // window * window - position
    low, high = window + tl.minimum(edge, 0), window + (position + edge) // chunk
    start = window - position % window
    stop = tl.where(count > 0, window + (position + count - 1) // window * window // chunk, start)
    steps = tl.cdiv(stop - start, STREAMED)

    peak = tl.full([_PAIRS], LOWEST, tl.float32)
    state = tl.zeros([_PAIRS, V], tl.float32), peak, tl.zeros([_PAIRS], tl.float32)
    if split == 0:
        new = tl.arange(0, TILE)[None, :]
        new_k = load_tile(open_rows(k, batch, kv_head), 0, count, TILE, K)
        new_v = load_tile(open_rows(v, batch, kv_head), 0, count, TILE, V)
        causal = (new >= edge[:, None]) & (new <= token[:, None])
        state = add_keys(state, q_tile, new_k, new_v, causal, scale2, PRECISION)
    cached_k, cached_v = open_rows(keys, batch, kv_head), open_rows(values, batch, kv_head)
    for step in range(steps * split // splits, steps * (split + 1) // splits):
        first = start + step * STREAMED
        k_tile = load_tile(cached_k, first, stop, STREAMED, K)
        v_tile = load_tile(cached_v, first, stop, STREAMED, V)
        index = first + tl.arange(0, STREAMED)[None, :]
        seen = (index >= low[:, None]) & (index < high[:, None])
        state = add_keys(state, q_tile, k_tile, v_tile, seen, scale2, PRECISION)

    query = (batch.to(tl.int64) * heads * group + head) * length + token
    store_parts(parts, query * splits + split, token < count, state)


@triton.jit(do_not_specialize=("splits", "heads", "group", "length", "window"))
def _eva_merge(
    parts: tl.tensor,
    out: Value,
    order: Value,
    appended: Value,
    splits: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    length: tl.tensor,
    window: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
) -> None:
    batch, head, token = place(length, heads)
    _, count = read_progress(appended[5], batch)
    result, columns = merge_parts(parts, splits, token < count, V), tl.arange(0, V)
    result, rows = unless_overrun(result, appended[5], batch), open_rows(out, batch, head)
    row = given_place(order, batch, length, token, token < length)
    tl.store(rows.base + row * rows.stride + columns, result, mask=columns < rows.width)
    if (token == 0) & (head % group == 0):
        append_tile(appended, batch, head // group, token, window, K, V)


def attend_few(p: Decoding, progress: Tensor, out: Tensor) -> None:
    batch, heads, length, key = p.q.shape
    kv_heads, value = p.k.shape[1], p.v.shape[3]
    tiles = cdiv(heads // kv_heads * length, _PAIRS.value)
    parts = allocate_parts(p, tiles)
    splits = parts.shape[3]
    config = STEP_TABLE.lookup("eva.step", p.q.itemsize, max(key, value))
    sizes = {"splits": splits, "group": heads // kv_heads, "length": length, "window": p.window}
    sizes |= {"K": block_width(key), "V": block_width(value)}
    launch(
        _eva_step,
        (batch * kv_heads * tiles * splits,),
        *map(pointer_operand, (p.q, p.k, p.v, p.keys, p.values)),
        parts,
        p.order,
        progress,
        p.scale,
        tiles=tiles,
        heads=kv_heads,
        chunk=p.chunk,
        STREAMED=config.streamed,
        PRECISION=dot_precision(p.q.dtype),
        **sizes,
        **config.options,
    )
    tensors = parts, pointer_operand(out), p.order, append_operands(p, progress)
    launch(_eva_merge, (batch * heads * length,), *tensors, heads=heads, **sizes)
