"""The fused scan's loop and launch for keys of 65 to 128. It runs `wide_steps`.

A program has 128 values and an SM to itself. Its steps request their successors' tiles.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from dplr_ops._kernels.hopper.by_channel import indices
from dplr_ops._kernels.hopper.wide_steps import (
    WIDTH,
    Stage,
    Workspace,
    finish_step,
    keep_state,
    start_step,
)
from dplr_ops._kernels.inverse import least_hard
from dplr_ops._kernels.operands import Operands
from ops_common._kernels.hopper import (
    ROWS,
    Tokens,
    allocate_tiles,
    allocate_vector,
    make_barriers,
    store_shared,
    tma_descriptor,
    tma_load_tile,
)
from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import pointer_operand
from ops_common._kernels.releases import thread_barrier
from ops_common._kernels.tile import Value
from ops_common._linear._kernels.call import Scan
from ops_common._linear._kernels.hopper.mma_tile import allocate
from ops_common._linear._kernels.hopper.state_io import first_state, keep_checkpoint, leave_state
from ops_common._linear._kernels.segments import SIZES, Packing, Segment, segment_at
from ops_common._linear._kernels.state_io import Block, StateIO, is_idle, own_block, state_operand
from ops_common._runtime.sizes import cdiv

# Places in a `Stage`, and the number of its wide tiles.
_V, _Q, _TILES = map(gl.constexpr, (4, 5, 6))


@gluon.jit
def _stage(tiles: Value, inverses: Value, step: Value) -> Stage:
    own: Value = ()
    for i in gl.static_range(_TILES):
        own += (tiles.index((step & 1) * _TILES + i),)
    own += (inverses.index(step & 1),)
    return Stage(*own)


@gluon.jit
def _chunk(segment: Segment, block: Block, step: Value, REVERSE: gl.constexpr) -> Value:
    """A step's slot and tokens."""
    index = gl.cdiv(segment.stop - segment.start, ROWS) - 1 - step if REVERSE else step
    start = segment.start + index * ROWS
    return segment.slot + index, Tokens(segment.batch, block.head, start, segment.stop)


@gluon.jit
def _request(
    sources: Stage, x: Stage, full: Value, at: Tokens, column: gl.tensor, READS: gl.constexpr
) -> None:
    COUNT: gl.constexpr = _TILES if READS else _TILES - 1
    mbarrier.expect(full, COUNT * sources.w.block_type.nbytes + sources.inverse.block_type.nbytes)
    for i in gl.static_range(len(sources)):
        if READS or i != _Q:
            first = column if i == _V else 0
            tma_load_tile(sources[i], full, x[i], at.batch, at.head, at.start, at.stop, first)


@gluon.jit
def _workspace() -> Workspace:
    i, j = indices(ROWS)
    earlier = allocate(gl.bfloat16)
    store_shared(earlier, gl.where(i > j, 1.0, 0.0))
    factors = allocate_vector(WIDTH), allocate_vector(WIDTH), allocate_vector(WIDTH)
    return Workspace(earlier, allocate(gl.bfloat16), factors)


@gluon.jit(do_not_specialize=[*SIZES, "blocks", "key"])
def _dplr_wide_scan(
    w: Value,
    k: Value,
    a: Value,
    b: Value,
    v: Value,
    q: Value,
    inverses: Value,
    out: Value,
    states: Value,
    updates: Value,
    scores: Value,
    state_io: StateIO,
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
    CHUNK: gl.constexpr,
    DECAY: gl.constexpr,
    REVERSE: gl.constexpr,
) -> None:
    FIRST_PASS: gl.constexpr = out is None
    READS: gl.constexpr = not FIRST_PASS
    # Triton 3.6 loses a parameter's nested constexprs at a branch, so make them values first.
    state_io, block = StateIO(*state_io), own_block(heads, blocks, height, WIDTH)
    segment = segment_at(
        block.index, packing, length, sequences, span, max_unsplit, splits, CHUNK,
        BEFORE_SPLIT=FIRST_PASS and not REVERSE, AFTER_SPLIT=FIRST_PASS and REVERSE,
    )  # fmt: skip
    if is_idle(segment, block):
        return
    tiles = allocate_tiles(gl.bfloat16, 2 * _TILES, CHUNK, WIDTH)
    packed, full = allocate_tiles(gl.bfloat16, 2, CHUNK, CHUNK), make_barriers(2, 1)
    sources, room = Stage(w, k, a, b, v, q, inverses), _workspace()
    steps = gl.cdiv(segment.stop - segment.start, CHUNK)
    slot, at = _chunk(segment, block, 0 * steps, REVERSE)
    if steps > 0:
        _request(sources, _stage(tiles, packed, 0), full.index(0), at, block.row, READS)
    kind = gl.load(hard + slot * heads + block.head, steps > 0, 0)
    state = first_state(state_io, segment, block, WIDTH, FIRST_PASS, REVERSE)
    for step in tl.range(steps, disable_licm=True):
        x, free = _stage(tiles, packed, step), _stage(tiles, packed, step + 1)
        is_hard = kind >= least_hard(REVERSE)
        slot, at = _chunk(segment, block, step, REVERSE)
        next_slot, following = _chunk(segment, block, step + 1, REVERSE)
        kind = gl.load(hard + next_slot * heads + block.head, step + 1 < steps, 0)
        if states is not None:
            keep_state(states, free, state, (slot, block.head, block.row), key)
        mbarrier.wait(full.index(step & 1), step >> 1 & 1)
        low = start_step(x, room, at.stop - at.start, is_hard, scale, READS, DECAY, REVERSE)
        tma.store_wait(0)
        fence_async_shared()
        thread_barrier()
        if step + 1 < steps:
            _request(sources, free, full.index(step + 1 & 1), following, block.row, READS)
        state = finish_step(
            state, x, room, low, at, block.row, is_hard, scores, (out, updates), scale, REVERSE
        )
        keep_checkpoint(state, state_io, block, slot)
    leave_state(state, state_io, segment, block, FIRST_PASS, REVERSE)
    tma.store_wait(0)
    tiles._keep_alive()
    full._keep_alive()


def launch_scan(x: Operands, scan: Scan) -> None:
    (qk, qb, ak), (q, k, a, b) = x.scores, (x.q, x.k, x.a, x.b)
    if scan.reverse:
        q, k, a, b, ak, qb = k, q, b, a, qb, ak
    blocks = cdiv(x.value, 128) + scan.finds_transitions
    launch(
        _dplr_wide_scan,
        (x.segments(scan) * x.heads * blocks,),
        *(tma_descriptor(t, 64, 128) for t in (x.w, k, a, b, scan.values, q)),
        tma_descriptor(x.saved.inverses, 64, 64),
        *(tma_descriptor(t, 64, 128) for t in (scan.out, scan.states, scan.updates)),
        tuple(map(pointer_operand, (ak, qb, qk))),
        x.state_io(scan, state_operand),
        x.saved.hard,
        x.p.scale,
        blocks=blocks,
        height=x.value,
        key=x.key,
        DECAY=x.p.decay,
        REVERSE=scan.reverse,
        **x.segment_arguments,
        num_warps=8,
    )
