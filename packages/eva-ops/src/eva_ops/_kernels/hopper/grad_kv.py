"""`_kernels.grad_kv` in Gluon.

A tile of keys goes through its segment's queries from last to first, so that neighbouring programs
read the same queries from L2. Each step takes 64 queries of one head of the group. Past the
segment's end q, dO, lse and δ load as zeros, which add nothing, so only the diagonal needs a mask.
"""

from typing import Any

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from eva_ops._kernels.grad_pool import parameter_sums
from eva_ops._kernels.hopper.grad_pool import PoolingSizes, pooling_gradients, workspace
from eva_ops._kernels.hopper.queue import (
    SIZES,
    TILE,
    launch_queue,
    make_work_pipeline,
    receive_work,
    schedule_tiles,
    send_work,
    sources,
    tile_width,
)
from eva_ops._kernels.operands import Operands
from eva_ops._kernels.segments import Segment
from ops_common._kernels.hopper import (
    ROWS,
    Pipeline,
    Tokens,
    consumer_release,
    consumer_wait,
    keep_order,
    left_operand,
    make_pipeline,
    mma_layout,
    producer_acquire,
    producer_load,
    slot_and_phase,
    store_shared,
    tma_load_tile,
    tma_store_tile,
    transposed,
    wgmma_async,
)
from ops_common._kernels.hopper import TILE as SHARED
from ops_common._kernels.releases import async_load
from ops_common._kernels.tile import LOG2E, Value
from ops_common._runtime.sizes import cdiv

_STAGES = gl.constexpr(4)
_SCORES = gl.constexpr(mma_layout(64))


@gluon.jit
def _fetch_held(
    held: Pipeline, count: Value, keys: Value, tile: Tokens, HALF: gl.constexpr
) -> None:
    for i in gl.static_range(2):
        producer_load(
            held, count + i, keys[i], tile.batch, tile.head, tile.start + HALF * ROWS, tile.stop
        )


@gluon.jit
def _load_tile(
    context: Value,
    work_pipeline: Pipeline,
    tile: Tokens,
    segment: Segment,
    done: Value,
    count: Value,
) -> gl.tensor:
    held, stream, d_outs, vectors, keys, q, d_out, statistics, heads, group, length = context
    batch, head, start, stop = tile
    document = segment.document
    end = gl.where(document.real, segment.stop, 0)
    steps = gl.maximum(gl.cdiv(end - start, ROWS), 2)
    # Nothing reads the summaries of a document's last window.
    origin = gl.where(document.real & (segment.stop < document.stop), document.origin, -1)
    send_work(work_pipeline, done, (batch, head, start, stop, steps, origin))

    own = Tokens(batch, head, start, gl.minimum(stop, end))
    at, member = start + (steps - 1) * ROWS, 0
    for step in range(steps * group):
        stage, reader = producer_acquire(stream, count), head * group + member
        full = stream.full.index(stage)
        queries = at + gl.arange(0, ROWS, gl.BlockedLayout([1], [32], [1], [0]))
        pairs = statistics + ((batch.to(gl.int64) * heads * group + reader) * length + queries) * 2
        for i in gl.static_range(2):
            target = vectors.index(2 * stage + i)
            async_load(target, pairs + i, queries < end)
        async_copy.mbarrier_arrive(full, increment_count=False)
        mbarrier.expect(full, 2 * q.block_type.nbytes)
        tma_load_tile(q, full, stream.slots.index(stage), batch, reader, at, end)
        tma_load_tile(d_out, full, d_outs.index(stage), batch, reader, at, end)
        # Load k and v only once the stages are full: the previous tile's are released late, the
        # second half first.
        if step == gl.minimum(_STAGES - 2, steps * group - 1):
            _fetch_held(held, 4 * done, keys, own, 1)
            _fetch_held(held, 4 * done + 2, keys, own, 0)
        member, count = member + 1, count + 1
        if member == group:
            at, member = at - ROWS, 0
    return count


