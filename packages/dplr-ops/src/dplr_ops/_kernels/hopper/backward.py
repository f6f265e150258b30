"""The reverse scan and the gradients of mild chunks in one kernel, for heads of up to 64.

One warpgroup runs `steps` a chunk ahead. It leaves the decayed factors, Z and Ĥ in shared memory
for two more, which run `mild_gradients`. Only a hard chunk's H and Z go to global memory, for
`hard_gradients`.
"""

import functools
from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from dplr_ops._kernels.hopper.hard_gradients import hard_gradients
from dplr_ops._kernels.hopper.mild_gradients import (
    STAGE,
    Shared,
    Step,
    for_readers,
    for_writers,
    store_weights,
)
from dplr_ops._kernels.hopper.scan import launch_scan
from dplr_ops._kernels.hopper.steps import SCORES, TILES, Chunk, finish_step, start_step
from dplr_ops._kernels.operands import Factors, Operands
from ops_common._kernels.hopper import (
    ROWS,
    Pipeline,
    Tokens,
    allocate_tiles,
    consumer_release,
    make_barriers,
    producer_acquire,
    producer_commit,
    slot_and_phase,
    tma_descriptor,
    tma_load_tile,
    wait_for_stage,
)
from ops_common._kernels.launcher import launch
from ops_common._kernels.releases import thread_barrier
from ops_common._kernels.tile import Value
from ops_common._linear._kernels.call import Scan
from ops_common._linear._kernels.hopper.mma_tile import ROW, allocate
from ops_common._linear._kernels.hopper.state_io import first_state, leave_state
from ops_common._linear._kernels.segments import SIZES, Packing, segment_at
from ops_common._linear._kernels.state_io import StateIO, own_block, state_operand


class Work(NamedTuple):
    """The chunks that a program scans, from the last."""

    batch: gl.tensor
    head: gl.tensor
    slot: gl.tensor
    start: gl.tensor
    stop: gl.tensor
    count: gl.tensor
    heads: gl.tensor
    key: gl.tensor
    hard: gl.tensor
    totals: gl.tensor


@gluon.jit
def _tokens(at: Work, step: gl.tensor) -> Tokens:
    return Tokens(at.batch, at.head, at.start - step * ROWS, at.stop)


@gluon.jit
def _is_hard(at: Work, step: gl.tensor) -> gl.tensor:
    return gl.load(at.hard + (at.slot - step) * at.heads + at.head, step < at.count, 0) != 0


@gluon.jit
def _total(at: Work, step: gl.tensor) -> gl.tensor:
    item, channels = (at.slot - step) * at.heads + at.head, gl.arange(0, ROWS, ROW)
    inside = (step < at.count) & (channels < at.key)
    return gl.load(at.totals + item.to(gl.int64) * at.key + channels, inside, 0.0)


@gluon.jit
def _produce(stages: Pipeline, scanned: Value, scores: Value, saved: Value, at: Work) -> None:
    """After the scan's tiles, a hard chunk has its `scores` and a mild one V, U and S."""
    for step in range(at.count):
        is_hard, start = _is_hard(at, step), at.start - step * ROWS
        stage = producer_acquire(stages, step)
        full, first = stages.full.index(stage), stage * STAGE
        mbarrier.expect(full, (TILES + 3) * saved[0].block_type.nbytes)
        for i in gl.static_range(TILES):
            tile = stages.slots.index(first + i)
            tma_load_tile(scanned[i], full, tile, at.batch, at.head, start, at.stop)
        for i in gl.static_range(3):
            tile = stages.slots.index(first + SCORES + i)
            if is_hard:
                tma_load_tile(scores[i], full, tile, at.batch, at.head, start, at.stop)
            elif i < 2:
                tma_load_tile(saved[i], full, tile, at.batch, at.head, start, at.stop)
            else:
                tma_load_tile(saved[i], full, tile, at.slot - step, at.head, 0, at.key)


@gluon.jit
def _scan(
    stages: Pipeline,
    scanned: Value,
    outputs: Value,
    states: Value,
    at: Work,
    scale: gl.tensor,
    DECAY: gl.constexpr,
) -> None:
    state_io, segment, block = states
    spare = allocate(gl.bfloat16)
    if segment.exists:
        is_hard, total = _is_hard(at, 0), _total(at, 0)
        state = first_state(state_io, segment, block, ROWS, FIRST_PASS=False, REVERSE=True)
        for step in tl.range(at.count, disable_licm=True):
            stage = slot_and_phase(stages, step)[0]
            x = Chunk(
                at.batch, at.head, 0, at.slot - step, at.start - step * ROWS, at.stop,
                wait_for_stage(stages, step), stage * STAGE, is_hard, total, total,
            )  # fmt: skip
            is_hard, total = _is_hard(at, step + 1), _total(at, step + 1)
            left = start_step(x, None, scale, True, DECAY, REVERSE=True)
            tma.store_wait(0)
            thread_barrier()
            state = finish_step(state, x, left, None, outputs, at.key, scale, DECAY, True, spare)
            if x.hard:
                tma.store_wait(0)
            producer_commit(scanned.index(stage))
        leave_state(state, state_io, segment, block, FIRST_PASS=False, REVERSE=True)
        tma.store_wait(0)
    spare._keep_alive()


