"""The forward in one kernel, for unit keys.

One warpgroup inverts each chunk's matrix ahead of the `recurrence`, and another follows that with
the output, O = γ QS + PU. T, P and the vectors reach global memory only for a backward.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ops_common._kernels.hopper import (
    ROWS,
    Pipeline,
    allocate_tiles,
    by_row,
    consumer_release,
    consumer_wait,
    left_operand,
    make_barriers,
    make_pipeline,
    mma_layout,
    producer_acquire,
    producer_commit,
    producer_load,
    slot_and_phase,
    store_shared,
    tma_descriptor,
    tma_load_tile,
    tma_store_tile,
    transposed,
    wgmma_async,
)
from ops_common._kernels.launcher import launch
from ops_common._kernels.releases import thread_barrier
from ops_common._kernels.tile import Value, to_float32
from ops_common._linear._kernels import segments
from ops_common._linear._kernels.call import Scan
from ops_common._linear._kernels.gated.hopper import scan as shared_scan
from ops_common._linear._kernels.gated.hopper.vectors import (
    BYTES,
    CHUNK,
    K,
    allocate_vectors,
    copy_vectors,
    pair_factors,
    read_vector,
    vector_descriptor,
    write_vector,
)
from ops_common._linear._kernels.gated.vectors import (
    QUERY_NORM,
    QUERY_READ,
    VECTORS,
    G,
)
from ops_common._linear._kernels.hopper.mma_tile import ROW, masked, row_dots
from ops_common._linear._kernels.hopper.solve_tril import workspace
from ops_common._linear._kernels.hopper.state_io import keep_checkpoint, leave_state
from ops_common._linear._kernels.segments import Packing, Segment, segment_at
from ops_common._linear._kernels.state_io import Block, StateIO, own_block, state_operand
from ops_common._runtime.sizes import cdiv
from wy_ops._kernels.hopper.inverse import inverse_of, invert_for_first_pass
from wy_ops._kernels.hopper.recurrence import (
    Chunk,
    Work,
    advance,
    first_halves,
    half_of,
    offer,
    work_of,
)
from wy_ops._kernels.operands import Operands


class Pipelines(NamedTuple):
    keys: Pipeline
    vectors: Value
    """They come with the keys."""
    updates: Pipeline
    """V, until U takes its place."""
    updated: Value
    """For each of those slots, the barrier at which it holds U."""
    inverses: Pipeline
    states: Pipeline
    queries: Pipeline


@gluon.jit
def _produce(p: Pipelines, sources: Value, at: Work, heads: gl.tensor, group: gl.tensor) -> None:
    q, k, v, vector_rows = sources
    for step in range(at.count):
        start, stage = at.start + step * CHUNK, producer_acquire(p.keys, step)
        full = p.keys.full.index(stage)
        mbarrier.expect(full, k.block_type.nbytes + BYTES)
        tile = p.keys.slots.index(stage)
        tma_load_tile(k, full, tile, at.batch, at.head // group, start, at.stop)
        copy_vectors(vector_rows, full, p.vectors.index(stage), (at.slot + step) * heads + at.head)
        producer_load(p.updates, step, v, at.batch, at.head, start, at.stop, at.column)
        producer_load(p.queries, step, q, at.batch, at.head // group, start, at.stop)


@gluon.jit
def _saved_vectors(saved: Value, at: Work, step: gl.tensor) -> gl.tensor:
    _, vectors, heads = saved
    return vectors + ((at.slot + step).to(gl.int64) * heads + at.head) * (VECTORS * CHUNK)


@gluon.jit
def _invert(p: Pipelines, saved: Value, at: Work) -> None:
    scratch = workspace()
    for step in tl.range(at.count, disable_licm=True):
        k, stage = consumer_wait(p.keys, step), slot_and_phase(p.keys, step)[0]
        if saved[0] is None:
            inverse = inverse_of(k, p.vectors, stage, None, scratch)
        else:
            inverse = inverse_of(k, p.vectors, stage, _saved_vectors(saved, at, step), scratch)
        slot = producer_acquire(p.inverses, step)
        tile = p.inverses.slots.index(slot)
        tile.store(inverse)
        producer_commit(p.inverses.full.index(slot))
        if saved[0] is not None:
            tma_store_tile(saved[0], tile, at.slot + step, at.head, 0, 2 * CHUNK, 0)
    tma.store_wait(0)


@gluon.jit
def _recur(p: Pipelines, state_io: StateIO, segment: Segment, block: Block, at: Work) -> None:
    if segment.exists:
        state = first_halves(state_io, segment, block)
        offer(state[0], p.states, 0)
        for step in tl.range(at.count, disable_licm=True):
            stage = slot_and_phase(p.keys, step)[0]
            k, v = consumer_wait(p.keys, step), consumer_wait(p.updates, step)
            x = Chunk(k, v, consumer_wait(p.inverses, step), p.vectors, stage)
            state = advance(state, x, p.states, p.updated.index(stage), step)
            consumer_release(p.inverses, step)
            mbarrier.arrive(p.keys.empty.index(stage))
            for half in gl.static_range(2):
                keep_checkpoint(state[half], state_io, half_of(block, half), at.slot + step)
        for half in gl.static_range(2):
            leave_state(state[half], state_io, segment, half_of(block, half), False, False)


@gluon.jit
def _stage(tile: Value, x: gl.tensor) -> None:
    tma.store_wait(0)
    thread_barrier()
    store_shared(tile, x)


@gluon.jit
def _read(p: Pipelines, out: Value, saved: Value, at: Work, scale: gl.tensor) -> None:
    """P and O, and the vectors that have rq in them."""
    staging = allocate_tiles(out.dtype, 1, CHUNK, K).index(0)
    for step in tl.range(at.count, disable_licm=True):
        q = consumer_wait(p.queries, step).load(mma_layout(K))
        rq = gl.rsqrt(row_dots(to_float32(q), to_float32(q)) + 1e-6) * scale
        k = consumer_wait(p.keys, step)
        stage, phase = slot_and_phase(p.keys, step)
        left = left_operand(q, transposed(k))
        scoring = wgmma_async(left, transposed(k))
        state = consumer_wait(p.states, step)
        sums = read_vector(p.vectors, stage, G, ROW)
        scores, left = warpgroup_mma_wait(0, [scoring, left])
        consumer_release(p.queries, step)
        scores *= rq[:, None] * pair_factors(p.vectors, stage, sums)
        scores = masked(scores.to(k.dtype), "ge")
        left = left_operand(q, state)
        reading = wgmma_async(left, transposed(state))
        fence_async_shared()
        consumer_release(p.keys, step)
        if saved[0] is not None:
            own, tile = _saved_vectors(saved, at, step), staging.slice(0, CHUNK, 1)
            write_vector(own, QUERY_NORM, rq)
            write_vector(own, QUERY_READ, gl.exp2(sums) * rq)
            _stage(tile, scores)
            tma_store_tile(saved[0], tile, at.slot + step, at.head, CHUNK, 2 * CHUNK, 0)
        o, left = warpgroup_mma_wait(0, [reading, left])
        consumer_release(p.states, step)
        o *= by_row(gl.exp2(sums) * rq, o)

        mbarrier.wait(p.updated.index(stage), phase)
        u = p.updates.slots.index(stage)
        scores = left_operand(scores, u)
        o, scores = warpgroup_mma_wait(0, [warpgroup_mma(scores, u, o, is_async=True), scores])
        _stage(staging, o)
        mbarrier.arrive(p.updates.empty.index(stage))
        start = at.start + step * CHUNK
        tma_store_tile(out, staging, at.batch, at.head, start, at.stop, at.column)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=[*segments.SIZES, "group", "blocks"])
def _wy_forward(
    q: Value,
    k: Value,
    v: Value,
    vector_rows: Value,
    out: Value,
    matrices: Value,
    state_io: StateIO,
    vectors: gl.tensor,
    scale: gl.float32,
    packing: Packing,
    length: gl.tensor,
    sequences: gl.tensor,
    span: gl.tensor,
    max_unsplit: gl.tensor,
    splits: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    blocks: gl.tensor,
    height: gl.tensor,
    CHUNK: gl.constexpr,
) -> None:
    # Triton 3.6 loses a parameter's nested constexprs at a branch, so make them values first.
    state_io = StateIO(*state_io)
    block = own_block(heads, blocks, height, 2 * ROWS)
    segment = segment_at(block.index, packing, length, sequences, span, max_unsplit, splits, CHUNK)
    at, saved = work_of(segment, block), (matrices, vectors, heads)
    p = Pipelines(
        make_pipeline(k, 3, 2),
        allocate_vectors(3),
        make_pipeline(v, 3, 1),
        make_barriers(3, 1),
        Pipeline(
            allocate_tiles(k.dtype, 2, CHUNK, CHUNK), make_barriers(2, 1), make_barriers(2, 1)
        ),
        Pipeline(allocate_tiles(k.dtype, 1, 2 * ROWS, K), make_barriers(1, 1), make_barriers(1, 1)),
        make_pipeline(q, 2, 1),
    )
    gl.warp_specialize(
        [
            (_recur, (p, state_io, segment, block, at)),
            (_invert, (p, saved, at)),
            (_read, (p, out, saved, at, scale)),
            (_produce, (p, (q, k, v, vector_rows), at, heads, group)),
        ],
        [4, 4, 1],
        [120, 152, 24],
    )


def launch_scan(x: Operands, scan: Scan) -> None:
    if scan.first_pass:
        x.allocate_matrices()
        invert_for_first_pass(x)
        shared_scan.launch_scan(x, scan)
        return
    blocks = cdiv(x.value, 128)
    launch(
        _wy_forward,
        (x.segments(scan) * x.heads * blocks,),
        q=tma_descriptor(x.q, 64, 128),
        k=tma_descriptor(x.k, 64, 128),
        v=tma_descriptor(x.v, 64, 128),
        vector_rows=vector_descriptor(x.vectors),
        out=tma_descriptor(scan.out, 64, 128),
        matrices=tma_descriptor(x.matrices if x.trains else None, 64, 64),
        state_io=x.state_io(scan, state_operand),
        scale=x.p.scale,
        blocks=blocks,
        **x.scan_arguments,
        num_warps=4,
        maxnreg=128,
    )
