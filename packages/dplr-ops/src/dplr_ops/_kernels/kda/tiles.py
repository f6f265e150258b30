"""A chunk's tiles in global memory, for plain and Gluon kernels: the indices bring the layout."""

from typing import NamedTuple

import triton
import triton.language as tl

from ops_common._kernels.tile import Rows, Value, open_rows


class Place(NamedTuple):
    """One value head's chunk."""

    batch: tl.tensor
    head: tl.tensor
    start: tl.tensor
    stop: tl.tensor


@triton.jit
def if_real(factor: tl.constexpr, at: Place, tokens: tl.tensor) -> tl.tensor:
    """A column of `factor`, with 0 for the rows past the chunk's end."""
    return tl.where(at.start + tokens < at.stop, factor, 0.0)[:, None]


@triton.jit
def tile_at(rows: Rows, at: Place, tokens: tl.tensor, columns: tl.tensor) -> Value:
    """The addresses of a tile, and its mask. `tokens` count from the chunk's start."""
    index = at.start + tokens[:, None]
    inside = (index < at.stop) & (columns < rows.width)[None, :]
    return rows.base + index * rows.stride + columns[None, :], inside


@triton.jit
def load_at(x: Value, head: tl.tensor, at: Place, tokens: tl.tensor, columns: tl.tensor) -> Value:
    """A tile of a pointer operand."""
    addresses, inside = tile_at(open_rows(x, at.batch, head), at, tokens, columns)
    return tl.load(addresses, inside, 0)


@triton.jit
def store_at(x: Value, at: Place, tokens: tl.tensor, columns: tl.tensor, tile: tl.tensor) -> None:
    addresses, inside = tile_at(open_rows(x, at.batch, at.head), at, tokens, columns)
    tl.store(addresses, tile, inside)


@triton.jit
def beta_at(at: Place, tokens: tl.tensor, length: tl.tensor, heads: tl.tensor) -> Value:
    """Offsets in a dense `[B, T, HV]`, and their mask."""
    index = at.start + tokens
    return (at.batch.to(tl.int64) * length + index) * heads + at.head, index < at.stop
