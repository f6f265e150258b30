"""The two ends of a scan's program: which segment it has, what it starts from, and what it leaves.

A program holds `VALUES` rows of a `[V, K]` state, or going in `REVERSE`, of its gradient. When
`MAPPING`, it does step 1 of `segments`: forwards, the blocks after the values' own scan the
identity. Those are past the values' width, and so read zeros.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ops_common._recurrence.segments import Segment
from ops_common._recurrence.states import load_state, store_state
from ops_common._tile import Value, load_tile, open_rows, store_tile


class Block(NamedTuple):
    index: tl.tensor
    """For `segment_at`."""
    head: tl.tensor
    row: tl.tensor
    height: tl.tensor
    """V."""
    identity_row: tl.tensor
    """Negative for the values' own blocks."""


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
    given: Value,
    carried: Value,
    segment: Segment,
    block: Block,
    VALUES: tl.constexpr,
    K: tl.constexpr,
    MAPPING: tl.constexpr,
    REVERSE: tl.constexpr,
) -> tl.tensor:
    if (segment.later if REVERSE else segment.earlier) == 0:
        state = load_state(given, segment.sequence, block.head, block.row, VALUES, K)
    elif MAPPING and REVERSE:
        state = tl.zeros([VALUES, K], tl.float32)
    elif MAPPING:
        ones = block.identity_row + tl.arange(0, VALUES)[:, None] == tl.arange(0, K)[None, :]
        state = ones.to(tl.float32)
    else:
        rows = open_rows(carried, segment.cut if REVERSE else segment.opening, block.head)
        state = load_tile(rows, block.row, block.height, VALUES, K)
    return state


@triton.jit
def leave_state(
    state: tl.tensor,
    wanted: Value,
    carried: Value,
    maps: Value,
    segment: Segment,
    block: Block,
    MAPPING: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    if not MAPPING:
        if (segment.earlier if REVERSE else segment.later) == 0:
            store_state(wanted, segment.sequence, block.head, block.row, state)
    elif REVERSE:
        store_tile(open_rows(carried, segment.opening, block.head), block.row, block.height, state)
    elif block.identity_row < 0:
        store_tile(open_rows(carried, segment.cut, block.head), block.row, block.height, state)
    else:
        matrix = open_rows(maps, segment.cut, block.head)
        store_tile(matrix, block.identity_row, matrix.width, state)
