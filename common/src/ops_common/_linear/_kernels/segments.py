"""Scanning the segments of a long sequence side by side. `split` says where the cuts are.

A segment acts on the state as S ↦ MS + N, which gives an exact method in three steps:

1. Scan each segment from zero to get N, and from the identity with no values to get M.
2. Chain the maps, to get the true state at every cut.
3. Scan each segment from its true state.

A first segment starts from the initial state and so needs no M, and a last one needs no step 1.
Gradients of states flow back through the same M, transposed. All states here are held as `[V, K]`.

In one rank's shard, `ContextParallel.bounds` say which sequences have segments on other ranks.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import exact_precision, pointer_operand
from ops_common._kernels.tile import Rows, Value, load_tile, open_rows, store_tile
from ops_common._linear._kernels.chunks import Chunks, last_start
from ops_common._linear.split import Split
from ops_common._runtime.sizes import block_width, cdiv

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
    """How many of the sequence's segments come before it. Those on other ranks count as one."""
    later: tl.tensor
    cut: tl.tensor
    """The number of the cut at its end."""
    opening: tl.tensor
    """That of the cut at its start."""
    closing: tl.tensor
    """That of the sequence's last cut."""


@triton.jit
def ranks_crossed(
    offsets: Value, bounds: tl.tensor, sequence: tl.tensor, length: tl.tensor
) -> Value:
    """How many earlier and later ranks have tokens of a sequence, if this one has any."""
    if offsets is not None:
        bounds += sequence
    first, end = tl.load(bounds), tl.load(bounds + 1)
    here = (first < length) & (end > 0)
    before, after = tl.cdiv(tl.maximum(-first, 0), length), tl.maximum(end - 1, 0) // length
    return tl.where(here, before, 0), tl.where(here, after, 0)