@gluon.jit
def _produce(
    context: Value,
    work_pipeline: Pipeline,
    queue: gl.tensor,
    sizes: Value,
    doc_bounds: Value,
    earlier: Value,
) -> None:
    schedule_tiles(
        _load_tile, context, work_pipeline, queue, sizes, doc_bounds, earlier, LATE_FIRST=False
    )


@gluon.jit
def _start_sums(grads: Value, step: Value, pipelines: Value) -> Value:
    """Add to dk and dv. `step` is a step's dS, its P and its count."""
    _, _, stream, d_outs, _ = pipelines
    stage = slot_and_phase(stream, step[2])[0]
    dk = warpgroup_mma(step[0], stream.slots.index(stage), grads[0], is_async=True)
    return (
        dk,
        warpgroup_mma(step[1], d_outs.index(stage), grads[1], is_async=True),
        step[0],
        step[1],
    )


@gluon.jit
def _rounded(step: Value, like: Value) -> Value:
    return left_operand(step[0], like), left_operand(step[1], like), step[2]


@gluon.jit
def _add_step(grads: Value, step: Value, pipelines: Value, like: Value) -> Value:
    grads = warpgroup_mma_wait(0, _start_sums(grads, _rounded(step, like), pipelines))[:2]
    consumer_release(pipelines[2], step[2])
    return grads


@gluon.jit
def _step(
    grads: Value,
    last: Value,
    tiles: Value,
    pipelines: Value,
    count: Value,
    scale2: Value,
    DIAGONAL: gl.constexpr,
) -> Value:
    """Heads of 64 have the registers to leave a step's sums for the next, under its exponentials.

    `last` is the step that has left them. At first it has zeros, and this step's count.
    """
    _, _, stream, d_outs, vectors = pipelines
    k, v = tiles
    COLUMN: gl.constexpr = gl.SliceLayout(0, _SCORES)
    DEFERRED: gl.constexpr = 2 if k.shape[1] == 64 else 0
    operands = _rounded(last, k)
    q, stage = consumer_wait(stream, count), slot_and_phase(stream, count)[0]
    d_out = d_outs.index(stage)
    # A load would wait behind the products' reads of shared memory.
    lse = vectors.index(2 * stage).load(COLUMN)[None, :]
    scoring, weighing = wgmma_async(k, transposed(q)), wgmma_async(v, transposed(d_out))
    if DEFERRED:
        sums = _start_sums(grads, operands, pipelines)
    scores = warpgroup_mma_wait(DEFERRED + 1, [scoring]) * scale2 - lse
    delta = vectors.index(2 * stage + 1).load(COLUMN)[None, :]
    p = gl.exp2(scores)
    if DIAGONAL:
        keys = gl.arange(0, ROWS, gl.SliceLayout(1, _SCORES))[:, None]
        p = gl.where(gl.arange(0, ROWS, COLUMN)[None, :] >= keys, p, 0.0)
    keep_order(stream, count)
    dp, p = warpgroup_mma_wait(DEFERRED, [weighing, p])
    own = p * (dp - delta), p, count
    if DEFERRED:
        grads = warpgroup_mma_wait(0, sums)[:2]
        consumer_release(stream, last[2], pred=last[2] < count)
        return grads, own
    else:
        return _add_step(grads, own, pipelines, k), last


