"""Tiles of global memory, and float32 ones as the operands of TF32 products.

wgmma multiplies such tiles only as x yᵀ.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ops_common._kernels.hopper import ROWS
from ops_common._kernels.tile import Rows, Value, open_rows, prefetch

WIDE_TILE = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=32))
# That of an H100 SXM or an H200. It only says how many programs ahead to prefetch.
SM_COUNT = gl.constexpr(132)


@gluon.constexpr_function
def product_layout(rows: int, columns: int, warps: int) -> Any:
    """Spare warps share the columns."""
    across = warps * 16 // rows
    return gl.NVMMADistributedLayout([3, 0], [rows // 16, across], [16, columns // across, 8])


@gluon.constexpr_function
def coalesced(columns: int, run: int, warps: int) -> Any:
    """With `run` adjacent entries to a thread."""
    return gl.BlockedLayout([1, run], [32 * run // columns, columns // run], [warps, 1], [1, 0])


@gluon.jit
def allocate_pair(HEIGHT: gl.constexpr, WIDTH: gl.constexpr) -> Value:
    first = gl.allocate_shared_memory(gl.float32, [HEIGHT, WIDTH], WIDE_TILE)
    return first, gl.allocate_shared_memory(gl.float32, [HEIGHT, WIDTH], WIDE_TILE)


@gluon.jit
def summed_order(x: gl.tensor) -> gl.tensor:
    """Each 8 columns' even ones first. A product's result is then a left operand as it stands."""
    return x.reshape([x.shape[0], x.shape[1] // 8, 4, 2]).permute([0, 1, 3, 2]).reshape(x.shape)


@gluon.jit
def places(
    rows: Rows,
    start: Value,
    stop: Value,
    column: Value,
    COLUMNS: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> Value:
    """The addresses of 64 rows from `start` and `column`, and their mask."""
    index = start + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = column + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
    return rows.base + index * rows.stride + columns, (index < stop) & (columns < rows.width)


@gluon.jit
def load_rows(
    rows: Rows, start: Value, stop: Value, column: Value, COLUMNS: gl.constexpr, RUN: gl.constexpr
) -> gl.tensor:
    LAYOUT: gl.constexpr = coalesced(COLUMNS, RUN, gl.num_warps())
    addresses, inside = places(rows, start, stop, column, COLUMNS, LAYOUT)
    return gl.load(addresses, inside, 0.0)


@gluon.jit
def prefetch_rows(
    sources: Value,
    batch: Value,
    head: Value,
    start: Value,
    stop: Value,
    column: Value,
    COLUMNS: gl.constexpr,
) -> None:
    """What `load_rows` would read of each of these operands."""
    LAYOUT: gl.constexpr = coalesced(COLUMNS // 16, 1, gl.num_warps())
    index = gl.minimum(start + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), stop - 1)
    columns = column + 16 * gl.arange(0, COLUMNS // 16, gl.SliceLayout(0, LAYOUT))
    for i in gl.static_range(len(sources)):
        rows = open_rows(sources[i], batch, head)
        prefetch(rows.base + index[:, None] * rows.stride + columns[None, :])
