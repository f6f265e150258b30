"""Loading and storing states: the caller's, in either layout, and those at split points.

A scan's program holds `VALUES` rows of a `[V, K]` state, or in `REVERSE`, of its gradient. The
forward's `FIRST_PASS` has extra programs, which scan the identity matrix to find M. Their rows are
numbered on past V, so the values that they load are zero.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ops_common._kernels.tile import Value, load_tile, open_rows, store_tile
from ops_common._linear._kernels.segments import Segment


def values_first(state: Tensor | None, state_v_first: bool) -> Tensor | None:
    """A `[N, H, V, K]` view of a caller's state."""
    return state if state is None or state_v_first else state.mT


def state_operand(x: Tensor | None) -> tuple[Any, ...] | None:
    """A `[N, H, V, K]` tensor with any strides, for `load_state` and `store_state`."""
    return None if x is None else (x, *x.stride(), *x.shape[2:])


class StateIO(NamedTuple):
    """The operands of a scan's first and last states. `Scan` describes them."""

    h_in: Value
    h_split: Value
    h_out: Value
    transitions: Value
    pool_slots: Value
    """`PrefillTables` describes the last four."""
    checkpoints: Value
    checkpoint_rows: Value
    every: Value


@triton.jit
def far_apart(states: Value) -> Value:
    """A `state_operand` whose rows and columns may lie more than 2^31 elements apart."""
    base, per_sequence, per_head, per_row, per_column, height, width = states
    per_row, per_column = tl.cast(per_row, tl.int64), tl.cast(per_column, tl.int64)
    return base, per_sequence, per_head, per_row, per_column, height, width


@triton.jit
def slot_to_read(state_io: StateIO, segment: Segment) -> tl.tensor:
    return tl.load(state_io.pool_slots + 2 * segment.sequence)


@triton.jit
def slot_to_write(state_io: StateIO, segment: Segment) -> tl.tensor:
    return tl.load(state_io.pool_slots + 2 * segment.sequence + 1)


@triton.jit
def _addresses(
    states: Value,
    sequence: tl.tensor,
    head: tl.tensor,
    row: tl.tensor,
    ROWS: tl.constexpr,
    K: tl.constexpr,
) -> Value:
    base, per_sequence, per_head, per_row, per_column, height, width = states
    base += tl.cast(sequence, tl.int64) * per_sequence + tl.cast(head, tl.int64) * per_head
    rows, columns = row + tl.arange(0, ROWS)[:, None], tl.arange(0, K)[None, :]
    return base + rows * per_row + columns * per_column, (rows < height) & (columns < width)


@triton.jit
def load_state(
    states: Value,
    sequence: tl.tensor,
    head: tl.tensor,
    row: tl.tensor,
    ROWS: tl.constexpr,
    K: tl.constexpr,
) -> tl.tensor:
    """`ROWS` values of a caller's state, in float32. With no states it is zero."""
    state = tl.zeros([ROWS, K], tl.float32)
    if states is not None:
        addresses, inside = _addresses(states, sequence, head, row, ROWS, K)
        state = tl.load(addresses, mask=inside, other=0).to(tl.float32)
    return state


@triton.jit
def store_state(
    states: Value, sequence: tl.tensor, head: tl.tensor, row: tl.tensor, state: tl.tensor
) -> None:
    if states is not None:
        addresses, inside = _addresses(states, sequence, head, row, state.shape[0], state.shape[1])
        tl.store(addresses, state, mask=inside)


class Block(NamedTuple):
    """The rows of a state that a program holds."""

    index: tl.tensor
    """For `segment_at`."""
    head: tl.tensor
    row: tl.tensor
    height: tl.tensor
    """V."""
    identity_row: tl.tensor
    """Its first row of the identity matrix, or negative if it holds values."""


