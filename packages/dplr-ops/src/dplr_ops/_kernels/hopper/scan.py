"""The fused scan's program, but for its step: a warpgroup, which loads one chunk ahead."""

from typing import Any

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from dplr_ops._kernels.hopper.steps import TILES, Chunk, V, finish_step, start_step
from dplr_ops._kernels.inverse import least_hard
from dplr_ops._kernels.operands import Direction, Operands
from ops_common._kernels.hopper import ROWS, TILE, copy_in, make_barriers, tma_descriptor
from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import pointer_operand
from ops_common._kernels.releases import thread_barrier
from ops_common._kernels.tile import Value, open_rows
from ops_common._linear._kernels.hopper.mma_tile import ROW
from ops_common._linear._kernels.hopper.state_io import first_state, leave_state
from ops_common._linear._kernels.segments import SIZES, Segment, segment_at
from ops_common._linear._kernels.state_io import Block, is_idle, own_block, state_operand
from ops_common._runtime.sizes import cdiv


@gluon.jit
def _index(segment: Segment, step: gl.tensor, REVERSE: gl.constexpr) -> gl.tensor:
    return gl.cdiv(segment.stop - segment.start, ROWS) - 1 - step if REVERSE else step


@gluon.jit
def _request(
    sources: Value,
    pipeline: Value,
    verdicts: Value,
    segment: Segment,
    block: Block,
    step: gl.tensor,
    REVERSE: gl.constexpr,
) -> Value:
    """Start loading a step's tiles, and return its chunk's verdict, total decay and first w."""
    tiles, barriers = pipeline
    hard, totals, w_rows, heads, key = verdicts
    index, full = _index(segment, step, REVERSE), barriers.index(step & 1)
    start, item = segment.start + index * ROWS, (segment.slot + index) * heads + block.head
    wanted = (index >= 0) & (start < segment.stop)
    if wanted:
        mbarrier.expect(full, len(sources) * sources[0].block_type.nbytes)
        for i in gl.static_range(len(sources)):
            tile, column = tiles.index((step & 1) * TILES + i), block.row if i == V else 0
            copy_in(sources[i], full, tile, segment.batch, block.head, start, segment.stop, column)
    channels = gl.arange(0, ROWS, ROW)
    total = gl.load(totals + item.to(gl.int64) * key + channels, wanted & (channels < key), 0.0)
    first_w = total
    if not REVERSE:
        rows = open_rows(w_rows, segment.batch, block.head)
        first_w = gl.load(
            rows.base + start * rows.stride + channels, wanted & (channels < key), 0.0
        )
    return gl.load(hard + item, wanted, 0), total, first_w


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
    given: Value,
    carried: Value,
    wanted: Value,
    maps: Value,
    totals: gl.tensor,
    hard: gl.tensor,
    scale: gl.float32,
    offsets: Value,
    bounds: Value,
    length: gl.tensor,
    sequences: gl.tensor,
    span: gl.tensor,
    uncut: gl.tensor,
    cuts: gl.tensor,
    heads: gl.tensor,
    blocks: gl.tensor,
    height: gl.tensor,
    key: gl.tensor,
    w_rows: Value,
    CHUNK: gl.constexpr,
    DECAY: gl.constexpr,
    REVERSE: gl.constexpr,
) -> None:
    MAPPING: gl.constexpr = out is None
    block = own_block(heads, blocks, height, ROWS)
    segment = segment_at(
        block.index, offsets, bounds, length, sequences, span, uncut, cuts, CHUNK,
        BEFORE_CUT=MAPPING and not REVERSE, AFTER_CUT=MAPPING and REVERSE,
    )  # fmt: skip
    if is_idle(segment, block):
        return
    sources = (w, k, a, b, inverses, v) if MAPPING else (w, k, a, b, inverses, v, q)
    tiles = gl.allocate_shared_memory(gl.bfloat16, [2 * TILES, CHUNK, CHUNK], TILE)
    barriers = make_barriers(3, 1)
    pipeline, scored, ends = (tiles, barriers), barriers.index(2), (given, carried, wanted, maps)
    verdicts, hard_steps = (hard, totals, w_rows, heads, key), 0
    flag, total, first_w = _request(
        sources, pipeline, verdicts, segment, block, hard_steps, REVERSE
    )
    state = first_state(ends, segment, block, 64, MAPPING, REVERSE)

    for step in tl.range(gl.cdiv(segment.stop - segment.start, CHUNK), disable_licm=True):
        index, first = _index(segment, step, REVERSE), (step & 1) * TILES
        x = Chunk(
            segment.batch, block.head, block.row, segment.slot + index,
            segment.start + index * CHUNK, segment.stop, tiles, first,
            flag >= least_hard(REVERSE), total, first_w,
        )  # fmt: skip
        mbarrier.wait(barriers.index(step & 1), step >> 1 & 1)
        left = start_step(x, ((ak, qb, qk), scored), scale, not MAPPING, DECAY, REVERSE)
        # By now the last step's stores have read the other tiles.
        tma.store_wait(0)
        thread_barrier()
        flag, total, first_w = _request(
            sources, pipeline, verdicts, segment, block, step + 1, REVERSE
        )
        stored, outputs = (scored, hard_steps & 1), (out, states, updates)
        state = finish_step(state, x, left, stored, outputs, key, scale, DECAY, REVERSE)
        hard_steps += x.hard.to(gl.int32)
    leave_state(state, ends, segment, block, MAPPING, REVERSE)
    tma.store_wait(0)
    tiles._keep_alive()


def scan(x: Operands, way: Direction, segments: int, identity: bool, outputs: list[Any]) -> None:
    """`outputs` are the rows to write, the chunks' states and updates, and the last state."""
    (qk, qb, ak), (q, k, a, b) = x.scores, (x.q, x.k, x.a, x.b)
    if way.reverse:
        q, k, a, b, ak, qb = k, q, b, a, qb, ak
    tiled = x.w, k, a, b, x.saved.inverses, way.values, q, ak, qb, qk, *outputs[:3]
    blocks = cdiv(x.value, 64) + identity
    launch(
        _dplr_scan,
        (segments * x.heads * blocks,),
        *(None if t is None else tma_descriptor(t, 64, 64) for t in tiled),
        *map(
            state_operand, (way.given, way.carried, outputs[3], x.saved.maps if identity else None)
        ),
        x.saved.totals,
        x.saved.hard,
        x.shared["scale"],
        blocks=blocks,
        height=x.value,
        key=x.key,
        w_rows=pointer_operand(x.w),
        DECAY=x.shared["DECAY"],
        REVERSE=way.reverse,
        **x.segment_arguments,
        num_warps=4,
    )
