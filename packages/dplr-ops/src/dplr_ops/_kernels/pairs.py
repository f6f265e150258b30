"""What both gradient kernels start from: products over a chunk's value channels.

    dAqk = dO Vᵀ      dAqb = dO Uᵀ      dAak = ZVᵀ      dAab = ZUᵀ

The readers q and a also meet S, and the writers k and b meet H. A program has one chunk and some of
the key channels. It loads each operand once if it can hold all the values, and else streams them.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from dplr_ops._kernels.operands import Factors, Operands
from ops_common._kernels.operands import operand
from ops_common._kernels.tile import Value, load_tile, open_rows, store_tile, widened
from ops_common._linear._kernels.call import Scan
from ops_common._linear._kernels.chunks import chunk_at
from ops_common._runtime.configs import Config
from ops_common._runtime.sizes import block_width, cdiv


class Part(NamedTuple):
    """A program's share of the work."""

    slot: tl.tensor
    batch: tl.tensor
    head: tl.tensor
    start: tl.tensor
    stop: tl.tensor
    column: tl.tensor
    totals: Value
    """Opened, and as wide as the keys."""
    width: tl.tensor
    """V."""
    like: tl.tensor
    """Only its shape `[CHUNK, COLUMNS]` is used, since a tuple cannot hold constexprs."""


@triton.jit
def own_part(
    item: tl.tensor,
    column: tl.tensor,
    totals: Value,
    chunk_bounds: Value,
    length: tl.tensor,
    heads: tl.tensor,
    width: tl.tensor,
    CHUNK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> Part:
    slot, head = item // heads, item % heads
    batch, start, stop = chunk_at(slot, chunk_bounds, length, CHUNK)
    totals, like = open_rows(totals, slot, head), tl.zeros([CHUNK, COLUMNS], tl.int8)
    return Part(slot, batch, head, start, stop, column, totals, width, like)


@triton.jit
def load_part(x: Part, source: Value) -> tl.tensor:
    rows = open_rows(source, x.batch, x.head)
    return load_tile(rows, x.start, x.stop, x.like.shape[0], x.like.shape[1], False, x.column)


@triton.jit
def store_part(x: Part, tile: tl.tensor, target: Value) -> None:
    store_tile(open_rows(target, x.batch, x.head), x.start, x.stop, tile, x.column)


class Wide(NamedTuple):
    """Some rows of an operand that has a column for each value channel."""

    source: Value
    tiles: Value
    """All of them, or none if they are streamed."""
    start: tl.tensor
    stop: tl.tensor
    width: tl.tensor
    like: tl.tensor


@triton.jit
def open_wide(
    x: Part, source: Value, VALUES: tl.constexpr, HELD: tl.constexpr, STATE: tl.constexpr = False
) -> Wide:
    """The part's tokens, or of a `STATE` its key channels."""
    ROWS: tl.constexpr = x.like.shape[1] if STATE else x.like.shape[0]
    start, stop = (x.column, x.totals.width) if STATE else (x.start, x.stop)
    source = open_rows(source, x.slot if STATE else x.batch, x.head)
    tiles: Value = ()
    for i in tl.static_range(HELD):
        tiles += (load_tile(source, start, stop, ROWS, VALUES, False, i * VALUES),)
    return Wide(source, tiles, start, stop, x.width, tl.zeros([ROWS, VALUES], tl.int8))


@triton.jit
def _tile(x: Wide, column: tl.tensor) -> tl.tensor:
    return load_tile(
        x.source, x.start, x.stop, x.like.shape[0], x.like.shape[1], CLEAR=False, column=column
    )


@triton.jit
def _add_product(
    total: tl.tensor, x: tl.tensor, y: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    if x.dtype != y.dtype:
        x, y = widened(x), widened(y)
    return tl.dot(x, y.T, total, input_precision=PRECISION)


@triton.jit
def product(x: Wide, y: Wide, PRECISION: tl.constexpr) -> tl.tensor:
    """XYᵀ."""
    total = tl.zeros([x.like.shape[0], y.like.shape[0]], tl.float32)
    for i in tl.static_range(len(x.tiles)):
        total = _add_product(total, x.tiles[i], y.tiles[i], PRECISION)
    if len(x.tiles) == 0:
        for column in range(0, x.width, x.like.shape[1]):
            total = _add_product(total, _tile(x, column), _tile(y, column), PRECISION)
    return total


@triton.jit
def row_products(x: Wide, y: Wide) -> tl.tensor:
    """The diagonal of XYᵀ."""
    total = tl.zeros([x.like.shape[0]], tl.float32)
    for i in tl.static_range(len(x.tiles)):
        total += tl.sum(x.tiles[i].to(tl.float32) * y.tiles[i], 1)
    if len(x.tiles) == 0:
        for column in range(0, x.width, x.like.shape[1]):
            total += tl.sum(_tile(x, column).to(tl.float32) * _tile(y, column), 1)
    return total


def gradient_config(x: Operands, name: str) -> Config:
    # float16 works in float32, which takes twice the shared memory.
    return x.config("dplr.float16_gradients" if x.k.dtype == torch.float16 else name)


def gradient_arguments(
    x: Operands, config: Config, reverse: Scan, grads: Factors
) -> dict[str, Any]:
    # ptxas 12.8 miscompiles tiles that reuse one shared-memory address, unless they have the same
    # width or at least 64 columns.
    columns = config.streamed
    values = min(columns, max(block_width(x.value), 64))
    rows = {"d_out": reverse.values, "z": reverse.updates, "v": x.v, "u": x.saved.updates}
    states = {"states": x.saved.states, "d_states": reverse.states}
    loads = config.pointers(config.stages == 1)
    # In float16, held tiles would need a float32 copy each, which overflows shared memory.
    held = x.value <= config.resident and x.k.dtype != torch.float16
    return {
        **x.factors(loads, columns),
        **{name: x.tokens(t, loads, values) for name, t in rows.items()},
        **{name: operand(t, columns, loads.descriptors, values) for name, t in states.items()},
        **{f"d{n}": x.tokens(t, config, columns) for n, t in grads._asdict().items()},
        **x.shared(),
        **x.chunks.arguments,
        "width": x.value,
        "COLUMNS": columns,
        "VALUES": values,
        "HELD": cdiv(x.value, values) if held else 0,
        **config.options,
    }