@triton.jit
def own_block(
    heads: tl.tensor, blocks: tl.tensor, height: tl.tensor, VALUES: tl.constexpr
) -> Block:
    program = tl.program_id(0)
    row = program % blocks * VALUES
    identity_row = row - tl.cdiv(height, VALUES) * VALUES
    return Block(program // blocks // heads, program // blocks % heads, row, height, identity_row)


@triton.jit
def is_idle(segment: Segment, block: Block) -> tl.tensor:
    return ~segment.exists | ((block.identity_row >= 0) & (segment.earlier == 0))


@triton.jit
def first_state(
    state_io: StateIO,
    segment: Segment,
    block: Block,
    VALUES: tl.constexpr,
    K: tl.constexpr,
    FIRST_PASS: tl.constexpr,
    REVERSE: tl.constexpr,
) -> tl.tensor:
    if (segment.later if REVERSE else segment.earlier) == 0:
        if state_io.pool_slots is None:
            state = load_state(state_io.h_in, segment.sequence, block.head, block.row, VALUES, K)
        else:
            state, slot = tl.zeros([VALUES, K], tl.float32), slot_to_read(state_io, segment)
            if slot >= 0:
                state = load_state(far_apart(state_io.h_in), slot, block.head, block.row, VALUES, K)
    elif FIRST_PASS and REVERSE:
        state = tl.zeros([VALUES, K], tl.float32)
    elif FIRST_PASS:
        ones = block.identity_row + tl.arange(0, VALUES)[:, None] == tl.arange(0, K)[None, :]
        state = ones.to(tl.float32)
    else:
        rows = open_rows(
            state_io.h_split, segment.end_point if REVERSE else segment.start_point, block.head
        )
        state = load_tile(rows, block.row, block.height, VALUES, K)
    return state


@triton.jit
def interval_count(state_io: StateIO, segment: Segment, span: tl.tensor) -> tl.tensor:
    """How many intervals between checkpoints a segment's tokens fall into.

    A plain scan has a pipelined loop for each, since storing a state inside that loop would take
    more shared memory.
    """
    if state_io.checkpoints is None:
        return 1
    else:
        tokens = segment.earlier * span % state_io.every + segment.stop - segment.start
        return tl.cdiv(tokens, state_io.every)


@triton.jit
def interval_steps(
    state_io: StateIO, segment: Segment, span: tl.tensor, index: tl.tensor, CHUNK: tl.constexpr
) -> Value:
    """An interval's first step and end."""
    steps = tl.cdiv(segment.stop - segment.start, CHUNK)
    if state_io.checkpoints is None:
        return 0, steps
    else:
        first = index * state_io.every - segment.earlier * span % state_io.every
        return tl.maximum(first, 0) // CHUNK, tl.minimum((first + state_io.every) // CHUNK, steps)


@triton.jit
def keep_checkpoint(state: tl.tensor, state_io: StateIO, block: Block, slot: tl.tensor) -> None:
    """Store the state that leaves the chunk in this slot, if it is a checkpoint."""
    if state_io.checkpoints is not None:
        index = tl.load(state_io.checkpoint_rows + slot)
        if index >= 0:
            store_state(state_io.checkpoints, index, block.head, block.row, state)


@triton.jit
def _leave_in_pool(state: tl.tensor, state_io: StateIO, segment: Segment, block: Block) -> None:
    """A split sequence's first segment may not have read the slot yet: see `prefill`."""
    slot = slot_to_write(state_io, segment)
    if segment.earlier > 0:
        rows = open_rows(state_io.h_split, segment.start_point, block.head)
        store_tile(rows, block.row, block.height, state)
    elif slot >= 0:
        store_state(far_apart(state_io.h_out), slot, block.head, block.row, state)


@triton.jit
def leave_state(
    state: tl.tensor,
    state_io: StateIO,
    segment: Segment,
    block: Block,
    FIRST_PASS: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    if not FIRST_PASS:
        if (segment.earlier if REVERSE else segment.later) == 0:
            if state_io.pool_slots is None:
                store_state(state_io.h_out, segment.sequence, block.head, block.row, state)
            else:
                _leave_in_pool(state, state_io, segment, block)
    elif REVERSE:
        store_tile(
            open_rows(state_io.h_split, segment.start_point, block.head),
            block.row,
            block.height,
            state,
        )
    elif block.identity_row < 0:
        store_tile(
            open_rows(state_io.h_split, segment.end_point, block.head),
            block.row,
            block.height,
            state,
        )
    else:
        matrix = open_rows(state_io.transitions, segment.end_point, block.head)
        store_tile(matrix, block.identity_row, matrix.width, state)
