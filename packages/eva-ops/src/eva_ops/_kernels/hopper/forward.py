"""`_kernels.forward` in Gluon. A tile's softmax overlaps the previous tile's PV product."""

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from eva_ops._kernels.hopper.key_stream import FIELDS, launch_queries, next_work, produce
from eva_ops._kernels.hopper.queue import SIZES, TILE, make_work_pipeline
from eva_ops._kernels.operands import Operands
from ops_common._kernels.hopper import (
    ROWS,
    by_row,
    consumer_release,
    consumer_wait,
    keep_order,
    left_operand,
    make_pipeline,
    mma_layout,
    store_via_shared,
    transposed,
    wgmma_async,
)
from ops_common._kernels.operands import pointer_operand
from ops_common._kernels.tile import LOG2E, LOWEST, Value, open_rows


@gluon.jit
def _softmax(scores: gl.tensor, peak: gl.tensor, total: gl.tensor, scale2: gl.tensor) -> Value:
    new_peak = gl.maximum(peak, gl.max(scores, 1) * scale2)
    p, fade = gl.exp2(scores * scale2 - new_peak[:, None]), gl.exp2(peak - new_peak)
    return p, new_peak, total * fade + gl.sum(p, 1), fade


@gluon.jit
def _consume(pipelines: Value, outputs: Value, HALF: gl.constexpr) -> None:
    work_pipeline, held, stream = pipelines
    out, lse, scale2, heads, length = outputs
    D: gl.constexpr = stream.slots.shape[2]
    SCORES: gl.constexpr = mma_layout(TILE)
    rows = HALF * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
    columns = gl.arange(0, TILE, gl.SliceLayout(0, SCORES))[None, :]
    done, count = 0, 0
    work = next_work(work_pipeline, done)
    while tl.condition(work.stop > 0, disable_licm=True):
        q = consumer_wait(held, 2 * done + HALF)
        scores = warpgroup_mma_wait(0, [wgmma_async(q, transposed(consumer_wait(stream, count)))])
        consumer_release(stream, count)
        scores = gl.where(columns <= rows[:, None], scores, float("-inf"))
        peak = gl.full([ROWS], LOWEST, gl.float32, rows.type.layout)
        p, peak, total, fade = _softmax(scores, peak, gl.zeros_like(peak), scale2)
        weighted = gl.zeros([ROWS, D], gl.float32, mma_layout(D))

        for WHOLE in gl.static_range(2):
            for _ in range(work.whole if WHOLE else gl.minimum(work.partial, 1)):
                count += 2
                weights, k = left_operand(p, q), consumer_wait(stream, count)
                scoring = wgmma_async(q, transposed(k))
                weighing = warpgroup_mma(
                    weights, consumer_wait(stream, count - 1), weighted, is_async=True
                )
                scores = warpgroup_mma_wait(1, [scoring])
                consumer_release(stream, count)
                if not WHOLE:
                    scores = gl.where(columns < work.partial, scores, float("-inf"))
                p, peak, total, fade = _softmax(scores, peak, total, scale2)
                keep_order(stream, count - 1)
                weighted, weights, p = warpgroup_mma_wait(0, [weighing, weights, p])
                consumer_release(stream, count - 1)
                weighted *= by_row(fade, weighted)

        weights = left_operand(p, q)
        weighing = warpgroup_mma(weights, consumer_wait(stream, count + 1), weighted, is_async=True)
        lse_row = lse + (work.batch.to(gl.int64) * heads + work.head) * length + work.start
        gl.store(lse_row + rows, peak + gl.log2(total), mask=rows < work.stop - work.start)
        weighted, weights = warpgroup_mma_wait(0, [weighing, weights])
        consumer_release(stream, count + 1)
        weighted *= by_row(1 / total, weighted)
        target = open_rows(out, work.batch, work.head)
        store_via_shared(target, work.start + HALF * ROWS, work.stop, weighted, q)
        consumer_release(held, 2 * done + HALF)
        done, count = done + 1, count + 2
        work = next_work(work_pipeline, done)


@gluon.jit(do_not_specialize=SIZES)
def _eva_forward(
    k: Value,
    v: Value,
    pooled_k: Value,
    pooled_v: Value,
    q: Value,
    out: Value,
    lse: gl.tensor,
    queue: gl.tensor,
    doc_bounds: Value,
    scale: gl.float32,
    items: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    length: gl.tensor,
    window: gl.tensor,
    chunk: gl.tensor,
    summaries: gl.tensor,
    earlier: Value,
) -> None:
    work_pipeline, held, stream = (
        make_work_pipeline(FIELDS),
        make_pipeline(q, 4, 1),
        make_pipeline(k, 5, 2),
    )
    context = held, stream, (q,), (k, v), (pooled_k, pooled_v), group
    pipelines = work_pipeline, held, stream
    outputs = out, lse, scale * LOG2E, heads, length
    sizes = items, heads, length, window, chunk, summaries
    gl.warp_specialize(
        [
            (_consume, (pipelines, outputs, 0)),
            (_consume, (pipelines, outputs, 1)),
            (produce, (context, work_pipeline, queue, sizes, doc_bounds, earlier)),
        ],
        [4, 1],
        [240, 24],
    )


def attend(x: Operands, out: Tensor, lse: Tensor) -> None:
    launch_queries(_eva_forward, x, [x.q], pointer_operand(out), lse)
