"""Both scans' pipeline, first and last state, and launch. `steps` has their arithmetic.

Each consumer warpgroup holds 64 value columns of the state, transposed. A pipeline stage holds all
the operands of one chunk.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ops_common._kernels.hopper import (
    ROWS,
    Pipeline,
    allocate_tiles,
    make_barriers,
    producer_acquire,
    slot_and_phase,
    tma_descriptor,
    tma_load_tile,
)
from ops_common._kernels.launcher import launch
from ops_common._kernels.releases import thread_barrier
from ops_common._kernels.tile import Value
from ops_common._linear._kernels import segments
from ops_common._linear._kernels.call import Scan
from ops_common._linear._kernels.gated.call import GatedCall
from ops_common._linear._kernels.gated.hopper import steps
from ops_common._linear._kernels.gated.hopper.vectors import (
    BYTES,
    CHUNK,
    K,
    allocate_vectors,
    chunks_to_scan,
    copy_vectors,
    vector_descriptor,
)
from ops_common._linear._kernels.hopper.state_io import (
    first_state,
    keep_checkpoint,
    leave_state,
)
from ops_common._linear._kernels.segments import Packing, Segment, segment_at
from ops_common._linear._kernels.state_io import Block, StateIO, is_idle, own_block, state_operand
from ops_common._runtime.sizes import cdiv


class Stages(NamedTuple):
    k: Value
    v: Value
    inverses: Value
    vectors: Value
    q: Value
    scores: Value
    k_written: Value


@gluon.jit
def _chunk(segment: Segment, step: gl.tensor, count: gl.tensor, REVERSE: gl.constexpr) -> Value:
    """A step's slot and first token. If `count` skips chunks, they are those scanned first."""
    index = count - 1 - step
    if not REVERSE:
        index = gl.cdiv(segment.stop - segment.start, CHUNK) - 1 - index
    return segment.slot + index, segment.start + index * CHUNK


