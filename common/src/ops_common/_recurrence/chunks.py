"""Finding a slot's tokens inside a kernel. `plan` says how slots are numbered."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ops_common._launch import pointer_operand
from ops_common._launcher import launch
from ops_common._recurrence.plan import slot_count
from ops_common._sizes import cdiv
from ops_common._tile import Value, open_rows, store_tile

_TABLE_BLOCK = 128
_TAIL_STRIPES = 8


@triton.jit
def last_start(
    offsets: tl.tensor, sequences: tl.tensor, target: tl.tensor, CHUNK: tl.constexpr
) -> tl.tensor:
    """The last sequence that starts at or before a slot, or with no `CHUNK` a token."""
    low = 0 * target
    remaining = sequences
    while remaining > 1:
        half = remaining // 2
        start = tl.load(offsets + low + half)
        if CHUNK is not None:
            start = start // CHUNK + low + half
        low = tl.where(start <= target, low + half, low)
        remaining -= half
    return low


@triton.jit(do_not_specialize=["sequences", "slots"])
def _chunk_table(
    offsets: tl.tensor,
    table: tl.tensor,
    sequences: tl.tensor,
    slots: tl.tensor,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    slot = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    sequence = last_start(offsets, sequences, slot, CHUNK)
    first, end = tl.load(offsets + sequence), tl.load(offsets + sequence + 1)
    start = tl.maximum(first + (slot - first // CHUNK - sequence) * CHUNK, 0)
    tl.store(table + 2 * slot, start, mask=slot < slots)
    tl.store(table + 2 * slot + 1, tl.minimum(start + CHUNK, end), mask=slot < slots)


@triton.jit
def chunk_at(slot: tl.tensor, table: Value, length: tl.tensor, CHUNK: tl.constexpr) -> Value:
    """A slot's batch row, first token and end. An empty slot has `start >= stop`."""
    if table is None:
        per_row = tl.cdiv(length, CHUNK)
        batch = slot // per_row
        start = slot % per_row * CHUNK
        stop = tl.minimum(start + CHUNK, length)
    else:
        batch = 0 * slot
        start, stop = tl.load(table + 2 * slot), tl.load(table + 2 * slot + 1)
    return batch, start, stop


@triton.jit(do_not_specialize=["sequences", "length"])
def _clear_tail(x: Value, offsets: tl.tensor, sequences: tl.tensor, length: tl.tensor) -> None:
    rows = open_rows(x, 0, tl.program_id(0))
    first = tl.load(offsets + sequences) + 64 * tl.program_id(1)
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
    offsets: Tensor | None
    table: Tensor | None

    @property
    def arguments(self) -> dict[str, Any]:
        """What a kernel needs for `chunk_at`."""
        return {"table": self.table, "length": self.length, "CHUNK": self.size}

    def clear_tail(self, *outputs: Tensor) -> None:
        """Zero the rows past the last offset in aligned `[1, H, T, D]` tensors."""
        for x in outputs if self.offsets is not None else ():
            launch(
                _clear_tail,
                (x.shape[1], _TAIL_STRIPES),
                pointer_operand(x),
                self.offsets,
                self.sequences,
                self.length,
            )

    def fill_table(self) -> None:
        if self.offsets is not None:
            grid = (cdiv(self.slots, _TABLE_BLOCK),)
            sizes = self.sequences, self.slots, self.size, _TABLE_BLOCK
            launch(_chunk_table, grid, self.offsets, self.table, *sizes)


def find_chunks(
    batch: int, length: int, offsets: Tensor | None, size: int, table: Tensor | None = None
) -> Chunks:
    """`offsets` come from `own_offsets` and hold a sequence at least. `table` is `[slots, 2]`."""
    packed = None if offsets is None else offsets.shape[0] - 1
    slots = slot_count(batch, length, packed, size)
    if offsets is not None and table is None:
        table = offsets.new_empty(slots, 2)
    return Chunks(size, batch, length, packed or batch, slots, offsets, table)
