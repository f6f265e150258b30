"""Tiles with a row for each key channel and a column for each token, as the gradients take them."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    warpgroup_mma,
    warpgroup_mma_wait,
)

from dplr_ops._kernels.decay import activate, split
from ops_common._kernels.hopper import (
    ROWS,
    Tokens,
    store_shared,
    tma_store_tile,
    transposed,
)
from ops_common._kernels.tile import Value, to_float32

CHUNK = ROWS


@gluon.constexpr_function
def layout(rows: int, warps: int) -> Any:
    """That of a product with a column for each token. Spare warps share the columns."""
    across = warps * 16 // rows
    return gl.NVMMADistributedLayout([3, 0], [rows // 16, across], [16, 64 // across, 16])


@gluon.jit
def indices(COUNT: gl.constexpr) -> Value:
    LAYOUT: gl.constexpr = layout(COUNT, gl.num_warps())
    rows = gl.arange(0, COUNT, gl.SliceLayout(1, LAYOUT))
    return rows[:, None], gl.arange(0, CHUNK, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def load(tile: Value) -> gl.tensor:
    return tile.load(layout(tile.shape[0], gl.num_warps()))


@gluon.jit
def wide(tile: Value) -> gl.tensor:
    return to_float32(load(tile))


@gluon.jit
def zeros(COUNT: gl.constexpr) -> gl.tensor:
    return gl.zeros([COUNT, CHUNK], gl.float32, layout(COUNT, gl.num_warps()))


@gluon.jit
def log_decay(w: gl.tensor, tokens: gl.tensor, DECAY: gl.constexpr) -> gl.tensor:
    g = w
    if DECAY != "log":
        g = gl.where(indices(w.shape[0])[1] < tokens, activate(to_float32(g), DECAY), 0.0)
    return g


@gluon.jit
def add_sums(total: gl.tensor, x: gl.tensor, weights: Value) -> gl.tensor:
    """`total + x @ weights`."""
    LEFT: gl.constexpr = gl.DotOperandLayout(0, total.type.layout, 2)
    parts = (x,) if x.dtype == gl.float16 else split(x, gl.bfloat16)
    first = gl.convert_layout(parts[0], LEFT, assert_trivial=True)
    last = gl.convert_layout(parts[len(parts) - 1], LEFT, assert_trivial=True)
    total = warpgroup_mma(first, weights, total, is_async=True)
    if len(parts) > 1:
        total = warpgroup_mma(last, weights, total, is_async=True)
    return warpgroup_mma_wait(0, [total, first, last])[0]


@gluon.jit
def send(target: Value, tile: Value, x: gl.tensor, place: Tokens, column: Value = 0) -> None:
    store_shared(transposed(tile), x)
    tma_store_tile(target, tile, place.batch, place.head, place.start, place.stop, column)
