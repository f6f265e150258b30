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
        state = load_state(state_io.h_in, segment.sequence, block.head, block.row, VALUES, K)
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
            store_state(state_io.h_out, segment.sequence, block.head, block.row, state)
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
