"""The queries' gradient. It runs first, and leaves each query's lse and δ for the keys' passes.

δ = ⟨dO, O⟩      P = 2^(s log₂e Q Kᵀ − lse)      dS = P ∘ (dO Vᵀ − δ)      dQ = s dS K
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eva_ops._kernels.key_stream import locate_keys, plan_runs, visible_keys
from eva_ops._kernels.operands import Operands
from eva_ops._kernels.segments import SIZES, Row, place, segment_at, token_tiles
from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import pointer_operand
from ops_common._kernels.tile import LOG2E, Value, add_product, load_tile, open_rows, store_tile


@triton.jit(do_not_specialize=SIZES)
def _eva_grad_q(
    q: Value,
    d_out: Value,
    k: Value,
    v: Value,
    pooled_k: Value,
    pooled_v: Value,
    masks: Value,
    out: Value,
    dq: Value,
    lse: tl.tensor,
    statistics: tl.tensor,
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
    head_start = (batch.to(tl.int64) * heads + head) * length
    scale = tl.cast(scale, tl.float32)

    start, tiles = token_tiles(row, slots - 1 - slot, RESIDENT)
    for _ in tl.range(tiles, disable_licm=True):
        segment = segment_at(row, start)
        stop = tl.minimum(start + RESIDENT, segment.stop)
        queries = start + tl.arange(0, RESIDENT)
        q_tile = load_tile(open_rows(q, batch, head), start, stop, RESIDENT, K)
        do_tile = load_tile(open_rows(d_out, batch, head), start, stop, RESIDENT, V)
        out_tile = load_tile(open_rows(out, batch, head), start, stop, RESIDENT, V)
        log_total = tl.load(lse + head_start + queries, mask=queries < stop, other=0.0)
        delta = tl.sum(do_tile.to(tl.float32) * out_tile.to(tl.float32), 1)
        pairs = statistics + (head_start + queries[:, None]) * 2 + tl.arange(0, 2)[None, :]
        tl.store(pairs, tl.join(log_total, delta), mask=queries[:, None] < stop)

        grad = tl.zeros([RESIDENT, K], tl.float32)
        runs = plan_runs(segment, start, stop, TILE=STREAMED, DENSE=DENSE)
        for EDGE in tl.static_range(1 if DENSE else 0, 2):
            run = runs[EDGE]
            for step in range(run.tiles):
                keys, values, first, end = locate_keys(step, run, segment, tokens, pooled, STREAMED)
                k_tile = load_tile(keys, first, end, STREAMED, K, CLEAR=EDGE == 1 and PACKED)
                v_tile = load_tile(values, first, end, STREAMED, V, CLEAR=False)
                scores = tl.dot(q_tile, k_tile.T, input_precision=PRECISION)
                dp = tl.dot(do_tile, v_tile.T, input_precision=PRECISION)
                p = tl.exp2(scores * (scale * LOG2E) - log_total[:, None])
                ds = p * (dp - delta[:, None])
                if EDGE:
                    visible = visible_keys(step, run, segment, queries, first, masks, STREAMED)
                    ds = tl.where(visible, ds, 0.0)
                grad = add_product(grad, ds, k_tile, PRECISION)
        store_tile(open_rows(dq, batch, head), start, stop, grad * scale)
        start = stop


def grad_q(
    x: Operands, out: Tensor, d_out: Tensor, lse: Tensor, dq: Tensor, statistics: Tensor
) -> None:
    """Write `dq` and the `statistics`: lse and δ as `[B, H, T, 2]`."""
    config = x.config("eva.grad_q")
    slots = x.slots(config.resident)
    if x.k.dtype == torch.bfloat16 and (twin := x.twin(config, __name__, d_out)):
        twin.grad_q(x, out, d_out, lse, dq, statistics)
        return
    launch(
        _eva_grad_q,
        (slots * x.q.shape[0] * x.q.shape[1],),
        pointer_operand(x.q),
        pointer_operand(d_out),
        *x.streamed_keys(config),
        x.mask_operands,
        pointer_operand(out),
        pointer_operand(dq),
        lse,
        statistics,
        slots=slots,
        heads=x.q.shape[1],
        **x.arguments(config),
    )
