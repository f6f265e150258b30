"""A scan's program, but for its step: the loads, the two ends and the launch.

Each consumer holds 64 values of the transposed state. A stage holds all that one chunk needs.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ops_common._kernels.hopper import (
    ROWS,
    TILE,
    Pipeline,
    claim,
    copy_in,
    locate,
    make_barriers,
    tma_descriptor,
)
from ops_common._kernels.launcher import launch
from ops_common._kernels.releases import thread_barrier
from ops_common._kernels.tile import Value
from ops_common._linear._kernels import segments
from ops_common._linear._kernels.hopper.state_io import first_state, leave_state
from ops_common._linear._kernels.segments import Segment, segment_at
from ops_common._linear._kernels.state_io import Block, is_idle, own_block, state_operand
from ops_common._runtime.sizes import cdiv
from wy_ops._kernels.hopper import steps
from wy_ops._kernels.hopper.vectors import (
    BYTES,
    CHUNK,
    K,
    allocate_vectors,
    copy_vectors,
    vector_source,
)
from wy_ops._kernels.operands import Operands
from wy_ops._kernels.vectors import open_vectors, remembered_chunks


class Stages(NamedTuple):
    k: Value
    v: Value
    inverses: Value
    vectors: Value
    q: Value
    scores: Value


@gluon.jit
def _slots(like: Value, COUNT: gl.constexpr, COLUMNS: gl.constexpr) -> Value:
    return gl.allocate_shared_memory(like.dtype, [COUNT, CHUNK, COLUMNS], TILE)


@gluon.jit
def _chunk(segment: Segment, step: gl.tensor, count: gl.tensor, REVERSE: gl.constexpr) -> Value:
    """A step's slot and first token. Any chunks skipped are those that would come first."""
    index = count - 1 - step
    if not REVERSE:
        index = gl.cdiv(segment.stop - segment.start, CHUNK) - 1 - index
    return segment.slot + index, segment.start + index * CHUNK


