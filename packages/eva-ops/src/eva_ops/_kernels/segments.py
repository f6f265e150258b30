"""Where tiles lie, and what each one sees.

A *segment* is the part of one document that lies in one window. Its queries see its tokens up to
themselves and one common range of summaries. Tiles start at a segment's first token and stop at its
last, so no tile mixes documents and only the diagonal and the ends of ranges need masks.

Summary c belongs to the document of its *anchor*, token c·C + C − 1. That also holds when each
sequence has chunks of its own (`cu_seqlens`): the chunk that starts at token p is stored at p // C.

The grid cannot depend on where documents lie, which only the device knows. So in a packed row a
program gets a *slot* of one tile's length and takes every tile that starts there: one, except where
segments meet. That loop over tiles turns off hoisting, which would hold registers through the inner
loops and make them spill.

In one rank's shard, tokens are counted from the shard's start and summaries from the whole row's.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ops_common._kernels.tile import Value
from ops_common._runtime.sizes import cdiv

# Kernel arguments that Triton must not compile variants for.
SIZES = ("slots", "heads", "length", "chunk", "summaries", "earlier")


class Row(NamedTuple):
    """One batch row. `doc_bounds` points to the `[B, T, 3]` table of `_problems`, or is None."""

    doc_bounds: Any
    batch: tl.tensor
    length: tl.tensor
    window: tl.tensor
    chunk: tl.tensor
    summaries: tl.tensor
    earlier: Any
    """In a shard, the summaries before it. Otherwise None."""


class Document(NamedTuple):
    start: tl.tensor
    stop: tl.tensor
    origin: tl.tensor
    """Windows and chunks are counted from this token."""
    real: tl.tensor
    """False for a run of padding."""


class Segment(NamedTuple):
    start: tl.tensor
    stop: tl.tensor
    summary_start: tl.tensor
    summary_stop: tl.tensor
    document: Document


def count_slots(length: int, window: int, tile: int, packed: bool) -> int:
    """The programs that one head needs."""
    if packed:
        return cdiv(length, tile)
    return length // window * cdiv(window, tile) + cdiv(length % window, tile)


@triton.jit
def place(slots: tl.tensor, heads: tl.tensor) -> Value:
    """This program's batch row, head and slot. The grid is flat: its other axes end at 65,535."""
    program = tl.program_id(0)
    return program // slots // heads, program // slots % heads, program % slots


@triton.jit
def document_at(row: Row, token: tl.tensor) -> Document:
    """The document of a token, or of each in a vector. Later tokens get the last document."""
    if row.doc_bounds is None:
        zero = token * 0
        start, stop = zero, zero + row.length
        if row.earlier is not None:
            start, stop = start - row.earlier * row.chunk, stop + 1
        return Document(start, stop, zero, zero == 0)
    else:
        if row.earlier is not None:
            token = tl.maximum(token, 0)
        index = row.batch.to(tl.int64) * row.length + tl.minimum(token, row.length - 1)
        entry = row.doc_bounds + index * 3
        origin = tl.load(entry + 2)
        return Document(tl.load(entry), tl.load(entry + 1), tl.maximum(origin, 0), origin >= 0)


@triton.jit
def round_down(document: Document, token: tl.tensor, size: tl.tensor) -> tl.tensor:
    """The first token of the window or chunk of this size that holds `token`."""
    return document.origin + (token - document.origin) // size * size


@triton.jit
def summary_at(row: Row, token: tl.tensor) -> tl.tensor:
    if row.earlier is not None:
        token += row.earlier * row.chunk
    return token // row.chunk


@triton.jit
def anchor(row: Row, summary: tl.tensor) -> tl.tensor:
    if row.earlier is not None:
        summary -= row.earlier
    return tl.minimum(summary, row.length // row.chunk) * row.chunk + row.chunk - 1


@triton.jit
def first_reader(row: Row, document: Document, summary: tl.tensor) -> tl.tensor:
    """The first query that sees a summary; at or past the document's end if none does."""
    reader = round_down(document, anchor(row, summary), row.window) + row.window
    if row.earlier is not None:
        reader = tl.where(summary < row.earlier, 0, reader)
    return tl.where(document.real, reader, document.stop)


@triton.jit
def segment_at(row: Row, token: tl.tensor) -> Segment:
    document = document_at(row, token)
    window_start = round_down(document, token, row.window)
    start = tl.maximum(window_start, document.start)
    stop = tl.minimum(window_start + row.window, document.stop)
    summary_start = summary_at(row, document.start)
    summary_stop = tl.minimum(summary_at(row, start), row.summaries)
    summary_stop = tl.where(document.real, tl.maximum(summary_stop, summary_start), summary_start)
    return Segment(start, stop, summary_start, summary_stop, document)


@triton.jit
def _tiles_among(index: tl.tensor, start: tl.tensor, stop: tl.tensor, TILE: tl.constexpr) -> Value:
    begins = ((index - start) % TILE == 0) & (index < stop)
    return tl.min(tl.where(begins, index, 2**31 - 1)), tl.sum(begins.to(tl.int32))


@triton.jit
def token_tiles(row: Row, slot: tl.tensor, TILE: tl.constexpr) -> Value:
    """The first token of a slot's first tile, and its number of tiles."""
    if row.doc_bounds is None:
        per_window = tl.cdiv(row.window, TILE)
        return slot // per_window * row.window + slot % per_window * TILE, 1
    else:
        tokens = slot * TILE + tl.arange(0, TILE)
        return _tiles_among(tokens, segment_at(row, tokens).start, row.length, TILE)


@triton.jit
def summary_tiles(row: Row, slot: tl.tensor, TILE: tl.constexpr) -> Value:
    """The first summary of a slot's first tile, and its number of tiles."""
    if row.doc_bounds is None:
        return slot * TILE, 1
    else:
        summaries = slot * TILE + tl.arange(0, TILE)
        document = document_at(row, anchor(row, summaries))
        start, stop = summary_at(row, document.start), row.summaries
        if row.earlier is not None:
            stop = tl.where(summaries < start, 0, stop)  # other ranks' documents have no tiles
        return _tiles_among(summaries, start, stop, TILE)
