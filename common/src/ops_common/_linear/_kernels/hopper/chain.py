"""`segments._chain` for bfloat16 inputs with K from 65 to 128.

Its steps are bound by latency. So the state stays in registers, and the next M is loaded during a
step. Three bfloat16 products keep 16 bits of each factor.
"""

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ops_common._kernels.hopper import allocate_tiles, transposed
from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import pointer_operand
from ops_common._kernels.releases import thread_barrier
from ops_common._kernels.tile import Rows, Value, open_rows, to_bfloat16, to_float32
from ops_common._linear._kernels.segments import SIZES, Packing, SplitPoints, link_at, segment_at
from ops_common._runtime.sizes import cdiv

_ROWS, _K = gl.constexpr(32), gl.constexpr(128)
# The state is transposed, so that the two warpgroups share M's columns.
_STATE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [8, 1], [16, 32, 16]))
_MATRIX = gl.constexpr(gl.BlockedLayout([1, 4], [1, 32], [8, 1], [1, 0]))


@gluon.jit
def _indices(COLUMNS: gl.constexpr, LAYOUT: gl.constexpr) -> Value:
    rows = gl.arange(0, _K, gl.SliceLayout(1, LAYOUT))
    return rows[:, None], gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _state_at(states: Rows, height: gl.tensor) -> Value:
    """The addresses of this program's rows, and their mask."""
    j, i = _indices(_ROWS, _STATE)
    i += gl.program_id(1) * _ROWS
    return states.base + i * states.stride + j, (i < height) & (j < states.width)


@gluon.jit
def _load_link(
    h_split: Value,
    transitions: Value,
    link: Value,
    head: Value,
    height: Value,
    REVERSE: gl.constexpr,
) -> Value:
    """A segment's N and M, or zeros if `height` is 0."""
    matrix = open_rows(transitions, link[1], head)
    i, j = _indices(_K, _MATRIX)
    inside = (height > 0) & (i < matrix.width) & (j < matrix.width)
    pointers, mask = _state_at(open_rows(h_split, link[0] if REVERSE else link[1], head), height)
    return gl.load(pointers, mask, 0.0), gl.load(
        matrix.base + (i * matrix.stride.to(gl.int32) + j), inside, 0.0
    )


@gluon.jit
def _store_parts(tiles: Value, x: gl.tensor) -> None:
    high = to_bfloat16(x)
    tiles[0].store(high)
    tiles[1].store(to_bfloat16(x - to_float32(high)))


@gluon.jit
def _allocate_parts(ROWS: gl.constexpr, TRANSPOSED: gl.constexpr) -> Value:
    """Two tiles, and the views that a product takes of them."""
    tiles = allocate_tiles(gl.bfloat16, 2, ROWS, _K)
    parts = tiles.index(0), tiles.index(1)
    return parts, (transposed(parts[0]), transposed(parts[1])) if TRANSPOSED else parts


@gluon.jit(do_not_specialize=[*SIZES, "every"])
def _chain(
    h_split: Value,
    transitions: Value,
    packing: Packing,
    length: gl.tensor,
    sequences: gl.tensor,
    span: gl.tensor,
    max_unsplit: gl.tensor,
    splits: gl.tensor,
    heads: gl.tensor,
    every: gl.tensor,
    height: gl.tensor,
    CHUNK: gl.constexpr,
    REVERSE: gl.constexpr,
) -> None:
    index, head = gl.program_id(0) // heads * every, gl.program_id(0) % heads
    second = segment_at(
        index, packing, length, sequences, span, max_unsplit, splits, CHUNK, AFTER_SPLIT=True
    )
    if ~second.exists | (second.earlier != 1) | (second.later == 0):
        return
    link = link_at(second, 0, REVERSE)
    pointers, mask = _state_at(open_rows(h_split, link[1] if REVERSE else link[0], head), height)
    state = gl.load(pointers, mask, 0.0)
    added, matrix = _load_link(h_split, transitions, link, head, height, REVERSE)
    matrices, left = _allocate_parts(_K, not REVERSE)
    right = _allocate_parts(_ROWS, True)[1]
    for step in tl.range(second.later, disable_licm=True):
        thread_barrier()
        _store_parts(matrices, matrix)
        _store_parts(right, state)
        fence_async_shared()
        thread_barrier()
        adding = warpgroup_mma(left[0], right[1], added, is_async=True)
        adding = warpgroup_mma(left[1], right[0], adding, is_async=True)
        adding = warpgroup_mma(left[0], right[0], adding, is_async=True)
        following = link_at(second, step + 1, REVERSE)
        rows = gl.where(step + 1 < second.later, height, 0)
        added, matrix = _load_link(h_split, transitions, following, head, rows, REVERSE)
        state, link = warpgroup_mma_wait(0, [adding]), link_at(second, step, REVERSE)
        pointers, mask = _state_at(
            open_rows(h_split, link[0] if REVERSE else link[1], head), height
        )
        gl.store(pointers, state, mask)


def chain(points: SplitPoints, h_split: Tensor, transitions: Tensor, reverse: bool) -> None:
    heads, rows = h_split.shape[1:3]
    count, every = points.chain_starts
    launch(
        _chain,
        (count * heads, cdiv(rows, _ROWS.value)),
        pointer_operand(h_split),
        pointer_operand(transitions),
        **points.arguments(heads),
        every=every,
        height=rows,
        REVERSE=reverse,
        num_warps=8,
    )
