"""Pooling the chunks that a call completes, as `summarise` does, straight into the cache.

The first of them may have begun in earlier calls. With a mask, the real tokens are also copied
together on the way, so that the other kernels read plain tiles.
"""

import triton
import triton.language as tl
from torch import Tensor

from eva_ops._configs import TABLE
from eva_ops._kernels.decode.progress import given_place, note_progress, window_row
from eva_ops._kernels.segments import SIZES, place
from eva_ops._kernels.summarise import add_to_mean, finish_mean, logits_of, start_mean
from eva_ops._problems import Decoding
from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import pointer_operand
from ops_common._kernels.tile import LOG2E, Value, gather_rows, load_row, open_rows, scatter_rows
from ops_common._runtime.sizes import block_width, cdiv


@triton.jit
def _pool(means: Value, k: tl.tensor, v: tl.tensor, parameters: Value, present: Value) -> Value:
    k, v = k.to(tl.float32), v.to(tl.float32)
    key_logit, value_logit = logits_of(k, parameters[0], parameters[1], parameters[2])
    keys = add_to_mean(means[0], k, key_logit, present)
    return keys, add_to_mean(means[1], v, value_logit, present)


@triton.jit(do_not_specialize=(*SIZES, "window", "max_len"))
def _eva_update_summaries(
    k: Value,
    v: Value,
    mu: Value,
    phi: Value,
    keys: Value,
    values: Value,
    copies: Value,
    counts: Value,
    order: Value,
    positions: tl.tensor,
    progress: tl.tensor,
    scale: tl.float32,
    slots: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    window: tl.tensor,
    chunk: tl.tensor,
    summaries: tl.tensor,
    max_len: tl.tensor,
    CHUNKS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    batch, head, slot = place(slots, heads)
    position, count = tl.load(positions + batch), length
    if counts is not None:
        count = tl.load(counts + batch)
    fits = position + count <= max_len
    count = tl.where(fits, count, 0)
    if (head == 0) & (slot == 0):
        note_progress(progress, batch, position, count, fits)

    begun = position % chunk
    if (begun + count >= (slot * CHUNKS + 1) * chunk) | (copies is not None):
        k_rows, v_rows = open_rows(k, batch, head), open_rows(v, batch, head)
        cached_k, cached_v = open_rows(keys, batch, head), open_rows(values, batch, head)
        mu_row = load_row(open_rows(mu, 0, head), 0, K).to(tl.float32)
        phi_row = load_row(open_rows(phi, 0, head), 0, K).to(tl.float32)
        parameters = mu_row, phi_row, tl.cast(scale, tl.float32) * LOG2E
        index = position // chunk + slot * CHUNKS + tl.arange(0, CHUNKS)
        first = index * chunk - position
        means = start_mean(CHUNKS, K), start_mean(CHUNKS, V)

        for step in tl.range(tl.where(slot == 0, begun, 0), num_stages=STAGES):
            row, present = window_row(index * chunk + step, window), first < 0
            k_tile = gather_rows(cached_k, row, present, K)
            v_tile = gather_rows(cached_v, row, present, V)
            means = _pool(means, k_tile, v_tile, parameters, present)

        for step in tl.range(tl.where(begun + count > chunk, 0, begun), chunk, num_stages=STAGES):
            token = first + step
            present = (token >= 0) & (token < count)
            row = given_place(order, batch, length, token, present)
            k_tile = gather_rows(k_rows, row, present, K)
            v_tile = gather_rows(v_rows, row, present, V)
            if copies is not None:
                scatter_rows(open_rows(copies[0], batch, head), token, present, k_tile)
                scatter_rows(open_rows(copies[1], batch, head), token, present, v_tile)
            means = _pool(means, k_tile, v_tile, parameters, present)

        complete = (first + chunk <= count) & (index < summaries)
        scatter_rows(cached_k, window + index, complete, finish_mean(means[0])[0])
        scatter_rows(cached_v, window + index, complete, finish_mean(means[1])[0])


def update_summaries(p: Decoding, gathered: Decoding, progress: Tensor) -> None:
    batch, heads, length, key = gathered.k.shape
    config = TABLE.lookup("eva.pool", p.k.itemsize, max(key, p.v.shape[3]))
    slots = cdiv(length + p.chunk - 1, config.resident * p.chunk)
    launch(
        _eva_update_summaries,
        (slots * batch * heads,),
        *map(pointer_operand, (p.k, p.v, p.mu, p.phi, p.keys, p.values)),
        None if gathered is p else tuple(map(pointer_operand, (gathered.k, gathered.v))),
        p.counts,
        p.order,
        p.positions,
        progress,
        p.scale,
        slots=slots,
        heads=heads,
        length=length,
        window=p.window,
        chunk=p.chunk,
        summaries=p.summaries,
        max_len=p.max_len,
        CHUNKS=config.resident,
        K=block_width(key),
        V=block_width(p.v.shape[3]),
        STAGES=config.stages,
        **config.options,
    )