@gluon.jit
def _differentiate(
    stages: Pipeline,
    scanned: Value,
    shared: Shared,
    grads: Factors,
    at: Work,
    scale: gl.tensor,
    WRITERS: gl.constexpr,
    DECAY: gl.constexpr,
) -> None:
    mild_steps = 0
    for step in tl.range(at.count, disable_licm=True):
        is_hard, total = _is_hard(at, step), _total(at, step)
        stage, phase = slot_and_phase(stages, step)
        mbarrier.wait(scanned.index(stage), phase)
        if ~is_hard:
            tiles = wait_for_stage(stages, step)
            x = Step(tiles, stage * STAGE, _tokens(at, step), total, mild_steps & 1)
            if WRITERS:
                for_writers(x, shared, grads, DECAY)
            else:
                for_readers(x, shared, grads, scale, DECAY)
            tma.store_wait(0)
            mild_steps += 1
        consumer_release(stages, step)


@gluon.jit(do_not_specialize=[*SIZES, "key"])
def _dplr_backward(
    w: Value,
    q: Value,
    b: Value,
    a: Value,
    inverses: Value,
    d_out: Value,
    k: Value,
    v: Value,
    u: Value,
    states: Value,
    qb: Value,
    ak: Value,
    qk: Value,
    dv: Value,
    d_states: Value,
    z: Value,
    dq: Value,
    dk: Value,
    da: Value,
    db: Value,
    dw: Value,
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
    height: gl.tensor,
    key: gl.tensor,
    CHUNK: gl.constexpr,
    DECAY: gl.constexpr,
) -> None:
    # Triton 3.6 loses a parameter's nested constexprs at a branch, so make them values first.
    state_io, block = StateIO(*state_io), own_block(heads, 1, height, ROWS)
    segment = segment_at(block.index, packing, length, sequences, span, max_unsplit, splits, CHUNK)
    count = gl.where(segment.exists, gl.cdiv(segment.stop - segment.start, CHUNK), 0)
    slot, start = segment.slot + count - 1, segment.start + (count - 1) * CHUNK
    at = Work(segment.batch, block.head, slot, start, segment.stop, count, heads, key, hard, totals)

    tiles = allocate_tiles(gl.bfloat16, 2 * STAGE, CHUNK, CHUNK)
    stages, scanned = Pipeline(tiles, make_barriers(2, 1), make_barriers(2, 2)), make_barriers(2, 1)
    pairs = Pipeline(
        allocate_tiles(gl.bfloat16, 4, CHUNK, CHUNK), make_barriers(1, 2), make_barriers(1, 2)
    )
    shared = Shared(pairs, store_weights(), make_barriers(1, 1))
    outputs, grads = (dv, d_states, z), Factors(dq, dk, da, db, dw)
    gl.warp_specialize(
        [
            (_scan, (stages, scanned, outputs, (state_io, segment, block), at, scale, DECAY)),
            (_differentiate, (stages, scanned, shared, grads, at, scale, 1, DECAY)),
            (_differentiate, (stages, scanned, shared, grads, at, scale, 0, DECAY)),
            (
                _produce,
                (stages, (w, q, b, a, inverses, d_out, k), (qb, ak, qk), (v, u, states), at),
            ),
        ],
        [4, 4, 1],
        [136, 144, 24],
    )


def _launch_scan(x: Operands, scan: Scan, grads: Factors) -> None:
    if scan.first_pass:
        launch_scan(x, scan)
        return
    saved = x.saved
    scanned = x.w, x.q, x.b, x.a, saved.inverses, scan.values, x.k
    others = x.v, saved.updates, saved.states, x.scores.qb, x.scores.ak, x.scores.qk
    outputs = scan.out, scan.states, scan.updates, *grads
    launch(
        _dplr_backward,
        (x.segments(scan) * x.heads,),
        *(tma_descriptor(t, 64, 64) for t in (*scanned, *others, *outputs)),
        x.state_io(scan, state_operand),
        saved.totals,
        saved.hard,
        x.p.scale,
        height=x.value,
        key=x.key,
        DECAY=x.p.decay,
        **x.segment_arguments,
        num_warps=4,
        maxnreg=128,
    )


def backward(x: Operands, reverse: Scan, grads: Factors) -> None:
    x.scan_segments(functools.partial(_launch_scan, grads=grads), reverse)
    hard_gradients(x, reverse, grads)
