"""Attention for many new tokens: the training kernel's loop, from any position.

A range of the cache's rows takes the place of training's summaries. For the call's first window,
that range also holds the window's earlier tokens.

The training kernel's Gluon twin is faster, but its tiles must start at a window's edge. So it takes
a prompt only when the host knows that the cache is empty.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eva_ops._configs import TABLE
from eva_ops._kernels.decode.progress import given_place, read_progress, unless_overrun
from eva_ops._kernels.forward import attend, attend_tile
from eva_ops._kernels.operands import Operands, streamed
from eva_ops._kernels.segments import Document, Segment, count_slots, place
from eva_ops._problems import Aggregation, Decoding
from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import dot_precision, operand, pointer_operand
from ops_common._kernels.tile import LOG2E, Value, gather_rows, load_tile, open_rows, scatter_rows
from ops_common._runtime.sizes import block_width


@triton.jit(do_not_specialize=("slots", "heads", "length", "chunk"))
def _eva_prompt(
    q: Value,
    k: Value,
    v: Value,
    keys: Value,
    values: Value,
    out: Value,
    order: Value,
    progress: tl.tensor,
    scale: tl.float32,
    slots: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    length: tl.tensor,
    window: tl.tensor,
    chunk: tl.tensor,
    RESIDENT: tl.constexpr,
    STREAMED: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    PRECISION: tl.constexpr,
    NEGATIVE: tl.constexpr,
) -> None:
    batch, head, slot = place(slots, heads)
    position, count = read_progress(progress, batch)
    begun, per_window = position % window, tl.cdiv(window, RESIDENT)
    # Late queries start first. Tiles are numbered as if the first window were whole.
    lacking = per_window - tl.cdiv(window - begun, RESIDENT)
    tile = slots - 1 - slot + lacking
    passed = tile // per_window
    edge = passed * window - begun
    first = tl.maximum(edge, 0)
    start = first + (tile % per_window - tl.where(passed == 0, lacking, 0)) * RESIDENT
    stop = tl.minimum(tl.minimum(start + RESIDENT, edge + window), length)

    if start < stop:
        real = start < count
        low = window - (first - edge)
        high = tl.where(real, window + (position + edge) // chunk, low)
        end = tl.minimum(edge + window, count)
        segment = Segment(first, end, low, high, Document(first, end, first, real))
        queries = start + tl.arange(0, RESIDENT)
        row = given_place(order, batch, length, queries, queries < stop)
        if order is None:
            q_tile = load_tile(open_rows(q, batch, head), start, stop, RESIDENT, K, CLEAR=False)
        else:
            q_tile = gather_rows(open_rows(q, batch, head), row, queries < stop, K)
        kv_head = head // group
        tokens = open_rows(k, batch, kv_head), open_rows(v, batch, kv_head)
        cached = open_rows(keys, batch, kv_head), open_rows(values, batch, kv_head)
        weighted, _, total = attend_tile(
            q_tile, segment, start, tl.minimum(stop, count), tokens, cached, None,
            tl.cast(scale, tl.float32) * LOG2E,
            STREAMED=STREAMED, V=V, PRECISION=PRECISION, NEGATIVE=NEGATIVE, PACKED=True,
        )  # fmt: skip
        result = weighted * (1 / tl.where(total == 0, 1.0, total))[:, None]
        result = unless_overrun(tl.where((queries < count)[:, None], result, 0.0), progress, batch)
        scatter_rows(open_rows(out, batch, head), row, queries < stop, result)


def _attend_as_in_training(p: Decoding, out: Tensor) -> None:
    pooled_k, pooled_v = (x.narrow(2, p.window, p.summaries) for x in (p.keys, p.values))
    problem = Aggregation(
        *(p.q, p.k, p.v, pooled_k, pooled_v),
        window_mask=None,
        chunk_mask=None,
        doc_bounds=None,
        scale=p.scale,
        window=p.window,
        chunk=p.chunk,
        earlier=None,
    )
    attend(Operands(problem), out, p.k.new_empty(p.q.shape[:3], dtype=torch.float32))


def attend_prompt(p: Decoding, progress: Tensor, out: Tensor) -> None:
    batch, heads, length, key = p.q.shape
    config = TABLE.lookup("eva.forward", p.q.itemsize, max(key, p.v.shape[3]))
    as_in_training = p.empty and config.gluon
    if as_in_training:
        _attend_as_in_training(p, out)
    # Starting inside a window can take one more.
    slots = count_slots(length, p.window, config.resident, packed=False) + 1
    launch(
        _eva_prompt,
        # An empty grid compiles it, so a warm-up on a new cache serves a later capture or piece.
        (0 if as_in_training else slots * batch * heads,),
        operand(p.q, config.resident, config.descriptors and p.order is None),
        *streamed(config, p.k, p.v, p.keys, p.values),
        pointer_operand(out),
        p.order,
        progress,
        p.scale,
        slots=slots,
        heads=heads,
        group=heads // p.k.shape[1],
        length=length,
        window=p.window,
        chunk=p.chunk,
        RESIDENT=config.resident,
        STREAMED=config.streamed,
        K=block_width(key),
        V=block_width(p.v.shape[3]),
        PRECISION=dot_precision(p.q.dtype),
        NEGATIVE=p.scale < 0,
        **config.options,
    )