@gluon.jit
def _consume(pipelines: Value, tensors: Value, pooling: Value, HALF: gl.constexpr) -> None:
    work_pipeline, held, stream, _d_outs, _vectors = pipelines
    dk, dv, sums, scale, group, sizes = tensors
    D: gl.constexpr = held.slots.shape[2]
    scratch = None if pooling is None else workspace(D)
    done, count = 0, 0
    batch, head, start, stop, steps, origin = receive_work(work_pipeline, done)
    # Hoisted out of this loop, the pooling's addresses would spill.
    while tl.condition(stop > 0, disable_licm=True):
        own, first = 4 * done + 2 - 2 * HALF, start + HALF * ROWS
        if pooling is not None and (origin >= 0) & (first < stop):
            slot = (batch.to(gl.int64) * sizes.heads + head) * gl.cdiv(
                sizes.length, TILE
            ) + start // TILE
            place = batch, head, first, gl.minimum(first + ROWS, stop), origin
            own_sums = sums + (2 * slot + HALF) * 2 * D
            grads = pooling_gradients(held, own, scratch, pooling, own_sums, place, sizes, scale)
        else:
            zeros = gl.zeros([ROWS, D], gl.float32, mma_layout(D))
            grads = zeros, zeros
        k, v = consumer_wait(held, own), consumer_wait(held, own + 1)
        nothing = gl.zeros([ROWS, ROWS], gl.float32, _SCORES)
        last = nothing, nothing, count
        for DIAGONAL in gl.static_range(2):
            for _ in tl.range(group if DIAGONAL else (steps - 1 - HALF) * group, disable_licm=True):
                grads, last = _step(grads, last, (k, v), pipelines, count, scale * LOG2E, DIAGONAL)
                count += 1
        if D == 64:
            grads = _add_step(grads, last, pipelines, k)
        for _ in range(HALF * group):
            consumer_wait(stream, count)
            consumer_release(stream, count)
            count += 1

        k.store((grads[0] * scale).to(k.dtype))
        store_shared(v, grads[1])
        tma_store_tile(dk, k, batch, head, first, stop, 0)
        tma_store_tile(dv, v, batch, head, first, stop, 0)
        tma.store_wait(0)
        consumer_release(held, own)
        consumer_release(held, own + 1)
        done += 1
        batch, head, start, stop, steps, origin = receive_work(work_pipeline, done)


@gluon.jit(do_not_specialize=SIZES)
def _eva_grad_kv(
    k: Value,
    v: Value,
    q: Value,
    d_out: Value,
    dk: Value,
    dv: Value,
    statistics: gl.tensor,
    pooling: Value,
    sums: Value,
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
    work_pipeline, held = make_work_pipeline(6), make_pipeline(k, 4, 1)
    # The producer arrives once for the tiles, and once in each thread for lse and δ.
    stream = make_pipeline(q, _STAGES, 2, WRITERS=1 + 32)
    d_outs = gl.allocate_shared_memory(q.dtype, stream.slots.shape, SHARED)
    FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    vectors = gl.allocate_shared_memory(gl.float32, [2 * _STAGES, ROWS], FLAT)
    pipelines = work_pipeline, held, stream, d_outs, vectors
    # Only the pooling's backward reads summaries here, and only a shard's own.
    tensors = (
        dk,
        dv,
        sums,
        scale,
        group,
        PoolingSizes(heads, length, chunk, summaries if earlier is None else length // chunk),
    )
    context = held, stream, d_outs, vectors, (k, v), q, d_out, statistics, heads, group, length
    sizes = items, heads, length, window, chunk, summaries
    gl.warp_specialize(
        [
            (_consume, (pipelines, tensors, pooling, 0)),
            (_consume, (pipelines, tensors, pooling, 1)),
            (_produce, (context, work_pipeline, queue, sizes, doc_bounds, earlier)),
        ],
        [4, 1],
        [240, 24],
    )


def allocate_sums(x: Operands) -> Tensor:
    return parameter_sums(x.k, 2 * cdiv(x.k.shape[2], TILE.value), tile_width(x))


def grad_kv(x: Operands, rows: list[Tensor], *others: Any) -> None:
    """`rows` are dO, dk and dv, and the `others` the statistics, the pooling and its sums."""
    tiled = sources(x, ROWS.value, x.k, x.v, x.q, *rows)
    launch_queue(_eva_grad_kv, x, x.queues[1], x.k.shape[1], *tiled, *others)
