"""The attention itself: one online softmax over a query's summaries and its window.

    P = softmax(s Q Kᵀ)      O = P V      lse = log₂ Σ 2^(s log₂e Q Kᵀ)

A query that sees nothing gets O = 0 and lse = +inf, which makes its P zero in the backward.
"""

import triton
import triton.language as tl
from torch import Tensor

from eva_ops._kernels.key_stream import locate_keys, plan_runs, visible_keys
from eva_ops._kernels.operands import Operands
from eva_ops._kernels.segments import SIZES, Row, Segment, place, segment_at, token_tiles
from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import operand, pointer_operand
from ops_common._kernels.tile import LOG2E, LOWEST, Value, load_tile, open_rows, store_tile


@triton.jit
def attend_tile(
    q_tile: tl.tensor,
    segment: Segment,
    start: tl.tensor,
    stop: tl.tensor,
    tokens: Value,
    pooled: Value,
    masks: Value,
    scale2: tl.tensor,
    STREAMED: tl.constexpr,
    V: tl.constexpr,
    PRECISION: tl.constexpr,
    NEGATIVE: tl.constexpr,
    PACKED: tl.constexpr,
) -> Value:
    """For queries `start` to `stop`: the weighted values, the peak score and the total weight."""
    RESIDENT: tl.constexpr = q_tile.shape[0]
    K: tl.constexpr = q_tile.shape[1]
    DENSE: tl.constexpr = masks is not None
    queries = start + tl.arange(0, RESIDENT)
    weighted = tl.zeros([RESIDENT, V], tl.float32)
    peak, total = tl.full([RESIDENT], LOWEST, tl.float32), tl.zeros([RESIDENT], tl.float32)
    runs = plan_runs(segment, start, stop, TILE=STREAMED, DENSE=DENSE)
    for EDGE in tl.static_range(1 if DENSE else 0, 2):
        run = runs[EDGE]
        for step in range(run.tiles):
            keys, values, first, end = locate_keys(step, run, segment, tokens, pooled, STREAMED)
            k_tile = load_tile(keys, first, end, STREAMED, K, CLEAR=False)
            v_tile = load_tile(values, first, end, STREAMED, V, CLEAR=EDGE == 1 and PACKED)
            scores = tl.dot(q_tile, k_tile.T, input_precision=PRECISION)
            if EDGE:
                visible = visible_keys(step, run, segment, queries, first, masks, STREAMED)
                scores = tl.where(visible, scores * scale2, float("-inf"))
                new_peak = tl.maximum(peak, tl.max(scores, 1))
                p = tl.exp2(scores - new_peak[:, None])
            else:
                # Scaling after the maximum leaves one fused multiply-add for each score.
                extreme = tl.min(scores, 1) if NEGATIVE else tl.max(scores, 1)
                new_peak = tl.maximum(peak, extreme * scale2)
                p = tl.exp2(scores * scale2 - new_peak[:, None])
            fade = tl.exp2(peak - new_peak)
            peak, total = new_peak, total * fade + tl.sum(p, 1)
            weighted *= fade[:, None]
            weighted = tl.dot(p.to(v_tile.dtype), v_tile, weighted, input_precision=PRECISION)
    return weighted, peak, total


@triton.jit(do_not_specialize=SIZES)
def _eva_forward(
    q: Value,
    k: Value,
    v: Value,
    pooled_k: Value,
    pooled_v: Value,
    masks: Value,
    out: Value,
    lse: tl.tensor,
    doc_bounds: Value,
    scale: tl.float32,
    slots: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    length: tl.tensor,
    window: tl.tensor,
    chunk: tl.tensor,
    summaries: tl.tensor,
    earlier: Value,
    RESIDENT: tl.constexpr,
    STREAMED: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    PRECISION: tl.constexpr,
    NEGATIVE: tl.constexpr,
) -> None:
    PACKED: tl.constexpr = doc_bounds is not None
    DENSE: tl.constexpr = masks is not None
    batch, head, slot = place(slots, heads)
    row = Row(doc_bounds, batch, length, window, chunk, summaries, earlier)
    kv_head = head // group
    tokens = open_rows(k, batch, kv_head), open_rows(v, batch, kv_head)
    pooled = open_rows(pooled_k, batch, kv_head), open_rows(pooled_v, batch, kv_head)
    if DENSE:
        masks = open_rows(masks[0], batch, 0), open_rows(masks[1], batch, 0)
    lse += (batch.to(tl.int64) * heads + head) * length
    scale2 = tl.cast(scale, tl.float32) * LOG2E

    # Late queries see the most keys, so they start first.
    start, tiles = token_tiles(row, slots - 1 - slot, RESIDENT)
    for _ in tl.range(tiles, disable_licm=True):
        segment = segment_at(row, start)
        stop = tl.minimum(start + RESIDENT, segment.stop)
        queries = start + tl.arange(0, RESIDENT)
        q_tile = load_tile(open_rows(q, batch, head), start, stop, RESIDENT, K, CLEAR=False)

        weighted, peak, total = attend_tile(
            q_tile, segment, start, stop, tokens, pooled, masks, scale2,
            STREAMED=STREAMED, V=V, PRECISION=PRECISION, NEGATIVE=NEGATIVE, PACKED=PACKED,
        )  # fmt: skip
        blind = total == 0
        total = tl.where(blind, 1.0, total)
        store_tile(open_rows(out, batch, head), start, stop, weighted * (1 / total)[:, None])
        log_total = tl.where(blind, float("inf"), peak + tl.log2(total))
        tl.store(lse + queries, log_total, mask=queries < stop)
        start = stop


def attend(x: Operands, out: Tensor, lse: Tensor) -> None:
    config = x.config("eva.forward")
    if twin := x.twin(config, __name__):
        twin.attend(x, out, lse)
        return
    slots = x.slots(config.resident)
    launch(
        _eva_forward,
        (slots * x.q.shape[0] * x.q.shape[1],),
        operand(x.q, config.resident, config.descriptors),
        *x.streamed_keys(config),
        x.mask_operands,
        pointer_operand(out),
        lse,
        slots=slots,
        heads=x.q.shape[1],
        NEGATIVE=x.scale < 0,
        **x.arguments(config),
    )
