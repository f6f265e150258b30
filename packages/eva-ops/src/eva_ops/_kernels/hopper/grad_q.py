"""`_kernels.grad_q` in Gluon."""

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from eva_ops._kernels.hopper.key_stream import FIELDS, launch_queries, next_work, produce
from eva_ops._kernels.hopper.queue import SIZES, TILE, make_work_pipeline
from eva_ops._kernels.operands import Operands
from ops_common._kernels.hopper import (
    COALESCED,
    ROWS,
    addresses,
    consumer_release,
    consumer_wait,
    keep_order,
    left_operand,
    make_pipeline,
    mma_layout,
    pinned,
    store_via_shared,
    transposed,
    wgmma_async,
)
from ops_common._kernels.hopper import TILE as SHARED
from ops_common._kernels.operands import pointer_operand
from ops_common._kernels.tile import LOG2E, Value, open_rows


@gluon.jit
def _consume(pipelines: Value, staging: Value, tensors: Value, HALF: gl.constexpr) -> None:
    work_pipeline, held, stream = pipelines
    out, dq, lse, statistics, scale, heads, length = tensors
    D: gl.constexpr = stream.slots.shape[2]
    SCORES: gl.constexpr = mma_layout(TILE)
    rows = HALF * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
    columns = gl.arange(0, TILE, gl.SliceLayout(0, SCORES))[None, :]
    done, count = 0, 0
    work = next_work(work_pipeline, done)
    while tl.condition(work.stop > 0, disable_licm=True):
        start, own = work.start + HALF * ROWS, 4 * done + 2 * HALF
        pointers, inside = addresses(open_rows(out, work.batch, work.head), start, work.stop, D)
        result = gl.load(pointers, mask=inside, other=0)
        queries = (work.batch.to(gl.int64) * heads + work.head) * length + work.start + rows
        real = rows < work.stop - work.start
        log_total = gl.load(lse + queries, mask=real, other=0.0)
        q, do = consumer_wait(held, own), consumer_wait(held, own + 1)
        delta = gl.sum(do.load(COALESCED).to(gl.float32) * result.to(gl.float32), 1)
        delta = gl.convert_layout(delta, rows.type.layout)
        gl.store(statistics + 2 * queries, log_total, mask=real)
        gl.store(statistics + 2 * queries + 1, delta, mask=real)

        grad = gl.zeros([ROWS, D], gl.float32, mma_layout(D))
        for WHOLE in gl.static_range(2):
            for step in range(work.whole if WHOLE else 1 + gl.minimum(work.partial, 1)):
                k = consumer_wait(stream, count)
                scoring = wgmma_async(q, transposed(k))
                weighing = wgmma_async(do, transposed(consumer_wait(stream, count + 1)))
                p = gl.exp2(warpgroup_mma_wait(1, [scoring]) * (scale * LOG2E) - log_total[:, None])
                keep_order(stream, count)
                dp, p = warpgroup_mma_wait(0, [weighing, p])
                consumer_release(stream, count + 1)
                ds = p * (dp - delta[:, None])
                if not WHOLE:
                    seen = gl.where(step == 0, rows + 1, work.partial)[:, None]
                    ds = pinned(gl.where(columns < seen, ds, 0.0))
                ds = left_operand(ds, k)
                grad, ds = warpgroup_mma_wait(0, [warpgroup_mma(ds, k, grad, is_async=True), ds])
                consumer_release(stream, count)
                count += 2

        consumer_release(held, own)
        consumer_release(held, own + 1)
        target = open_rows(dq, work.batch, work.head)
        store_via_shared(target, start, work.stop, grad * scale, staging.index(HALF))
        done += 1
        work = next_work(work_pipeline, done)


@gluon.jit(do_not_specialize=SIZES)
def _eva_grad_q(
    k: Value,
    v: Value,
    pooled_k: Value,
    pooled_v: Value,
    q: Value,
    d_out: Value,
    out: Value,
    dq: Value,
    lse: gl.tensor,
    statistics: gl.tensor,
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
        make_pipeline(k, 4, 2),
    )
    context = held, stream, (q, d_out), (k, v), (pooled_k, pooled_v), group
    staging = gl.allocate_shared_memory(q.dtype, [2, ROWS, q.block_shape[4]], SHARED)
    pipelines, tensors = (
        (work_pipeline, held, stream),
        (out, dq, lse, statistics, scale, heads, length),
    )
    sizes = items, heads, length, window, chunk, summaries
    gl.warp_specialize(
        [
            (_consume, (pipelines, staging, tensors, 0)),
            (_consume, (pipelines, staging, tensors, 1)),
            (produce, (context, work_pipeline, queue, sizes, doc_bounds, earlier)),
        ],
        [4, 1],
        [240, 24],
    )


def grad_q(
    x: Operands, out: Tensor, d_out: Tensor, lse: Tensor, dq: Tensor, statistics: Tensor
) -> None:
    launch_queries(_eva_grad_q, x, [x.q, d_out], *map(pointer_operand, (out, dq)), lse, statistics)
