"""The small kernels around a forward scan that has a state pool or keeps checkpoints.

Before the scan, one launch turns the caller's indices into tables, so that the scan itself only
looks up a number. Padding and faulty sequences are scanned like the others, from zero, and a launch
after the scan overwrites their outputs.

The segments of a split sequence run at the same time, so the last one may finish before the first
has read the pool. It therefore leaves the final state in `h_split`, over the state that it started
from, and the launch after the scan moves that to the pool too.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ops_common._kernels.launcher import launch
from ops_common._kernels.tile import Value
from ops_common._linear._kernels.chunks import Chunks
from ops_common._linear._kernels.pools import Requests, open_request, requests_operand, resumes
from ops_common._linear._kernels.segments import SIZES, SplitPoints, segment_at
from ops_common._linear._kernels.state_io import (
    far_apart,
    load_state,
    state_operand,
    store_state,
    values_first,
)
from ops_common._linear.pools import NO_POOL
from ops_common._linear.problem import Forward
from ops_common._runtime.sizes import block_width, cdiv

_BLOCK = tl.constexpr(256)
_ROWS = tl.constexpr(16)
_STRIPES = 32
_MOVING = "h_split pool packing segments span max_unsplit splits heads CHUNK V K"


class PrefillTables(NamedTuple):
    """A scan's tables, in int32, and its checkpoints. A negative entry means none."""

    pool_slots: Tensor | None = None
    """`[N, 2]`: the slot that each sequence reads, and the slot that it writes."""
    checkpoints: Tensor | None = None
    """`[C, H, V, K]`."""
    checkpoint_rows: Tensor | None = None
    """For each chunk's slot, the checkpoint that takes the state after it."""
    every: int | None = None
    """The tokens from one checkpoint to the next."""


@triton.jit
def _tokens(cu_seqlens: Value, sequence: tl.tensor, real: tl.tensor, length: tl.tensor) -> Value:
    """A sequence's first token and end, in its row. One that is not `real` has no tokens."""
    if cu_seqlens is None:
        return 0 * sequence, tl.where(real, length, 0)
    else:
        return tl.load(cu_seqlens + sequence, real, 0), tl.load(cu_seqlens + sequence + 1, real, 0)


