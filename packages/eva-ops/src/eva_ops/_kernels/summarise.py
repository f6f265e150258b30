"""Pooling each chunk of tokens into one summary.

    α = softmax(k·μ)      ω = softmax(s (k·φ − ‖k‖²/2))      k̄ = Σ α k      v̄ = Σ ω v

A program takes several chunks and walks through all of them at once, one token of each a step, with
two online softmaxes. That fits any chunk size and sums nothing across threads but the logits.

For the backward it saves each token's two logits, and the summaries in float32.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from eva_ops._configs import TABLE
from eva_ops._kernels.segments import (
    SIZES,
    Row,
    anchor,
    document_at,
    first_reader,
    place,
    round_down,
)
from eva_ops._problems import Pooling
from ops_common._launch import block_width, cdiv, pointer_operand
from ops_common._tile import LOG2E, LOWEST, Value, gather_rows, load_row, open_rows, store_tile


@triton.jit
def _start(CHUNKS: tl.constexpr, WIDTH: tl.constexpr) -> Value:
    peak = tl.full([CHUNKS], LOWEST, tl.float32)
    return tl.zeros([CHUNKS, WIDTH], tl.float32), peak, tl.zeros([CHUNKS], tl.float32)


@triton.jit
def _add(state: Value, x: tl.tensor, logit: tl.tensor, present: tl.tensor) -> Value:
    weighted, peak, total = state
    logit = tl.where(present, logit, float("-inf"))
    new_peak = tl.maximum(peak, logit)
    fade, weight = tl.exp2(peak - new_peak), tl.exp2(logit - new_peak)
    return weighted * fade[:, None] + weight[:, None] * x, new_peak, total * fade + weight


@triton.jit
def _finish(
    state: Value, pooled: Value, saved: Value, batch: tl.tensor, head: tl.tensor, start: tl.tensor,
    stop: tl.tensor,
) -> None:  # fmt: skip
    weighted, peak, total = state
    total = tl.where(total == 0, 1.0, total)
    mean = weighted * (1 / total)[:, None]
    store_tile(open_rows(pooled, batch, head), start, stop, mean)
    if saved is not None:
        rows = open_rows(saved, batch, head)
        store_tile(rows, start, stop, mean)
        index = start + tl.arange(0, mean.shape[0])
        tl.store(rows.base + index * rows.stride + rows.width, peak + tl.log2(total), index < stop)


@triton.jit(do_not_specialize=(*SIZES, "window"))
def _eva_pool(
    k: Value,
    v: Value,
    mu: Value,
    phi: Value,
    hidden: Value,
    pooled_k: Value,
    pooled_v: Value,
    saved_k: Value,
    saved_v: Value,
    logits: Value,
    bounds: Value,
    scale: tl.float32,
    slots: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    window: tl.tensor,
    chunk: tl.tensor,
    summaries: tl.tensor,
    CHUNKS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    batch, head, slot = place(slots, heads)
    row = Row(bounds, batch, length, window, chunk, summaries)
    index = slot * CHUNKS + tl.arange(0, CHUNKS)
    document = document_at(row, anchor(row, index))
    first = round_down(document, anchor(row, index), chunk)
    wanted = index < summaries
    if bounds is not None:
        wanted &= first_reader(row, document, index) < document.stop

    k_rows, v_rows = open_rows(k, batch, head), open_rows(v, batch, head)
    mu_row = load_row(open_rows(mu, 0, head), 0, K)
    phi_row = load_row(open_rows(phi, 0, head), 0, K)
    scale2 = tl.cast(scale, tl.float32) * LOG2E
    keys, values = _start(CHUNKS, K), _start(CHUNKS, V)
    for step in tl.range(chunk, num_stages=STAGES):
        token = first + step
        present = wanted & (token >= document.start) & (token < document.stop)
        if hidden is not None:
            present &= tl.load(hidden + batch.to(tl.int64) * length + token, present, 1) == 0
        k_tile = gather_rows(k_rows, token, present, K).to(tl.float32)
        v_tile = gather_rows(v_rows, token, present, V).to(tl.float32)
        key_logit = tl.sum(k_tile * mu_row[None, :], 1) * LOG2E
        value_logit = tl.sum(k_tile * (phi_row[None, :] - 0.5 * k_tile), 1) * scale2
        keys = _add(keys, k_tile, key_logit, present)
        values = _add(values, v_tile, value_logit, present)
        if logits is not None:
            pair = logits + ((batch.to(tl.int64) * heads + head) * length + token) * 2
            pairs = pair[:, None] + tl.arange(0, 2)[None, :]
            tl.store(pairs, tl.join(key_logit, value_logit), mask=present[:, None])
    _finish(keys, pooled_k, saved_k, batch, head, slot * CHUNKS, summaries)
    _finish(values, pooled_v, saved_v, batch, head, slot * CHUNKS, summaries)


def saved_operand(saved: Tensor) -> tuple[Any, ...]:
    """A row of `saved` is a float32 summary, then 16 columns whose first is its log₂ normaliser."""
    return pointer_operand(saved[..., :-16])


def summarise(p: Pooling, pooled: list[Tensor], saved: list[Tensor]) -> None:
    k, v, mu, phi, hidden, bounds, scale, window, chunk = p
    batch, heads, length, _ = k.shape
    summaries = pooled[0].shape[2]
    config = TABLE.lookup("eva.pool", k.itemsize, max(k.shape[3], v.shape[3]))
    slots = cdiv(summaries, config.resident)
    _eva_pool[(slots * batch * heads,)](
        *map(pointer_operand, (k, v, mu, phi)),
        hidden,
        *map(pointer_operand, pooled),
        *((*map(saved_operand, saved[:2]), saved[2]) if saved else (None, None, None)),
        bounds,
        scale,
        slots=slots,
        heads=heads,
        length=length,
        window=window,
        chunk=chunk,
        summaries=summaries,
        CHUNKS=config.resident,
        K=block_width(k.shape[3]),
        V=block_width(v.shape[3]),
        STAGES=config.stages,
        **config.options,
    )
