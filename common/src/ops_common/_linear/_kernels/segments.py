"""Scanning the segments of a long sequence in parallel. `split` says where the split points are.

A segment acts on the state as a transition S ↦ MS + N, which gives an exact method in three steps:

1. The first pass scans each segment from zero to get N, and from the identity with zero values to
   get M.
2. `_chain` applies the transitions in turn, to get the true state at every split point.
3. The second pass scans each segment from its true state.

A sequence's first segment starts from the initial state and so needs no M, and its last one needs
no first pass. The states' gradients flow back through the same M, transposed. All states here are
held as `[V, K]`.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import exact_precision, pointer_operand
from ops_common._kernels.tile import Rows, Value, load_tile, open_rows, store_tile
from ops_common._linear._kernels.chunks import Chunks, last_start, nth_to_start
from ops_common._linear.split import Split
from ops_common._runtime.sizes import block_width, cdiv

# The parameters that a kernel with segments must not specialise on.
SIZES = ["length", "sequences", "span", "max_unsplit", "splits", "heads"]


class Packing(NamedTuple):
    """Where the sequences are. `ContextParallel` describes the second field."""

    cu_seqlens: Value
    """None for a plain batch."""
    global_cu_seqlens: Value
    """None without context parallelism."""
    chunk_bounds: Value


class Segment(NamedTuple):
    exists: tl.tensor
    batch: tl.tensor
    sequence: tl.tensor
    start: tl.tensor
    stop: tl.tensor
    slot: tl.tensor
    """The slot of its first chunk."""
    earlier: tl.tensor
    """How many of the sequence's segments come before it. Those on other ranks count as one."""
    later: tl.tensor
    end_point: tl.tensor
    """The number of the split point at its end."""
    start_point: tl.tensor
    """The number of the one at its start."""
    last_point: tl.tensor
    """The number of the sequence's last one."""


@triton.jit
def ranks_crossed(packing: Packing, sequence: tl.tensor, length: tl.tensor) -> Value:
    """How many earlier and later ranks have tokens of a sequence, if this one has any."""
    entry = packing.global_cu_seqlens
    if packing.cu_seqlens is not None:
        entry += sequence
    first, end = tl.load(entry), tl.load(entry + 1)
    here = (first < length) & (end > 0)
    before, after = tl.cdiv(tl.maximum(-first, 0), length), tl.maximum(end - 1, 0) // length
    return tl.where(here, before, 0), tl.where(here, after, 0)