@triton.jit
def _first_checkpoint(
    cu_seqlens: Value, sequence: tl.tensor, length: tl.tensor, every: tl.tensor
) -> tl.tensor:
    """How many checkpoints the earlier sequences have."""
    if cu_seqlens is None:
        return sequence * (length // every)
    else:
        counts = tl.zeros([_BLOCK], tl.int32)
        for first in range(0, sequence, _BLOCK):
            earlier = first + tl.arange(0, _BLOCK)
            start, stop = _tokens(cu_seqlens, earlier, earlier < sequence, length)
            counts += (stop - start) // every
        return tl.sum(counts)


@triton.jit(do_not_specialize=["slots", "resuming", "length", "sequences", "pool_size", "every"])
def _prefill_tables(
    slots: Value,
    resuming: Value,
    encoded: Value,
    cu_seqlens: Value,
    pool_slots: Value,
    fillers: Value,
    checkpoint_rows: Value,
    first_checkpoints: Value,
    length: tl.tensor,
    sequences: tl.tensor,
    pool_size: tl.tensor,
    every: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    """A program takes a sequence. One more finds where the unused checkpoints start.

    Servers slice `slots` and `resuming` anywhere. Inside a tuple, each alignment of theirs would be
    compiled anew, so only their `encoded` strides and the padding slot come in one.
    """
    sequence = tl.program_id(0)
    real = sequence < sequences
    start, stop = _tokens(cu_seqlens, sequence, real, length)
    if pool_slots is not None:
        requests = Requests(
            None if cu_seqlens is None else (cu_seqlens, encoded[0]),
            (slots, encoded[1]),
            None,
            None if resuming is None else (resuming, encoded[2]),
            None,
            encoded[3],
            None,
        )
        slot, live, filler = open_request(
            requests, sequence, sequences, start, stop, pool_size, 1, _BLOCK
        )
        reads = live if requests.has_initial_state is None else resumes(requests, sequence, live)
        tl.store(pool_slots + 2 * sequence, tl.where(reads, slot, -1), real)
        tl.store(pool_slots + 2 * sequence + 1, tl.where(live, slot, -1), real)
        tl.store(fillers + sequence, filler, real)
    if checkpoint_rows is not None:
        first = _first_checkpoint(cu_seqlens, sequence, length, every)
        tl.store(first_checkpoints + sequence, first)
        chunks = tl.cdiv(stop - start, CHUNK)
        checkpoint_rows += sequence * chunks if cu_seqlens is None else start // CHUNK + sequence
        for done in range(0, chunks, _BLOCK):
            index = done + tl.arange(0, _BLOCK)
            tokens = (index + 1) * CHUNK
            due = (tokens % every == 0) & (tokens <= stop - start)
            row = tl.where(due, first + tokens // every - 1, -1)
            tl.store(checkpoint_rows + index, row, index < chunks)


@triton.jit
def _fill(x: tl.tensor, first: tl.tensor, end: tl.tensor, size: tl.tensor, value: Value) -> None:
    """This program's stripe of some rows of a dense matrix, which are `size` wide."""
    STEP: tl.constexpr = 16 * _BLOCK
    x, count = x + first.to(tl.int64) * size, (end - first).to(tl.int64) * size
    for done in range(tl.program_id(1).to(tl.int64) * STEP, count, tl.num_programs(1) * STEP):
        index = done + tl.arange(0, STEP)
        tl.store(x + index, value, index < count)


@triton.jit
def _fill_idle(
    out: tl.tensor,
    checkpoints: Value,
    cu_seqlens: Value,
    pool_slots: Value,
    fillers: Value,
    first_checkpoints: Value,
    length: tl.tensor,
    sequences: tl.tensor,
    count: tl.tensor,
    token_size: tl.tensor,
    state_size: tl.tensor,
) -> None:
    """Fill the results of padding and faulty sequences, and zero the unused checkpoints."""
    sequence = tl.program_id(0)
    real = sequence < sequences
    idle, filler = ~real, 0.0
    if pool_slots is not None:
        idle = tl.load(pool_slots + 2 * sequence + 1, real, -1) < 0
        filler = tl.load(fillers + sequence, real, 0.0)
    if idle:
        start, stop = _tokens(cu_seqlens, sequence, real, length)
        row = 0 if cu_seqlens is not None else sequence.to(tl.int64) * length
        _fill(out, row + start, row + stop, token_size, filler)
        if checkpoints is not None:
            first = tl.load(first_checkpoints + sequence)
            end = tl.load(first_checkpoints + sequence + 1, real, count)
            _fill(checkpoints, first, end, state_size, filler)


@triton.jit(do_not_specialize=[*SIZES, "count", "segments"])
def _prefill_finish(
    out: tl.tensor,
    checkpoints: Value,
    cu_seqlens: Value,
    pool_slots: Value,
    fillers: Value,
    first_checkpoints: Value,
    length: tl.tensor,
    sequences: tl.tensor,
    count: tl.tensor,
    token_size: tl.tensor,
    state_size: tl.tensor,
    h_split: Value,
    pool: Value,
    packing: Value,
    segments: Value,
    span: Value,
    max_unsplit: Value,
    splits: Value,
    heads: Value,
    CHUNK: tl.constexpr,
    V: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """The first programs fill. With `h_split`, more move split sequences' states to the pool."""
    later = tl.program_id(0) - sequences - 1
    if later < 0:
        _fill_idle(
            out,
            checkpoints,
            cu_seqlens,
            pool_slots,
            fillers,
            first_checkpoints,
            length,
            sequences,
            count,
            token_size,
            state_size,
        )
    elif h_split is not None:
        BLOCKS: tl.constexpr = (V + _ROWS - 1) // _ROWS
        work = later * tl.num_programs(1) + tl.program_id(1)
        index, head, row = work // BLOCKS // heads, work // BLOCKS % heads, work % BLOCKS * _ROWS
        if index < segments:
            segment = segment_at(
                index, packing, length, sequences, span, max_unsplit, splits, CHUNK
            )
            slot = tl.load(pool_slots + 2 * segment.sequence + 1)
            if segment.exists & (segment.later == 0) & (slot >= 0):
                state = load_state(h_split, segment.start_point, head, row, _ROWS, K)
                store_state(far_apart(pool), slot, head, row, state)


class PrefillKernels:
    """Making one launches the first kernel. Call `finish` after the scan."""

    def __init__(self, call: Forward, chunks: Chunks) -> None:
        self._call, self.scan, empty = call, PrefillTables(), call.out.new_empty
        tables: dict[str, Any] = dict.fromkeys(["pool_slots", "fillers", "first_checkpoints"])
        if call.indices is not None:
            tables["pool_slots"] = empty(chunks.sequences, 2, dtype=torch.int32)
            tables["fillers"] = empty(chunks.sequences, dtype=torch.float32)
            self.scan = PrefillTables(tables["pool_slots"])
        if call.checkpoints is not None:
            tables["first_checkpoints"] = empty(chunks.sequences + 1, dtype=torch.int32)
            self.scan = self.scan._replace(
                checkpoints=values_first(call.checkpoints.states, call.p.state_v_first),
                checkpoint_rows=empty(chunks.slots, dtype=torch.int32),
                every=call.checkpoints.every,
            )
        self._shared: dict[str, Any] = tables | {
            "cu_seqlens": chunks.cu_seqlens,
            "length": chunks.length,
            "sequences": chunks.sequences,
        }
        indices = call.indices or NO_POOL
        requests = requests_operand(chunks.cu_seqlens, indices)
        strided = requests.cu_seqlens, requests.state_indices, requests.has_initial_state
        launch(
            _prefill_tables,
            (chunks.sequences + 1,),
            indices.state_indices,
            indices.has_initial_state,
            (*(x and x[1] for x in strided), requests.pad_slot_id),
            checkpoint_rows=self.scan.checkpoint_rows,
            pool_size=0 if call.indices is None else call.p.initial_state.shape[0],
            every=0 if call.checkpoints is None else call.checkpoints.every,
            CHUNK=chunks.size,
            **self._shared,
        )

    def finish(self, out: Tensor, splits: SplitPoints | None) -> None:
        """`out [B, T, H, …]` is dense. `splits` is None if no length would be split."""
        p, checkpoints = self._call.p, self._call.checkpoints
        heads, key, value = p.v.shape[2], p.k.shape[3], p.v.shape[3]
        programs = self._shared["sequences"] + 1
        moved: dict[str, Any] = dict.fromkeys(_MOVING.split())
        if splits is not None and self.scan.pool_slots is not None:
            programs += cdiv(
                splits.first_pass_segments * heads * cdiv(value, _ROWS.value), _STRIPES
            )
            moved = splits.arguments(heads) | {
                "h_split": state_operand(self._call.saved.h_split),
                "pool": state_operand(values_first(p.initial_state, p.state_v_first)),
                "segments": splits.first_pass_segments,
                "V": int(value),
                "K": block_width(key),
            }
        launch(
            _prefill_finish,
            (programs, _STRIPES),
            out,
            checkpoints and checkpoints.states,
            count=0 if checkpoints is None else checkpoints.states.shape[0],
            token_size=heads * out.shape[3],
            state_size=heads * key * value,
            **self._shared | moved,
        )
