"""The gradients' products over the value channels, 64 at a time.

Side 0 is the readers', with [dO; Z] and S. Side 1 is the writers', with [V; U] and H.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from dplr_ops._kernels.float16.hopper.tf32 import (
    coalesced,
    load_rows,
    product_layout,
)
from ops_common._kernels.hopper import ROWS, Tokens, pinned, store_shared, transposed
from ops_common._kernels.releases import thread_barrier
from ops_common._kernels.tile import Value

STACKED = gl.constexpr(product_layout(128, 64, 8))
"""That of one factor's gradient above another's, with a warp for each subchunk."""
_PAIRS = gl.constexpr(product_layout(128, 128, 8))


class Values(NamedTuple):
    """Each field has an entry for each side."""

    rows: Value
    """((dO, Z), (V, U)), opened."""
    states: Value
    """(S, H), opened."""
    row_tiles: Value
    state_tiles: Value


@gluon.jit
def load_values(
    values: Values, x: Tokens, channels: Value, column: Value, SIDE: gl.constexpr
) -> Value:
    given = load_rows(values.rows[SIDE][0], x.start, x.stop, column, ROWS, 4)
    solved = load_rows(values.rows[SIDE][1], x.start, x.stop, column, ROWS, 4)
    return given, solved, load_rows(values.states[SIDE], channels[0], channels[1], column, ROWS, 4)


@gluon.jit
def store_values(values: Values, loaded: Value, SIDE: gl.constexpr) -> None:
    given, solved, state = loaded
    stacked = gl.join(given.to(gl.float32), solved).permute([2, 0, 1])
    values.row_tiles[SIDE].store(stacked.reshape([2 * ROWS, ROWS]))
    store_shared(values.state_tiles[SIDE], state)


@gluon.jit
def _row_products(tiles: Value) -> gl.tensor:
    LAYOUT: gl.constexpr = coalesced(ROWS, 8, 8)
    return gl.sum(tiles[0].load(LAYOUT) * tiles[1].load(LAYOUT), 1)


@gluon.jit
def products(
    values: Values, x: Tokens, channels: Value, SIDE: gl.constexpr, TILES: gl.constexpr
) -> Value:
    """One side's rows times its state, and times the other side's rows.

    The first side starts at the first tile of values, and the second at the last. Each finds that
    tile stored. The third result is rowsum(S ∘ H).
    """
    grad = gl.zeros([2 * ROWS, ROWS], gl.float32, STACKED)
    pairs, through = gl.zeros([2 * ROWS, 2 * ROWS], gl.float32, _PAIRS), 0.0
    for i in gl.static_range(TILES):
        if i > 0:
            thread_barrier()
            # Pinned, or the two sides would share their addresses and spill them.
            column = ROWS * pinned(gl.to_tensor(TILES - 1 - i if SIDE else i))
            for side in gl.static_range(2):
                store_values(values, load_values(values, x, channels, column, side), side)
        rows = values.row_tiles[SIDE]
        state, others = transposed(values.state_tiles[SIDE]), transposed(values.row_tiles[1 - SIDE])
        grad = warpgroup_mma(rows, state, grad, use_acc=i > 0, is_async=True)
        pairs = warpgroup_mma(rows, others, pairs, use_acc=i > 0, is_async=True)
        through += _row_products(values.state_tiles)
        grad, pairs = warpgroup_mma_wait(0, [grad, pairs])
    return grad, pairs, through