@triton.jit
def segment_at(
    index: tl.tensor,
    packing: Packing,
    length: tl.tensor,
    sequences: tl.tensor,
    span: tl.tensor,
    max_unsplit: tl.tensor,
    splits: tl.tensor,
    CHUNK: tl.constexpr,
    BEFORE_SPLIT: tl.constexpr = False,
    AFTER_SPLIT: tl.constexpr = False,
) -> Segment:
    """The segment that a program takes.

    The first indices give the segment after each split point, and the rest give each sequence's
    first segment. The first pass takes only segments `BEFORE_SPLIT` or, in reverse, `AFTER_SPLIT`.
    The rest of its indices, one for each row of a shard, give the segment at the shard's edge.
    """
    cu_seqlens, global_cu_seqlens = packing.cu_seqlens, packing.global_cu_seqlens
    total = splits * sequences if cu_seqlens is None else splits
    at_split = index < total
    mark = tl.where(at_split, (index % tl.maximum(splits, 1) + 1) * span, 0)
    if cu_seqlens is None:
        sequence = tl.where(at_split, index // tl.maximum(splits, 1), index - total)
        batch, first, end = sequence, 0 * index, length
        slot = batch * tl.cdiv(length, CHUNK)
    else:
        sequence = index - total
        if not BEFORE_SPLIT and not AFTER_SPLIT:
            sequence = nth_to_start(packing.chunk_bounds, tl.maximum(sequence, 0))
        elif global_cu_seqlens is not None:
            edge = 0 * index + (length - 1 if BEFORE_SPLIT else 0)
            sequence = last_start(global_cu_seqlens, sequences, edge, None)
        if at_split:
            sequence = last_start(cu_seqlens, sequences, mark - 1, None)
        batch = 0 * index
        first, end = tl.load(cu_seqlens + sequence), tl.load(cu_seqlens + sequence + 1)
        slot = first // CHUNK + sequence
    count = tl.where(end - first > max_unsplit, tl.cdiv(end - first, span), 1)
    earlier = tl.where(at_split, tl.cdiv(tl.maximum(mark - first, 1), span), 0)
    exists = earlier < count
    if BEFORE_SPLIT:
        earlier = tl.where(at_split, earlier, count) - 1
    later = count - 1 - earlier
    start = first + earlier * span
    stop = tl.where(later > 0, start + span, end)
    slot += earlier * (span // CHUNK)
    end_point = batch * splits + start // span
    start_point, last_point = end_point - 1, end_point + later - 1
    if global_cu_seqlens is not None:
        before, after = ranks_crossed(packing, sequence, length)
        start_point = batch * (splits + 2) + start // span
        last_point = tl.where(after > 0, batch * (splits + 2) + splits + 1, start_point + later)
        end_point = tl.where(later > 0, start_point + 1, last_point)
        earlier, later = earlier + tl.minimum(before, 1), later + tl.minimum(after, 1)
        if BEFORE_SPLIT or AFTER_SPLIT:
            exists &= (later if BEFORE_SPLIT else earlier) > 0
    return Segment(
        exists,
        batch,
        sequence,
        start,
        stop,
        slot,
        earlier,
        later,
        end_point,
        start_point,
        last_point,
    )


@triton.jit
def apply_transition(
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


def transition_settings(key: int) -> dict[str, Any]:
    """For a kernel that calls `apply_transition`."""
    width = block_width(key)
    return {
        "K": width,
        "INNER": min(width, 8192 // width),
        "PRECISION": exact_precision(),
        "num_warps": 8,
    }


@triton.jit
def link_at(second: Segment, step: Value, REVERSE: tl.constexpr) -> Value:
    """The split points at both ends of the segment whose transition `_chain` applies at a step."""
    index = second.later - 1 - step if REVERSE else step
    start_point = second.start_point + index
    return start_point, tl.where(index < second.later - 1, start_point + 1, second.last_point)


@triton.jit(do_not_specialize=[*SIZES, "every"])
def _chain(
    h_split: Value,
    transitions: Value,
    packing: Packing,
    length: tl.tensor,
    sequences: tl.tensor,
    span: tl.tensor,
    max_unsplit: tl.tensor,
    splits: tl.tensor,
    heads: tl.tensor,
    every: tl.tensor,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    K: tl.constexpr,
    INNER: tl.constexpr,
    PRECISION: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    index, head = tl.program_id(0) // heads * every, tl.program_id(0) % heads
    row = ROWS * tl.program_id(1)
    second = segment_at(
        index, packing, length, sequences, span, max_unsplit, splits, CHUNK, AFTER_SPLIT=True
    )
    if ~second.exists | (second.earlier != 1):
        return
    for step in tl.range(second.later, num_stages=1):
        start_point, end_point = link_at(second, step, REVERSE)
        source = open_rows(h_split, end_point if REVERSE else start_point, head)
        target = open_rows(h_split, start_point if REVERSE else end_point, head)
        state = load_tile(target, row, row + ROWS, ROWS, K)
        state = apply_transition(
            state, source, row, open_rows(transitions, end_point, head), INNER, PRECISION, REVERSE
        )
        store_tile(target, row, row + ROWS, state)
        tl.debug_barrier()  # other threads read it in the next step


class SplitPoints(NamedTuple):
    """Where one call's sequences are split."""

    chunks: Chunks
    split: Split
    global_cu_seqlens: Tensor | None

    @property
    def first_pass_segments(self) -> int:
        """How many indices `segment_at` takes with either flag."""
        return self.chunks.batch * (self.split.splits + (self.global_cu_seqlens is not None))

    @property
    def chain_starts(self) -> tuple[int, int]:
        """How many of those indices may be a sequence's second segment, and how far apart."""
        if self.chunks.cu_seqlens is None and self.global_cu_seqlens is None:
            return self.chunks.batch * torch.sym_min(self.split.splits, 1), self.split.splits
        return self.first_pass_segments, 1

    def arguments(self, heads: int) -> dict[str, Any]:
        """What a kernel needs for `segment_at`."""
        chunks, split, global_cu_seqlens = self
        sizes = {"length": chunks.length, "sequences": chunks.sequences, "heads": heads}
        tensors = {"packing": Packing(chunks.cu_seqlens, global_cu_seqlens, chunks.chunk_bounds)}
        return {"CHUNK": chunks.size, **tensors, **sizes, **split._asdict()}

    def chain(self, h_split: Tensor, transitions: Tensor, reverse: bool) -> None:
        """Step 2, in place: from each segment's N in `h_split [splits, H, V, K]` to true states."""
        heads, rows, width = h_split.shape[1:]
        held = math.gcd(int(rows), 32)
        count, every = self.chain_starts
        launch(
            _chain,
            (count * heads, cdiv(rows, held)),
            pointer_operand(h_split),
            pointer_operand(transitions),
            **self.arguments(heads),
            every=every,
            ROWS=held,
            **transition_settings(width),
            REVERSE=reverse,
        )