@triton.jit
def segment_at(
    index: tl.tensor,
    offsets: Value,
    bounds: Value,
    length: tl.tensor,
    sequences: tl.tensor,
    span: tl.tensor,
    uncut: tl.tensor,
    cuts: tl.tensor,
    CHUNK: tl.constexpr,
    BEFORE_CUT: tl.constexpr = False,
    AFTER_CUT: tl.constexpr = False,
) -> Segment:
    """The first indices give the segment after each cut; the rest, each sequence's first one.

    With either flag, only segments beside a cut are wanted. The rest of the indices, one for each
    row of a shard, then give the one beside its end or its start.
    """
    total = cuts * sequences if offsets is None else cuts
    at_cut = index < total
    mark = tl.where(at_cut, (index % tl.maximum(cuts, 1) + 1) * span, 0)
    if offsets is None:
        sequence = tl.where(at_cut, index // tl.maximum(cuts, 1), index - total)
        batch, first, end = sequence, 0 * index, length
        slot = batch * tl.cdiv(length, CHUNK)
    else:
        sequence = index - total
        if bounds is not None and (BEFORE_CUT or AFTER_CUT):
            edge = 0 * index + (length - 1 if BEFORE_CUT else 0)
            sequence = last_start(bounds, sequences, edge, None)
        if at_cut:
            sequence = last_start(offsets, sequences, mark - 1, None)
        batch = 0 * index
        first, end = tl.load(offsets + sequence), tl.load(offsets + sequence + 1)
        slot = first // CHUNK + sequence
    count = tl.where(end - first > uncut, tl.cdiv(end - first, span), 1)
    earlier = tl.where(at_cut, tl.cdiv(tl.maximum(mark - first, 1), span), 0)
    exists = earlier < count
    if BEFORE_CUT:
        earlier = tl.where(at_cut, earlier, count) - 1
    later = count - 1 - earlier
    start = first + earlier * span
    stop = tl.where(later > 0, start + span, end)
    slot += earlier * (span // CHUNK)
    cut = batch * cuts + start // span
    opening, closing = cut - 1, cut + later - 1
    if bounds is not None:
        before, after = ranks_crossed(offsets, bounds, sequence, length)
        opening = batch * (cuts + 2) + start // span
        closing = tl.where(after > 0, batch * (cuts + 2) + cuts + 1, opening + later)
        cut = tl.where(later > 0, opening + 1, closing)
        earlier, later = earlier + tl.minimum(before, 1), later + tl.minimum(after, 1)
        if BEFORE_CUT or AFTER_CUT:
            exists &= (later if BEFORE_CUT else earlier) > 0
    return Segment(
        exists, batch, sequence, start, stop, slot, earlier, later, cut, opening, closing
    )


@triton.jit
def add_mapped(
    state: tl.tensor,
    source: Rows,
    row: tl.tensor,
    matrix: Rows,
    INNER: tl.constexpr,
    PRECISION: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """`state + source @ matrix`, for as many rows of the source as the state has."""
    K: tl.constexpr = state.shape[1]
    for inner in tl.range(0, matrix.width, INNER, num_stages=1):
        if TRANSPOSED:
            part = load_tile(matrix, 0, matrix.width, K, INNER, column=inner).T
        else:
            part = load_tile(matrix, inner, matrix.width, INNER, K)
        before = load_tile(source, row, row + state.shape[0], state.shape[0], INNER, column=inner)
        state = tl.dot(before, part, state, input_precision=PRECISION)
    return state


def map_settings(key: int) -> dict[str, Any]:
    """For a kernel that calls `add_mapped`."""
    width = block_width(key)
    return {
        "K": width,
        "INNER": min(width, 8192 // width),
        "PRECISION": exact_precision(),
        "num_warps": 8,
    }


@triton.jit(do_not_specialize=SIZES)
def _chain(
    carried: Value,
    maps: Value,
    offsets: Value,
    bounds: Value,
    length: tl.tensor,
    sequences: tl.tensor,
    span: tl.tensor,
    uncut: tl.tensor,
    cuts: tl.tensor,
    heads: tl.tensor,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    K: tl.constexpr,
    INNER: tl.constexpr,
    PRECISION: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    head, row = tl.program_id(0) % heads, ROWS * tl.program_id(1)
    second = segment_at(
        tl.program_id(0) // heads, offsets, bounds, length, sequences, span, uncut, cuts, CHUNK,
        AFTER_CUT=True,
    )  # fmt: skip
    if ~second.exists | (second.earlier != 1):
        return
    for step in tl.range(second.later, num_stages=1):
        index = second.later - 1 - step if REVERSE else step
        opening = second.opening + index
        cut = tl.where(index < second.later - 1, opening + 1, second.closing)
        source = open_rows(carried, cut if REVERSE else opening, head)
        target = open_rows(carried, opening if REVERSE else cut, head)
        state = load_tile(target, row, row + ROWS, ROWS, K)
        state = add_mapped(
            state, source, row, open_rows(maps, cut, head), INNER, PRECISION, REVERSE
        )
        store_tile(target, row, row + ROWS, state)
        tl.debug_barrier()  # other threads read it in the next step


class Cuts(NamedTuple):
    """Where one call's sequences are cut."""

    chunks: Chunks
    split: Split
    bounds: Tensor | None

    @property
    def indices(self) -> int:
        """How many `segment_at` takes with a flag."""
        return self.chunks.batch * (self.split.cuts + (self.bounds is not None))

    def arguments(self, heads: int) -> dict[str, Any]:
        """What a kernel needs for `segment_at`."""
        chunks, split, bounds = self
        sizes = {"length": chunks.length, "sequences": chunks.sequences, "heads": heads}
        tensors = {"offsets": chunks.offsets, "bounds": bounds}
        return {"CHUNK": chunks.size, **tensors, **sizes, **split._asdict()}

    def chain(self, carried: Tensor, maps: Tensor, reverse: bool) -> None:
        """Step 2, in place: from each segment's N in `carried [cuts, H, V, K]` to true states."""
        heads, rows, width = carried.shape[1:]
        held = math.gcd(int(rows), 32)
        launch(
            _chain,
            (self.indices * heads, cdiv(rows, held)),
            pointer_operand(carried),
            pointer_operand(maps),
            **self.arguments(heads),
            ROWS=held,
            **map_settings(width),
            REVERSE=reverse,
        )
