"""What both gradient kernels start from: products over a chunk's value channels.

    dAqk = dO Vᵀ      dAqb = dO Uᵀ      dAak = ZVᵀ      dAab = ZUᵀ

The readers q and a also meet S, and the writers k and b meet H. A program has one chunk and some of
the key channels. It loads each operand once if the values fit one tile, and else streams them.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from dplr_ops._kernels.operands import Operands, Scanned
from ops_common._configs import Config
from ops_common._launch import operand
from ops_common._recurrence.chunks import chunk_at
from ops_common._sizes import block_width
from ops_common._tile import Value, either, load_tile, open_rows, store_tile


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
    """`[CHUNK, COLUMNS]`. Triton would turn constants in a tuple into numbers."""


@triton.jit
def own_part(
    item: tl.tensor,
    column: tl.tensor,
    totals: Value,
    sizes: Value,
    table: Value,
    CHUNK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> Part:
    length, heads, width = sizes
    slot, head = item // heads, item % heads
    batch, start, stop = chunk_at(slot, table, length, CHUNK)
    totals, like = open_rows(totals, slot, head), tl.zeros([CHUNK, COLUMNS], tl.int8)
    return Part(slot, batch, head, start, stop, column, totals, width, like)


@triton.jit
def _open(operands: Value, which: Value, outer: tl.tensor, head: tl.tensor) -> Value:
    """An operand's rows, or those of one of several pointer operands."""
    if which is None:
        rows = open_rows(operands, outer, head)
    else:
        rows = open_rows(operands[0], outer, head)
        for i in tl.static_range(1, len(operands)):
            rows = either(which == i, open_rows(operands[i], outer, head), rows)
    return rows


@triton.jit
def load_part(x: Part, operands: Value, which: Value = None) -> tl.tensor:
    rows = _open(operands, which, x.batch, x.head)
    return load_tile(rows, x.start, x.stop, x.like.shape[0], x.like.shape[1], False, x.column)


@triton.jit
def store_part(x: Part, tile: tl.tensor, operands: Value, which: Value = None) -> None:
    store_tile(_open(operands, which, x.batch, x.head), x.start, x.stop, tile, x.column)


class Wide(NamedTuple):
    """Some rows of an operand that has a column for each value channel."""

    source: Value
    """The tile itself, or opened rows."""
    start: tl.tensor
    stop: tl.tensor
    width: tl.tensor
    like: tl.tensor


@triton.jit
def open_wide(
    x: Part,
    operands: Value,
    VALUES: tl.constexpr,
    WHOLE: tl.constexpr,
    which: Value = None,
    STATE: tl.constexpr = False,
) -> Wide:
    """The part's tokens, or of a `STATE` its key channels."""
    ROWS: tl.constexpr = x.like.shape[1] if STATE else x.like.shape[0]
    start, stop = (x.column, x.totals.width) if STATE else (x.start, x.stop)
    source = _open(operands, which, x.slot if STATE else x.batch, x.head)
    if WHOLE:
        source = load_tile(source, start, stop, ROWS, VALUES, CLEAR=False)
    return Wide(source, start, stop, x.width, tl.zeros([ROWS, VALUES], tl.int8))


@triton.jit
def _tile(x: Wide, column: tl.tensor) -> tl.tensor:
    return load_tile(
        x.source, x.start, x.stop, x.like.shape[0], x.like.shape[1], CLEAR=False, column=column
    )


@triton.jit
def product(x: Wide, y: Wide, PRECISION: tl.constexpr) -> tl.tensor:
    """XYᵀ."""
    if isinstance(x.source, tl.tensor):
        total = tl.dot(x.source, y.source.T, input_precision=PRECISION)
    else:
        total = tl.zeros([x.like.shape[0], y.like.shape[0]], tl.float32)
        for column in range(0, x.width, x.like.shape[1]):
            total = tl.dot(_tile(x, column), _tile(y, column).T, total, input_precision=PRECISION)
    return total


@triton.jit
def row_products(x: Wide, y: Wide) -> tl.tensor:
    """The diagonal of XYᵀ."""
    if isinstance(x.source, tl.tensor):
        total = tl.sum(x.source.to(tl.float32) * y.source, 1)
    else:
        total = tl.zeros([x.like.shape[0]], tl.float32)
        for column in range(0, x.width, x.like.shape[1]):
            total += tl.sum(_tile(x, column).to(tl.float32) * _tile(y, column), 1)
    return total


def gradient_arguments(
    x: Operands, config: Config, d_out: Tensor, backward: Scanned, grads: list[Tensor]
) -> dict[str, Any]:
    """`grads` are those of q, k, a, b and w."""
    columns, values = config.streamed, min(config.resident, max(block_width(x.value), 64))
    rows = {"d_out": d_out, "z": backward.updates, "v": x.v, "u": x.forward.updates}
    states = {"states": x.forward.states, "d_states": backward.states}
    loads = config.pointers(config.stages == 1)
    return {
        **x.factors(loads, columns),
        **{name: x.tokens(t, loads, values) for name, t in rows.items()},
        **{name: operand(t, columns, loads.descriptors, values) for name, t in states.items()},
        **{f"d{n}": x.tokens(t, config, columns) for n, t in zip("qkabw", grads, strict=True)},
        **x.shared,
        **x.chunks.arguments,
        "width": x.value,
        "COLUMNS": columns,
        "VALUES": values,
        "WHOLE": x.value <= values,
        **config.options,
    }
