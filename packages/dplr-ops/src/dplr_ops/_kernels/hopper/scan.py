"""The fused scan's loop and launch. One warpgroup runs `steps`, and a warp loads ahead of it."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from dplr_ops._kernels.hopper.steps import TILES, Chunk, V, finish_step, start_step
from dplr_ops._kernels.inverse import least_hard
from dplr_ops._kernels.operands import Operands
from ops_common._kernels.hopper import (
    ROWS,
    Pipeline,
    allocate_tiles,
    make_barriers,
    producer_acquire,
    tma_descriptor,
    tma_load_tile,
    wait_for_stage,
)
from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import pointer_operand
from ops_common._kernels.releases import thread_barrier
from ops_common._kernels.tile import Value, open_rows
from ops_common._linear._kernels.call import Scan
from ops_common._linear._kernels.hopper.mma_tile import ROW
from ops_common._linear._kernels.hopper.state_io import (
    first_state,
    keep_checkpoint,
    leave_state,
)
from ops_common._linear._kernels.segments import SIZES, Packing, Segment, segment_at
from ops_common._linear._kernels.state_io import Block, StateIO, is_idle, own_block, state_operand
from ops_common._runtime.sizes import cdiv


@gluon.jit
def _index(segment: Segment, step: gl.tensor, REVERSE: gl.constexpr) -> gl.tensor:
    return gl.cdiv(segment.stop - segment.start, ROWS) - 1 - step if REVERSE else step


@gluon.jit
def _produce(
    stages: Pipeline, sources: Value, segment: Segment, block: Block, REVERSE: gl.constexpr
) -> None:
    for step in range(gl.cdiv(segment.stop - segment.start, ROWS)):
        start = segment.start + _index(segment, step, REVERSE) * ROWS
        stage = producer_acquire(stages, step)
        full = stages.full.index(stage)
        mbarrier.expect(full, len(sources) * sources[0].block_type.nbytes)
        for i in gl.static_range(len(sources)):
            tile, column = stages.slots.index(stage * TILES + i), block.row if i == V else 0
            tma_load_tile(
                sources[i], full, tile, segment.batch, block.head, start, segment.stop, column
            )


@gluon.jit
def _request(
    kinds: Value, segment: Segment, block: Block, step: gl.tensor, REVERSE: gl.constexpr
) -> Value:
    """A step's kind of chunk, total decay and first w."""
    hard, totals, w_rows, heads, key = kinds
    index = _index(segment, step, REVERSE)
    start, item = segment.start + index * ROWS, (segment.slot + index) * heads + block.head
    exists, channels = (index >= 0) & (start < segment.stop), gl.arange(0, ROWS, ROW)
    total = gl.load(totals + item.to(gl.int64) * key + channels, exists & (channels < key), 0.0)
    first_w = total
    if not REVERSE:
        rows = open_rows(w_rows, segment.batch, block.head)
        first_w = gl.load(
            rows.base + start * rows.stride + channels, exists & (channels < key), 0.0
        )
    return gl.load(hard + item, exists, 0), total, first_w


@gluon.jit
def _consume(
    stages: Pipeline,
    tensors: Value,
    state_io: StateIO,
    segment: Segment,
    block: Block,
    scale: gl.tensor,
    DECAY: gl.constexpr,
    REVERSE: gl.constexpr,
) -> None:
    scores, scored, outputs, kinds = tensors
    FIRST_PASS: gl.constexpr = outputs[0] is None
    hard_steps = 0
    flag, total, first_w = _request(kinds, segment, block, hard_steps, REVERSE)
    state = first_state(state_io, segment, block, 64, FIRST_PASS, REVERSE)
    for step in tl.range(gl.cdiv(segment.stop - segment.start, ROWS), disable_licm=True):
        index = _index(segment, step, REVERSE)
        x = Chunk(
            segment.batch, block.head, block.row, segment.slot + index,
            segment.start + index * ROWS, segment.stop, wait_for_stage(stages, step),
            (step & 1) * TILES, flag >= least_hard(REVERSE), total, first_w,
        )  # fmt: skip
        left = start_step(x, (scores, scored), scale, not FIRST_PASS, DECAY, REVERSE)
        # By now the last step's stores have read the other tiles.
        tma.store_wait(0)
        thread_barrier()
        mbarrier.arrive(stages.empty.index(step + 1 & 1), pred=step > 0)
        flag, total, first_w = _request(kinds, segment, block, step + 1, REVERSE)
        stored = scored, hard_steps & 1
        state = finish_step(state, x, left, stored, outputs, kinds[4], scale, DECAY, REVERSE)
        keep_checkpoint(state, state_io, block, x.slot)
        hard_steps += x.hard.to(gl.int32)
    leave_state(state, state_io, segment, block, FIRST_PASS, REVERSE)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=[*SIZES, "blocks", "key"])
