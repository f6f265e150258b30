"""Pooling each chunk of tokens into one summary.

    α = softmax(k·μ)      ω = softmax(s (k·φ − ‖k‖²/2))      k̄ = Σ α k      v̄ = Σ ω v

A program takes several chunks, and each step of its loop reads one token of each into two online
softmaxes. That fits any chunk size, and only the logits need a reduction across threads.
"""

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
from eva_ops._problems import Pooling, Saved
from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import aligned, pointer_operand
from ops_common._kernels.tile import (
    LOG2E,
    LOWEST,
    Value,
    gather_rows,
    load_row,
    open_rows,
    store_tile,
)
from ops_common._runtime.sizes import block_width, cdiv


@triton.jit
def logits_of(k: tl.tensor, mu: tl.tensor, phi: tl.tensor, scale2: tl.tensor) -> Value:
    """Those of α and ω, in base 2."""
    return tl.sum(k * mu[None, :], 1) * LOG2E, tl.sum(k * (phi[None, :] - 0.5 * k), 1) * scale2


@triton.jit
def start_mean(CHUNKS: tl.constexpr, WIDTH: tl.constexpr) -> Value:
    peak = tl.full([CHUNKS], LOWEST, tl.float32)
    return tl.zeros([CHUNKS, WIDTH], tl.float32), peak, tl.zeros([CHUNKS], tl.float32)


@triton.jit
def add_to_mean(state: Value, x: tl.tensor, logit: tl.tensor, present: tl.tensor) -> Value:
    weighted, peak, total = state
    logit = tl.where(present, logit, float("-inf"))
    new_peak = tl.maximum(peak, logit)
    fade, weight = tl.exp2(peak - new_peak), tl.exp2(logit - new_peak)
    return weighted * fade[:, None] + weight[:, None] * x, new_peak, total * fade + weight


@triton.jit
def finish_mean(state: Value) -> Value:
    """The weighted mean, and the log₂ of its normaliser."""
    weighted, peak, total = state
    total = tl.where(total == 0, 1.0, total)
    return weighted * (1 / total)[:, None], peak + tl.log2(total)


@triton.jit
def _store_pairs(base: tl.tensor, index: tl.tensor, pair: Value, mask: tl.tensor) -> None:
    addresses = base + index[:, None] * 2 + tl.arange(0, 2)[None, :]
    tl.store(addresses, tl.join(pair[0], pair[1]), mask=mask[:, None])


@triton.jit(do_not_specialize=(*SIZES, "window"))
def _eva_pool(
    k: Value,
    v: Value,
    mu: Value,
    phi: Value,
    hidden: Value,
    pooled_k: Value,
    pooled_v: Value,
    saved: Value,
    doc_bounds: Value,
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
    row = Row(doc_bounds, batch, length, window, chunk, summaries, None)
    index = slot * CHUNKS + tl.arange(0, CHUNKS)
    document = document_at(row, anchor(row, index))
    first = round_down(document, anchor(row, index), chunk)
    wanted = index < summaries
    if doc_bounds is not None:
        wanted &= first_reader(row, document, index) < document.stop

    k_rows, v_rows = open_rows(k, batch, head), open_rows(v, batch, head)
    mu_row = load_row(open_rows(mu, 0, head), 0, K)
    phi_row = load_row(open_rows(phi, 0, head), 0, K)
    matrix = batch.to(tl.int64) * heads + head
    scale2 = tl.cast(scale, tl.float32) * LOG2E
    keys, values = start_mean(CHUNKS, K), start_mean(CHUNKS, V)
    for step in tl.range(chunk, num_stages=STAGES):
        token = first + step
        present = wanted & (token >= document.start) & (token < document.stop)
        if hidden is not None:
            present &= tl.load(hidden + batch.to(tl.int64) * length + token, present, 1) == 0
        k_tile = gather_rows(k_rows, token, present, K).to(tl.float32)
        v_tile = gather_rows(v_rows, token, present, V).to(tl.float32)
        key_logit, value_logit = logits_of(k_tile, mu_row, phi_row, scale2)
        keys = add_to_mean(keys, k_tile, key_logit, present)
        values = add_to_mean(values, v_tile, value_logit, present)
        if saved is not None:
            _store_pairs(saved.logits, matrix * length + token, (key_logit, value_logit), present)

    mean_k, key_log_total = finish_mean(keys)
    mean_v, value_log_total = finish_mean(values)
    store_tile(open_rows(pooled_k, batch, head), slot * CHUNKS, summaries, mean_k)
    store_tile(open_rows(pooled_v, batch, head), slot * CHUNKS, summaries, mean_v)
    if saved is not None:
        store_tile(open_rows(saved.mean_k, batch, head), slot * CHUNKS, summaries, mean_k)
        store_tile(open_rows(saved.mean_v, batch, head), slot * CHUNKS, summaries, mean_v)
        log_totals = key_log_total, value_log_total
        _store_pairs(saved.log_totals, matrix * summaries + index, log_totals, index < summaries)


def saved_operands(saved: Saved) -> Saved:
    mean_k, mean_v = (pointer_operand(aligned(x)) for x in (saved.mean_k, saved.mean_v))
    return saved._replace(mean_k=mean_k, mean_v=mean_v)


def summarise(p: Pooling, pooled: list[Tensor], saved: Saved | None) -> None:
    k, v = p.k, p.v
    batch, heads, length, _ = k.shape
    summaries = pooled[0].shape[2]
    config = TABLE.lookup("eva.pool", k.itemsize, max(k.shape[3], v.shape[3]))
    slots = cdiv(summaries, config.resident)
    launch(
        _eva_pool,
        (slots * batch * heads,),
        *map(pointer_operand, (k, v, p.mu, p.phi)),
        p.hidden,
        *map(pointer_operand, pooled),
        saved and saved_operands(saved),
        p.doc_bounds,
        p.scale,
        slots=slots,
        heads=heads,
        length=length,
        window=p.window,
        chunk=p.chunk,
        summaries=summaries,
        CHUNKS=config.resident,
        K=block_width(k.shape[3]),
        V=block_width(v.shape[3]),
        STAGES=config.stages,
        **config.options,
    )
