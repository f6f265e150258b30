"""Reading and writing the caller's states, in either layout and with no padding."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ops_common._tile import Value


def state_operand(x: Tensor | None) -> tuple[Any, ...] | None:
    """A `[N, H, V, K]` view of a caller's state."""
    return None if x is None else (x, *x.stride(), *x.shape[2:])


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