@gluon.jit
def _produce(
    pipeline: Pipeline, sources: Value, place: Value, READS: gl.constexpr, REVERSE: gl.constexpr
) -> None:
    q, k, k_written, values, matrices, vectors = sources
    segment, block, count, heads, group = place
    batch, head, stop, to = segment.batch, block.head, segment.stop, pipeline.slots
    for step in range(count):
        slot, start = _chunk(segment, step, count, REVERSE)
        stage = producer_acquire(pipeline, step)
        full = pipeline.full.index(stage)
        mbarrier.expect(
            full,
            ((8 if READS else 5) + (0 if k_written is None else 2)) * 2 * CHUNK * CHUNK + BYTES,
        )
        tma_load_tile(k, full, to.k.index(stage), batch, head // group, start, stop)
        for half in gl.static_range(2):
            tile = to.v.index(2 * stage + half)
            tma_load_tile(values, full, tile, batch, head, start, stop, block.row + half * ROWS)
        tma_load_tile(matrices, full, to.inverses.index(stage), slot, head, 0, 2 * CHUNK)
        copy_vectors(vectors, full, to.vectors.index(stage), slot * heads + head)
        if k_written is not None:
            tma_load_tile(k_written, full, to.k_written.index(stage), batch, head, start, stop)
        if READS:
            tma_load_tile(q, full, to.q.index(stage), batch, head // group, start, stop)
            tma_load_tile(matrices, full, to.scores.index(stage), slot, head, CHUNK, 2 * CHUNK)


@gluon.jit
def _consume(
    pipeline: Pipeline,
    state_io: StateIO,
    outputs: Value,
    place: Value,
    HALF: gl.constexpr,
    FIRST_PASS: gl.constexpr,
    REVERSE: gl.constexpr,
) -> None:
    segment, whole, count, idle, skipped = place
    block = Block(
        whole.index,
        whole.head,
        whole.row + HALF * ROWS,
        whole.height,
        whole.identity_row + HALF * ROWS,
    )
    staging = (
        allocate_tiles(pipeline.slots.k.dtype, 1, CHUNK, CHUNK).index(0),
        allocate_tiles(pipeline.slots.k.dtype, 1, CHUNK, K).index(0),
    )
    if ~idle:
        state = gl.where(
            skipped, 0.0, first_state(state_io, segment, block, K, FIRST_PASS, REVERSE)
        )
        for step in range(count):
            slot, start = _chunk(segment, step, count, REVERSE)
            stage, phase = slot_and_phase(pipeline, step)
            mbarrier.wait(pipeline.full.index(stage), phase)
            at = steps.Place(
                segment.batch, block.head, block.row, block.height, slot, start, segment.stop
            )
            if REVERSE:
                state = steps.backward(state, pipeline.slots, stage, outputs, staging, at, HALF)
            else:
                state = steps.forward(state, pipeline.slots, stage, outputs, staging, at, HALF)
            thread_barrier()
            mbarrier.arrive(pipeline.empty.index(stage))
            keep_checkpoint(state, state_io, block, slot)
        leave_state(state, state_io, segment, block, FIRST_PASS, REVERSE)
        tma.store_wait(0)


@gluon.jit(do_not_specialize=[*segments.SIZES, "group", "blocks"])
def _wy_scan(
    q: Value,
    k: Value,
    k_written: Value,
    values: Value,
    matrices: Value,
    vector_rows: Value,
    out: Value,
    states: Value,
    updates: Value,
    state_io: StateIO,
    vectors: gl.tensor,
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
    STAGES: gl.constexpr,
    READS: gl.constexpr,
    FIRST_PASS: gl.constexpr,
    SKIP_DECAYED: gl.constexpr,
    REVERSE: gl.constexpr,
) -> None:
    """`READS` says that q and P are loaded, as the output and the reverse scan need."""
    # Triton 3.6 loses a parameter's nested constexprs at a branch, so make them values first.
    state_io = StateIO(*state_io)
    block = own_block(heads, blocks, height, 2 * ROWS)
    segment = segment_at(
        block.index, packing, length, sequences, span, max_unsplit, splits, CHUNK,
        BEFORE_SPLIT=FIRST_PASS and not REVERSE, AFTER_SPLIT=FIRST_PASS and REVERSE,
    )  # fmt: skip
    idle = is_idle(segment, block)
    chunks = gl.where(idle, 0, gl.cdiv(segment.stop - segment.start, CHUNK))
    count = chunks
    if SKIP_DECAYED:
        count = chunks_to_scan(vectors, segment, block.head, heads, chunks, REVERSE)
        count = gl.where((count < chunks) & (block.identity_row >= 0), 0, count)

    sources, outputs = (q, k, k_written, values, matrices, vector_rows), (out, states, updates)
    slots = Stages(
        allocate_tiles(k.dtype, STAGES, CHUNK, K),
        allocate_tiles(k.dtype, 2 * STAGES, CHUNK, ROWS),
        allocate_tiles(k.dtype, STAGES, CHUNK, CHUNK),
        allocate_vectors(STAGES),
        allocate_tiles(k.dtype, STAGES, CHUNK, K) if READS else None,
        allocate_tiles(k.dtype, STAGES, CHUNK, CHUNK) if READS else None,
        None if k_written is None else allocate_tiles(k.dtype, STAGES, CHUNK, K),
    )
    pipeline = Pipeline(slots, make_barriers(STAGES, 1), make_barriers(STAGES, 2))
    place = segment, block, count, idle, count < chunks
    gl.warp_specialize(
        [
            (_consume, (pipeline, state_io, outputs, place, 0, FIRST_PASS, REVERSE)),
            (_consume, (pipeline, state_io, outputs, place, 1, FIRST_PASS, REVERSE)),
            (_produce, (pipeline, sources, (segment, block, count, heads, group), READS, REVERSE)),
        ],
        [4, 1],
        [232, 40],
    )


def launch_scan(x: GatedCall, scan: Scan) -> None:
    reads = scan.reverse or scan.out is not None
    blocks = cdiv(x.value, 128) + scan.finds_transitions
    launch(
        _wy_scan,
        (x.segments(scan) * x.heads * blocks,),
        q=tma_descriptor(x.keys.q if reads else None, 64, 128),
        k=tma_descriptor(x.keys.k, 64, 128),
        k_written=tma_descriptor(x.keys.written, 64, 128),
        values=tma_descriptor(scan.values, 64, 64),
        matrices=tma_descriptor(x.matrices, 64, 64),
        vector_rows=vector_descriptor(x.vectors),
        out=tma_descriptor(scan.out, 64, 64),
        states=tma_descriptor(scan.states, 64, 128),
        updates=tma_descriptor(scan.updates, 64, 64),
        state_io=x.state_io(scan, state_operand),
        blocks=blocks,
        STAGES=2 if reads and (scan.states is not None or x.keys.written is not None) else 3,
        READS=reads,
        FIRST_PASS=scan.first_pass,
        SKIP_DECAYED=scan.first_pass and x.skips_decayed,
        REVERSE=scan.reverse,
        **x.scan_arguments,
        num_warps=4,
        maxnreg=168,
    )
