"""How many chunks a call has, and where it splits long sequences. Shapes alone decide both.

**Slots.** Whatever is stored for each chunk is indexed by the chunk's slot. In a plain batch, the
rows' chunks take the slots in order. In a packed row, sequence n's chunks start at slot
`cu_seqlens[n] // chunk + n`. That leaves room for its partial chunk, and may leave a slot empty.

**Split points.** A scan has one program for each sequence and head, too few to fill a GPU when
sequences are long and heads few. A long sequence is then split every `span` tokens into segments,
which are scanned in parallel. A row's split points are at least `span` apart, so the one before
token p can be numbered `p // span - 1` without knowing the other sequences. Under context
parallelism a shard's two ends are split points too, and take the first and last numbers.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ops_common._runtime.sizes import cdiv, padded

# Every chunk size divides this one.
LARGEST_CHUNK = 64
# Below these lengths, in tokens, the extra launches cost more than splitting saves.
SHORTEST_SPAN = 1024
LONGEST_UNSPLIT = 4096
# Below this many values, the host takes longer to launch a second half than the GPU to run it.
LEAST_HALVED = 2**27


class Split(NamedTuple):
    """The fields have the names of the kernels' parameters."""

    span: int
    """The tokens between two split points."""
    max_unsplit: int
    """A sequence of up to this many tokens stays whole."""
    splits: int
    """The most split points that one row can have."""


def slot_count(batch: int, length: int, packed: int | None, chunk: int) -> int:
    """`packed` is the number of sequences in a packed row."""
    return batch * cdiv(length, chunk) if packed is None else length // chunk + packed


class ChunkTable(NamedTuple):
    """What the kernels know of a packed row, in int32. Both are None for a plain batch."""

    chunk_bounds: Tensor | None = None
    """`[slots, 3]`: each slot's first token and end. The last column is for `nth_to_start`."""
    cu_seqlens: Tensor | None = None
    """A copy, since the caller may edit its own before the backward."""


def allocate_chunk_table(cu_seqlens: Tensor | None, rows: Tensor, chunk: int) -> ChunkTable:
    """For `rows [1, T, …]`."""
    if cu_seqlens is None:
        return ChunkTable()
    slots = slot_count(1, rows.shape[1], cu_seqlens.shape[0] - 1, chunk)
    shapes = (slots, 3), cu_seqlens.shape
    return ChunkTable(*(rows.new_empty(shape, dtype=torch.int32) for shape in shapes))


@functools.cache
def _sm_count(device: torch.device) -> int:
    if device.type != "cuda":
        return 8
    return torch.cuda.get_device_properties(device).multi_processor_count


def most_segments(batch: int, programs: int, device: torch.device) -> int:
    """Splitting doubles the work, so it is done only if the GPU would be more than half idle."""
    sm_count = _sm_count(device)
    return sm_count // programs if 0 < 2 * batch * programs < sm_count else 1


def _waves(segments: int) -> int:
    """If 3 to 7 segments would fill the GPU, twice as many are made, which run in two waves.

    The first pass lasts as long as its slowest head, which reads its whole segment even when the
    others decay quickly and stop early. Shorter segments shorten that wait.
    """
    return 2 if 2 < segments < 8 else 1


def choose_split(
    batch: int, length: int, programs: int, chunk: int, device: torch.device, sharded: bool = False
) -> Split:
    """`programs` is how many one sequence's scan has."""
    waves = _waves(segments := most_segments(batch, programs, device))
    span = torch.sym_max(cdiv(cdiv(length, waves * segments), chunk) * chunk, SHORTEST_SPAN)
    # Splitting needs two passes, so a two-way split gains nothing. Context parallelism already
    # pays for the first pass.
    max_unsplit = torch.sym_max(span if sharded else 2 * waves * span, LONGEST_UNSPLIT)
    max_unsplit = torch.sym_min(max_unsplit, length)
    return Split(span, max_unsplit, (length - 1) // span if length > max_unsplit else 0)


def split_capacity(batch: int, length: int, programs: int, device: torch.device) -> int:
    """At least `batch * choose_split(...).splits`, found with no guard on the length."""
    segments = most_segments(batch, programs, device)
    return batch * torch.sym_min(_waves(segments) * segments - 1, length // SHORTEST_SPAN)


class ScanShape(NamedTuple):
    batch: int
    length: int
    programs: int
    chunk: int
    device: torch.device
    sharded: bool
    batch_invariant: bool = False
    """Nothing is split then, since split points depend on the batch and change the rounding."""

    @property
    def splittable(self) -> bool:
        """Whether some length would be split. Such a call compiles both passes at any length."""
        if self.batch_invariant:
            return False
        return self.sharded or most_segments(self.batch, self.programs, self.device) > 1

    @property
    def split(self) -> Split:
        if self.batch_invariant:
            return Split(span=SHORTEST_SPAN, max_unsplit=self.length, splits=0)
        return choose_split(
            self.batch, self.length, self.programs, self.chunk, self.device, self.sharded
        )

    def slots(self, cu_seqlens: Tensor | None) -> int:
        packed = None if cu_seqlens is None else cu_seqlens.shape[0] - 1
        return slot_count(self.batch, self.length, packed, self.chunk)


def scan_shape(k: Tensor, v: Tensor, sharded: bool = False) -> ScanShape:
    """For `[B, T, H, …]` tensors. The chunk is the largest whose whole keys every card can hold."""
    row = k.shape[3] * k.itemsize
    chunk = 64 if k.itemsize == 2 and row <= 256 else 32 if row <= 512 else 16
    return ScanShape(
        v.shape[0], v.shape[1], v.shape[2] * cdiv(v.shape[3], 128), chunk, v.device, sharded
    )


def worth_halving(k: Tensor, v: Tensor) -> bool:
    """Whether the scans of a batch's two halves take no more waves of programs than the whole's."""
    if v.numel() < LEAST_HALVED or v.shape[0] % 2:
        return False
    shape = scan_shape(k, v)
    programs, at_once = shape.batch * shape.programs, _sm_count(v.device) * (1 + (k.shape[3] <= 64))
    return 2 * cdiv(programs // 2, at_once) == cdiv(programs, at_once)


def allocate_splits(k: Tensor, v: Tensor, sharded: bool) -> tuple[Tensor, Tensor]:
    """`h_split` and `transitions`, which have an entry for each split point and head.

    One holds the state there as `[V, K]`, and the other Mᵀ of the segment that ends there.
    """
    shape, heads, key = scan_shape(k, v), v.shape[2], padded(k.shape[3])
    # `torch.compile` specialises on sizes 0 and 1, so these have two entries to spare.
    splits = split_capacity(shape.batch, shape.length, shape.programs, shape.device) + 2
    splits += 2 * shape.batch if sharded else 0
    single = functools.partial(v.new_empty, dtype=torch.float32)
    return single(splits, heads, padded(v.shape[3]), key), single(splits, heads, key, key)