@gluon.jit
def _produce(
    pipeline: Pipeline, sources: Value, place: Value, READS: gl.constexpr, REVERSE: gl.constexpr
) -> None:
    q, k, values, matrices, vectors = sources
    segment, block, count, heads, group = place
    batch, head, stop, to = segment.batch, block.head, segment.stop, pipeline.slots
    for step in range(count):
        slot, start = _chunk(segment, step, count, REVERSE)
        stage = claim(pipeline, step)
        full = pipeline.full.index(stage)
        mbarrier.expect(full, (8 if READS else 5) * 2 * CHUNK * CHUNK + BYTES)
        copy_in(k, full, to.k.index(stage), batch, head // group, start, stop)
        for half in gl.static_range(2):
            tile = to.v.index(2 * stage + half)
            copy_in(values, full, tile, batch, head, start, stop, block.row + half * ROWS)
        copy_in(matrices, full, to.inverses.index(stage), slot, head, 0, 2 * CHUNK)
        copy_vectors(vectors, full, to.vectors.index(stage), slot * heads + head)
        if READS:
            copy_in(q, full, to.q.index(stage), batch, head // group, start, stop)
            copy_in(matrices, full, to.scores.index(stage), slot, head, CHUNK, 2 * CHUNK)


@gluon.jit
def _consume(
    pipeline: Pipeline,
    ends: Value,
    outputs: Value,
    place: Value,
    HALF: gl.constexpr,
    MAPPING: gl.constexpr,
    REVERSE: gl.constexpr,
) -> None:
    segment, whole, count, idle, forgot = place
    block = Block(
        whole.index,
        whole.head,
        whole.row + HALF * ROWS,
        whole.height,
        whole.identity_row + HALF * ROWS,
    )
    staging = _slots(pipeline.slots.k, 1, CHUNK).index(0), _slots(pipeline.slots.k, 1, K).index(0)
    if ~idle:
        state = gl.where(forgot, 0.0, first_state(ends, segment, block, K, MAPPING, REVERSE))
        for step in range(count):
            slot, start = _chunk(segment, step, count, REVERSE)
            stage, phase = locate(pipeline, step)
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
        leave_state(state, ends, segment, block, MAPPING, REVERSE)
        tma.store_wait(0)


@gluon.jit(do_not_specialize=[*segments.SIZES, "group", "blocks"])
def _wy_scan(
    q: Value,
    k: Value,
    values: Value,
    matrices: Value,
    vector_rows: Value,
    out: Value,
    states: Value,
    updates: Value,
    given: Value,
    carried: Value,
    wanted: Value,
    maps: Value,
    vectors: gl.tensor,
    offsets: Value,
    bounds: Value,
    length: gl.tensor,
    sequences: gl.tensor,
    span: gl.tensor,
    uncut: gl.tensor,
    cuts: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    blocks: gl.tensor,
    height: gl.tensor,
    CHUNK: gl.constexpr,
    STAGES: gl.constexpr,
    READS: gl.constexpr,
    MAPPING: gl.constexpr,
    FORGETS: gl.constexpr,
    REVERSE: gl.constexpr,
) -> None:
    """It `READS` q and P if it makes the output or runs in reverse."""
    block = own_block(heads, blocks, height, 2 * ROWS)
    segment = segment_at(
        block.index, offsets, bounds, length, sequences, span, uncut, cuts, CHUNK,
        BEFORE_CUT=MAPPING and not REVERSE, AFTER_CUT=MAPPING and REVERSE,
    )  # fmt: skip
    idle = is_idle(segment, block)
    chunks = gl.where(idle, 0, gl.cdiv(segment.stop - segment.start, CHUNK))
    count = chunks
    if FORGETS:
        edge = open_vectors(
            vectors, segment.slot + (0 if REVERSE else chunks - 1), block.head, heads, CHUNK
        )
        index = gl.arange(0, 128, gl.BlockedLayout([4], [32], [4], [0]))
        count = remembered_chunks(edge, heads if REVERSE else -heads, chunks, index, CHUNK)
        count = gl.where((count < chunks) & (block.identity_row >= 0), 0, count)

    sources, outputs = (q, k, values, matrices, vector_rows), (out, states, updates)
    slots = Stages(
        _slots(k, STAGES, K),
        _slots(k, 2 * STAGES, ROWS),
        _slots(k, STAGES, CHUNK),
        allocate_vectors(STAGES),
        _slots(k, STAGES, K) if READS else None,
        _slots(k, STAGES, CHUNK) if READS else None,
    )
    pipeline = Pipeline(slots, make_barriers(STAGES, 1), make_barriers(STAGES, 2))
    ends, place = (given, carried, wanted, maps), (segment, block, count, idle, count < chunks)
    gl.warp_specialize(
        [
            (_consume, (pipeline, ends, outputs, place, 0, MAPPING, REVERSE)),
            (_consume, (pipeline, ends, outputs, place, 1, MAPPING, REVERSE)),
            (_produce, (pipeline, sources, (segment, block, count, heads, group), READS, REVERSE)),
        ],
        [4, 1],
        [232, 40],
    )


def scan(
    x: Operands,
    values: Tensor,
    given: Tensor | None,
    carried: Tensor,
    reverse: bool,
    *,
    wanted: Tensor | None = None,
    out: Tensor | None = None,
    states: Tensor | None = None,
    updates: Tensor | None = None,
) -> None:
    """From V or dO, and the state `given`. With no rows to write, it maps the segments."""
    mapping, reads = out is None and states is None, reverse or out is not None
    identity = mapping and not reverse
    blocks = cdiv(x.value, 128) + identity
    launch(
        _wy_scan,
        ((x.cuts.indices if mapping else x.segments) * x.heads * blocks,),
        tma_descriptor(x.q, 64, 128) if reads else None,
        tma_descriptor(x.k, 64, 128),
        tma_descriptor(values, 64, 64),
        tma_descriptor(x.matrices, 64, 64),
        vector_source(x.vectors),
        *(
            None if t is None else tma_descriptor(t, 64, n)
            for t, n in ((out, 64), (states, 128), (updates, 64))
        ),
        *map(state_operand, (given, carried, wanted, x.maps if identity else None)),
        x.vectors,
        group=x.group,
        blocks=blocks,
        height=x.value,
        STAGES=2 if reads and states is not None else 3,
        READS=reads,
        MAPPING=mapping,
        FORGETS=mapping and x.l2norm,
        REVERSE=reverse,
        **x.segment_arguments,
        num_warps=4,
        maxnreg=168,
    )
