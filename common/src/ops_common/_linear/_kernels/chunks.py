"""Finding a slot's tokens inside a kernel. `split` says how slots are numbered."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import ASSERTING, pointer_operand
from ops_common._kernels.tile import Value, load_cu_seqlens, open_rows, store_tile
from ops_common._linear.split import slot_count
from ops_common._runtime.sizes import cdiv

_TABLE_BLOCK = 128
_TAIL_STRIPES = 8


@triton.jit
def last_start(
    cu_seqlens: tl.tensor, sequences: tl.tensor, target: tl.tensor, CHUNK: tl.constexpr
) -> tl.tensor:
    """The last sequence that starts at or before `target`: a slot, or with no `CHUNK` a token."""
    low = 0 * target
    remaining = sequences
    while remaining > 1:
        half = remaining // 2
        start = tl.load(cu_seqlens + low + half)
        if CHUNK is not None:
            start = start // CHUNK + low + half
        low = tl.where(start <= target, low + half, low)
        remaining -= half
    return low


@triton.jit(do_not_specialize=["cu_seqlens", "sequences", "slots", "length"])
def _chunk_table(
    cu_seqlens: tl.tensor,
    copy: tl.tensor,
    chunk_bounds: tl.tensor,
    sequences: tl.tensor,
    slots: tl.tensor,
    length: tl.tensor,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    slot = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(
        copy + slot, load_cu_seqlens(cu_seqlens, slot, sequences, length), mask=slot <= sequences
    )
    sequence = last_start(cu_seqlens, sequences, slot, CHUNK)
    first, end = tl.load(cu_seqlens + sequence), tl.load(cu_seqlens + sequence + 1)
    start = tl.maximum(first + (slot - first // CHUNK - sequence) * CHUNK, 0)
    tl.store(chunk_bounds + 3 * slot, start, mask=slot < slots)
    tl.store(chunk_bounds + 3 * slot + 1, tl.minimum(start + CHUNK, end), mask=slot < slots)

    # Here `slot` counts sequences. Each takes its rank among this program's, longest first.
    real = slot < sequences
    size = tl.load(cu_seqlens + slot + 1, real, -1) - tl.load(cu_seqlens + slot, real, 0)
    size, own = size.to(tl.int32), slot[:, None]
    ahead = tl.where(
        slot[None, :] < own, size[None, :] >= size[:, None], size[None, :] > size[:, None]
    )
    rank = tl.program_id(0) * BLOCK + tl.sum((ahead & real[None, :]).to(tl.int32), 1)
    tl.store(chunk_bounds + 3 * rank + 2, slot, mask=real)


@triton.jit
def nth_to_start(chunk_bounds: tl.tensor, n: tl.tensor) -> tl.tensor:
    """A packed row's scans start their longest sequences first, so that those end in time."""
    return tl.load(chunk_bounds + 3 * n + 2)


@triton.jit
def chunk_at(slot: tl.tensor, chunk_bounds: Value, length: tl.tensor, CHUNK: tl.constexpr) -> Value:
    """A slot's batch row, first token and end. An empty slot has `start >= stop`."""
    if chunk_bounds is None:
        per_row = tl.cdiv(length, CHUNK)
        batch = slot // per_row
        start = slot % per_row * CHUNK
        stop = tl.minimum(start + CHUNK, length)
    else:
        batch = 0 * slot
        start, stop = tl.load(chunk_bounds + 3 * slot), tl.load(chunk_bounds + 3 * slot + 1)
    return batch, start, stop


@triton.jit(do_not_specialize=["sequences", "length"])
def _clear_tail(
    outputs: Value, cu_seqlens: tl.tensor, sequences: tl.tensor, length: tl.tensor
) -> None:
    """Each output is a pointer operand and its number of heads."""
    head, first = tl.program_id(0), tl.load(cu_seqlens + sequences) + 64 * tl.program_id(1)
    for i in tl.static_range(len(outputs)):
        if head < outputs[i][1]:
            rows = open_rows(outputs[i][0], 0, head)
            for start in range(first, length, 64 * tl.num_programs(1)):
                for column in range(0, rows.width, 32):
                    store_tile(rows, start, length, tl.zeros([64, 32], tl.float32), column)


class Chunks(NamedTuple):
    """One call's chunks."""

    size: int
    batch: int
    length: int
    sequences: int
    slots: int
    cu_seqlens: Tensor | None
    chunk_bounds: Tensor | None

    @property
    def arguments(self) -> dict[str, Any]:
        """What a kernel needs for `chunk_at`."""
        return {"chunk_bounds": self.chunk_bounds, "length": self.length, "CHUNK": self.size}

    def clear_tail(self, *outputs: Tensor | None) -> None:
        """Zero the rows past the last offset, in aligned `[1, H, T, D]` or dense `[1, T, H]`."""
        if self.cu_seqlens is None:
            return
        operands = tuple(
            (pointer_operand(x), x.shape[1])
            if x.dim() == 4
            else ((x, 0, 0, x.shape[2], x.shape[2]), 1)
            for x in outputs
            if x is not None
        )
        grid = max(heads for _, heads in operands), _TAIL_STRIPES
        launch(_clear_tail, grid, operands, self.cu_seqlens, self.sequences, self.length)


def fill_chunk_table(cu_seqlens: Tensor | None, table: Any, length: int, size: int) -> None:
    """One launch checks `cu_seqlens` and fills `table`, which has a `ChunkTable`'s fields."""
    if cu_seqlens is not None and table.chunk_bounds is not None:
        sequences, slots = cu_seqlens.shape[0] - 1, table.chunk_bounds.shape[0]
        launch(
            _chunk_table,
            (cdiv(slots + 1, _TABLE_BLOCK),),
            *(cu_seqlens.contiguous(), table.cu_seqlens, table.chunk_bounds),
            *(sequences, slots, length, size, _TABLE_BLOCK),
            **ASSERTING,
        )


def find_chunks(batch: int, length: int, size: int, table: Any) -> Chunks:
    """A packed row holds at least one sequence."""
    packed = None if table.cu_seqlens is None else table.cu_seqlens.shape[0] - 1
    slots, sequences = slot_count(batch, length, packed, size), batch if packed is None else packed
    return Chunks(size, batch, length, sequences, slots, table.cu_seqlens, table.chunk_bounds)
