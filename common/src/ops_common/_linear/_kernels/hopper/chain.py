"""`segments._chain` for 16-bit inputs with keys of up to 128.

Its steps are bound by latency. So the state stays in registers, and each warp loads its columns of
the next M straight into an operand's layout. Three bfloat16 products keep 16 bits of each factor.
"""

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import pointer_operand
from ops_common._kernels.tile import Rows, Value, open_rows, to_bfloat16, to_float32
from ops_common._linear._kernels.segments import SIZES, Packing, SplitPoints, link_at, segment_at
from ops_common._runtime.sizes import cdiv

_ROWS, _K = gl.constexpr(16), gl.constexpr(128)
_STATE = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [1, 8], [16, 8]))
_LEFT, _RIGHT = (gl.constexpr(gl.DotOperandLayout(i, _STATE.value, 2)) for i in range(2))


@gluon.jit
def _indices(ROWS: gl.constexpr, LAYOUT: gl.constexpr) -> Value:
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    return rows[:, None], gl.arange(0, _K, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _state_at(states: Rows) -> Value:
    """The addresses of this program's rows, and their mask."""
    i, j = _indices(_ROWS, _STATE)
    return states.base + (gl.program_id(1) * _ROWS + i) * states.stride + j, j < states.width


@gluon.jit
def _load_link(
    h_split: Value, transitions: Value, link: Value, head: Value, real: Value, REVERSE: gl.constexpr
) -> Value:
    """A segment's N and M."""
    matrix = open_rows(transitions, link[1], head)
    i, j = _indices(_K, _RIGHT)
    offsets = j * matrix.stride + i if REVERSE else i * matrix.stride + j
    inside = real & (i < matrix.width) & (j < matrix.width)
    pointers, mask = _state_at(open_rows(h_split, link[0] if REVERSE else link[1], head))
    return gl.load(pointers, real & mask, 0.0), gl.load(matrix.base + offsets, inside, 0.0)


@gluon.jit
def _parts(x: gl.tensor) -> Value:
    high = to_bfloat16(x)
    return high, to_bfloat16(x - to_float32(high))


@gluon.jit(do_not_specialize=SIZES)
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
    CHUNK: gl.constexpr,
    REVERSE: gl.constexpr,
) -> None:
    index, head = gl.program_id(0) // heads, gl.program_id(0) % heads
    second = segment_at(
        index, packing, length, sequences, span, max_unsplit, splits, CHUNK, AFTER_SPLIT=True
    )
    if ~second.exists | (second.earlier != 1) | (second.later == 0):
        return
    link = link_at(second, 0, REVERSE)
    pointers, mask = _state_at(open_rows(h_split, link[1] if REVERSE else link[0], head))
    state = gl.load(pointers, mask, 0.0)
    added, matrix = _load_link(h_split, transitions, link, head, second.exists, REVERSE)
    for step in tl.range(second.later, disable_licm=True):
        right, total, link = _parts(matrix), added, link_at(second, step, REVERSE)
        following, real = link_at(second, step + 1, REVERSE), step + 1 < second.later
        added, matrix = _load_link(h_split, transitions, following, head, real, REVERSE)
        high, low = _parts(state)
        high, low = gl.convert_layout(high, _LEFT), gl.convert_layout(low, _LEFT)
        small = mma_v2(low, right[0], mma_v2(high, right[1], gl.zeros_like(total)))
        state = mma_v2(high, right[0], total) + small
        pointers, mask = _state_at(open_rows(h_split, link[0] if REVERSE else link[1], head))
        gl.store(pointers, state, mask)


def chain(points: SplitPoints, h_split: Tensor, transitions: Tensor, reverse: bool) -> None:
    heads, rows = h_split.shape[1:3]
    launch(
        _chain,
        (points.first_pass_segments * heads, cdiv(rows, _ROWS.value)),
        pointer_operand(h_split),
        pointer_operand(transitions),
        **points.arguments(heads),
        REVERSE=reverse,
        num_warps=8,
    )