def _dplr_scan(
    w: Value,
    k: Value,
    a: Value,
    b: Value,
    inverses: Value,
    v: Value,
    q: Value,
    ak: Value,
    qb: Value,
    qk: Value,
    out: Value,
    states: Value,
    updates: Value,
    state_io: StateIO,
    totals: gl.tensor,
    hard: gl.tensor,
    scale: gl.float32,
    packing: Packing,
    length: gl.tensor,
    sequences: gl.tensor,
    span: gl.tensor,
    max_unsplit: gl.tensor,
    splits: gl.tensor,
    heads: gl.tensor,
    blocks: gl.tensor,
    height: gl.tensor,
    key: gl.tensor,
    w_rows: Value,
    CHUNK: gl.constexpr,
    DECAY: gl.constexpr,
    REVERSE: gl.constexpr,
) -> None:
    FIRST_PASS: gl.constexpr = out is None
    # Triton 3.6 loses a parameter's nested constexprs at a branch, so make them values first.
    state_io = StateIO(*state_io)
    block = own_block(heads, blocks, height, ROWS)
    segment = segment_at(
        block.index, packing, length, sequences, span, max_unsplit, splits, CHUNK,
        BEFORE_SPLIT=FIRST_PASS and not REVERSE, AFTER_SPLIT=FIRST_PASS and REVERSE,
    )  # fmt: skip
    if is_idle(segment, block):
        return
    sources = (w, k, a, b, inverses, v) if FIRST_PASS else (w, k, a, b, inverses, v, q)
    tiles = allocate_tiles(gl.bfloat16, 2 * TILES, CHUNK, CHUNK)
    stages, scored = Pipeline(tiles, make_barriers(2, 1), make_barriers(2, 1)), make_barriers(1, 1)
    kinds = hard, totals, w_rows, heads, key
    tensors = (ak, qb, qk), scored.index(0), (out, states, updates), kinds
    gl.warp_specialize(
        [
            (_consume, (stages, tensors, state_io, segment, block, scale, DECAY, REVERSE)),
            (_produce, (stages, sources, segment, block, REVERSE)),
        ],
        [1],
        [24],
    )


def launch_scan(x: Operands, scan: Scan) -> None:
    (qk, qb, ak), (q, k, a, b) = x.scores, (x.q, x.k, x.a, x.b)
    if scan.reverse:
        q, k, a, b, ak, qb = k, q, b, a, qb, ak
    inputs = x.w, k, a, b, x.saved.inverses, scan.values, q, ak, qb, qk
    blocks = cdiv(x.value, 64) + scan.finds_transitions
    launch(
        _dplr_scan,
        (x.segments(scan) * x.heads * blocks,),
        *(tma_descriptor(t, 64, 64) for t in (*inputs, scan.out, scan.states, scan.updates)),
        x.state_io(scan, state_operand),
        x.saved.totals,
        x.saved.hard,
        x.p.scale,
        blocks=blocks,
        height=x.value,
        key=x.key,
        w_rows=pointer_operand(x.w),
        DECAY=x.p.decay,
        REVERSE=scan.reverse,
        **x.segment_arguments,
        num_warps=4,
        maxnreg=128,
    )
