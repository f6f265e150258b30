"""The loads and stores of the plain `state_io`, with 64 values for each warpgroup.

With up to 128 keys the state lies as `[V, K]`, and with up to 64 as `[K, V]`.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ops_common._kernels.hopper import ROWS
from ops_common._kernels.tile import Value
from ops_common._linear._kernels.segments import Segment
from ops_common._linear._kernels.state_io import (
    Block,
    StateIO,
    far_apart,
    slot_to_read,
    slot_to_write,
)


@gluon.constexpr_function
def _layout(key: int, warps: int) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, key, 16])


@gluon.jit
def _indices(row: gl.tensor, K: gl.constexpr) -> Value:
    """Each entry's value and key."""
    LAYOUT: gl.constexpr = _layout(K, gl.num_warps())
    down = gl.arange(0, 16 * gl.num_warps(), gl.SliceLayout(1, LAYOUT))[:, None]
    across = gl.arange(0, K, gl.SliceLayout(0, LAYOUT))[None, :]
    return (row + down, across) if K > ROWS else (row + across, down)


@gluon.jit
def _addresses(
    states: Value, index: gl.tensor, head: gl.tensor, row: gl.tensor, K: gl.constexpr
) -> Value:
    """In a `state_operand`, and their mask."""
    base, per_index, per_head, per_row, per_column, height, width = states
    base += index.to(gl.int64) * per_index + head.to(gl.int64) * per_head
    rows, columns = _indices(row, K)
    return base + rows * per_row + columns * per_column, (rows < height) & (columns < width)


@gluon.jit
def _load(states: Value, index: gl.tensor, block: Block, K: gl.constexpr) -> gl.tensor:
    pointers, inside = _addresses(states, index, block.head, block.row, K)
    return gl.load(pointers, mask=inside, other=0).to(gl.float32)


@gluon.jit
def _store(states: Value, index: gl.tensor, head: gl.tensor, row: gl.tensor, x: gl.tensor) -> None:
    pointers, inside = _addresses(states, index, head, row, x.shape[1])
    gl.store(pointers, x, mask=inside)


@gluon.jit
def first_state(
    state_io: StateIO,
    segment: Segment,
    block: Block,
    K: gl.constexpr,
    FIRST_PASS: gl.constexpr,
    REVERSE: gl.constexpr,
) -> gl.tensor:
    state = gl.zeros([16 * gl.num_warps(), K], gl.float32, _layout(K, gl.num_warps()))
    if (segment.later if REVERSE else segment.earlier) == 0:
        if state_io.pool_slots is not None:
            slot = slot_to_read(state_io, segment)
            if slot >= 0:
                state = _load(far_apart(state_io.h_in), slot, block, K)
        elif state_io.h_in is not None:
            state = _load(state_io.h_in, segment.sequence, block, K)
    elif not FIRST_PASS:
        state = _load(
            state_io.h_split, segment.end_point if REVERSE else segment.start_point, block, K
        )
    elif not REVERSE:
        rows, columns = _indices(block.identity_row, K)
        state = (rows == columns).to(gl.float32)
    return state


@gluon.jit
def keep_checkpoint(state: gl.tensor, state_io: StateIO, block: Block, slot: gl.tensor) -> None:
    if state_io.checkpoints is not None:
        index = gl.load(state_io.checkpoint_rows + slot)
        if index >= 0:
            _store(state_io.checkpoints, index, block.head, block.row, state)


@gluon.jit
def _leave_in_pool(state: gl.tensor, state_io: StateIO, segment: Segment, block: Block) -> None:
    slot = slot_to_write(state_io, segment)
    if segment.earlier > 0:
        _store(state_io.h_split, segment.start_point, block.head, block.row, state)
    elif slot >= 0:
        _store(far_apart(state_io.h_out), slot, block.head, block.row, state)


@gluon.jit
def leave_state(
    state: gl.tensor,
    state_io: StateIO,
    segment: Segment,
    block: Block,
    FIRST_PASS: gl.constexpr,
    REVERSE: gl.constexpr,
) -> None:
    if state_io.h_out is not None:
        if (segment.earlier if REVERSE else segment.later) == 0:
            if state_io.pool_slots is None:
                _store(state_io.h_out, segment.sequence, block.head, block.row, state)
            else:
                _leave_in_pool(state, state_io, segment, block)
    elif FIRST_PASS and REVERSE:
        _store(state_io.h_split, segment.start_point, block.head, block.row, state)
    elif FIRST_PASS:
        if block.identity_row < 0:
            _store(state_io.h_split, segment.end_point, block.head, block.row, state)
        else:
            _store(state_io.transitions, segment.end_point, block.head, block.identity_row, state)
