"""Scanning the segments of a long sequence side by side. `plan` says where the cuts are.

A segment acts on the state as S ↦ MS + N, which gives an exact method in three steps:

1. Scan each segment from zero to get N, and from the identity with no values to get M.
2. Chain the maps, to get the true state at every cut.
3. Scan each segment from its true state.

A first segment starts from the initial state and so needs no M, and a last one needs no step 1.
Gradients of states flow back through the same M, transposed. All states here are held as `[V, K]`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ops_common._launch import exact_precision, pointer_operand
from ops_common._recurrence.chunks import Chunks, last_start
from ops_common._recurrence.plan import Split
from ops_common._replay import launch
from ops_common._sizes import block_width, cdiv
from ops_common._tile import Value, load_tile, open_rows, store_tile

# The parameters that a kernel with segments must not specialise on.
SIZES = ["length", "sequences", "span", "uncut", "cuts", "heads"]


class Segment(NamedTuple):
    exists: tl.tensor
    batch: tl.tensor
    sequence: tl.tensor
    start: tl.tensor
    stop: tl.tensor
    slot: tl.tensor
    """That of its first chunk."""
    earlier: tl.tensor
    """How many of the sequence's segments come before it."""
    later: tl.tensor
    cut: tl.tensor
    """The number of the cut at its end. The one at its start is `cut - 1`."""


@triton.jit
def segment_at(
    index: tl.tensor,
    offsets: Value,
    length: tl.tensor,
    sequences: tl.tensor,
    span: tl.tensor,
    uncut: tl.tensor,
    cuts: tl.tensor,
    CHUNK: tl.constexpr,
    BEFORE_CUT: tl.constexpr = False,
) -> Segment:
    """The first indices give the segment after each cut; the rest, each sequence's first one."""
    total = cuts * sequences if offsets is None else cuts
    at_cut = index < total
    mark = tl.where(at_cut, (index % tl.maximum(cuts, 1) + 1) * span, 0)
    if offsets is None:
        sequence = tl.where(at_cut, index // tl.maximum(cuts, 1), index - total)
        batch, first, end = sequence, tl.zeros_like(index), length
        slot = batch * tl.cdiv(length, CHUNK)
    else:
        sequence = index - total
        if at_cut:
            sequence = last_start(offsets, sequences, mark - 1, None)
        batch = tl.zeros_like(index)
        first, end = tl.load(offsets + sequence), tl.load(offsets + sequence + 1)
        slot = first // CHUNK + sequence
    count = tl.where(end - first > uncut, tl.cdiv(end - first, span), 1)
    earlier = tl.where(at_cut, tl.cdiv(tl.maximum(mark - first, 1), span), 0)
    exists = earlier < count
    if BEFORE_CUT:
        earlier -= 1
    later = count - 1 - earlier
    start = first + earlier * span
    stop = tl.where(later > 0, start + span, end)
    slot += earlier * (span // CHUNK)
    cut = batch * cuts + start // span
    return Segment(exists, batch, sequence, start, stop, slot, earlier, later, cut)


@triton.jit(do_not_specialize=SIZES)
def _chain(
    carried: Value,
    maps: Value,
    offsets: Value,
    length: tl.tensor,
    sequences: tl.tensor,
    span: tl.tensor,
    uncut: tl.tensor,
    cuts: tl.tensor,
    heads: tl.tensor,
    CHUNK: tl.constexpr,
    K: tl.constexpr,
    INNER: tl.constexpr,
    PRECISION: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    head, row = tl.program_id(0) % heads, 16 * tl.program_id(1)
    second = segment_at(
        tl.program_id(0) // heads, offsets, length, sequences, span, uncut, cuts, CHUNK
    )
    if second.earlier != 1:
        return
    for step in tl.range(second.later, num_stages=1):
        cut = second.cut + (second.later - 1 - step if REVERSE else step)
        source = open_rows(carried, cut if REVERSE else cut - 1, head)
        target = open_rows(carried, cut - 1 if REVERSE else cut, head)
        matrix = open_rows(maps, cut, head)
        state = load_tile(target, row, row + 16, 16, K)
        for inner in tl.range(0, matrix.width, INNER, num_stages=1):
            if REVERSE:
                part = load_tile(matrix, 0, matrix.width, K, INNER, column=inner).T
            else:
                part = load_tile(matrix, inner, matrix.width, INNER, K)
            before = load_tile(source, row, row + 16, 16, INNER, column=inner)
            state = tl.dot(before, part, state, input_precision=PRECISION)
        store_tile(target, row, row + 16, state)
        tl.debug_barrier()  # other threads read it in the next step


def segment_arguments(chunks: Chunks, split: Split, heads: int) -> dict[str, Any]:
    """What a kernel needs for `segment_at`."""
    sizes = {"length": chunks.length, "sequences": chunks.sequences, "heads": heads}
    return {"offsets": chunks.offsets, "CHUNK": chunks.size, **sizes, **split._asdict()}


def chain(carried: Tensor, maps: Tensor, chunks: Chunks, split: Split, reverse: bool) -> None:
    """Step 2, in place: from each segment's N in `carried [cuts, H, V, K]` to the true states."""
    heads, rows, width = carried.shape[1:]
    launch(
        _chain,
        (chunks.batch * split.cuts * heads, cdiv(rows, 16)),
        pointer_operand(carried),
        pointer_operand(maps),
        **segment_arguments(chunks, split, heads),
        K=block_width(width),
        INNER=min(block_width(width), 8192 // block_width(width)),
        PRECISION=exact_precision(),
        REVERSE=reverse,
        num_warps=8,
    )
