"""How many chunks a call has, and where it cuts long sequences. Shapes alone decide both.

**Slots.** Whatever is kept for each chunk lives in a slot. In a plain batch, the rows' chunks take
the slots in order. In a packed row, sequence n's chunks start at slot `offsets[n] // chunk + n`,
which leaves room for its partial chunk, and may leave a slot empty.

**Cuts.** A scan has one program for each sequence and head, too few to fill a GPU when sequences
are long and heads few. A long sequence is then cut every `span` tokens into segments that are
scanned side by side. A row's cuts are at least `span` apart, so the one before token p can be
numbered `p // span - 1` without knowing the other sequences. A row that is one rank's shard has
two more cuts, at its ends, which take its first and last numbers.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ops_common._runtime.sizes import cdiv, padded

# Below these lengths, in tokens, the extra launches cost more than the cuts save.
SHORTEST_SPAN = 1024
LONGEST_UNCUT = 4096
# Below this many values, the host takes longer to launch a second half than the GPU to run it.
LEAST_HALVED = 2**27


class Split(NamedTuple):
    """These are also the names of the kernels' parameters."""

    span: int
    uncut: int
    """A sequence of up to this many tokens stays whole."""
    cuts: int
    """The most that one row can have."""


def slot_count(batch: int, length: int, packed: int | None, chunk: int) -> int:
    """`packed` is the number of sequences in a packed row."""
    return batch * cdiv(length, chunk) if packed is None else length // chunk + packed


class ChunkTable(NamedTuple):
    """What the kernels know of a packed row, in int32. Both are None for a plain batch."""

    bounds: Tensor | None = None
    """`[slots, 2]`: each slot's first token and end."""
    offsets: Tensor | None = None
    """A copy of `cu_seqlens`, which the caller may edit before the backward."""


def allocate_table(cu_seqlens: Tensor | None, rows: Tensor, chunk: int) -> ChunkTable:
    """For `rows [1, T, …]`."""
    if cu_seqlens is None:
        return ChunkTable()
    slots = slot_count(1, rows.shape[1], cu_seqlens.shape[0] - 1, chunk)
    shapes = (slots, 2), cu_seqlens.shape
    return ChunkTable(*(rows.new_empty(shape, dtype=torch.int32) for shape in shapes))


@functools.cache
def _processors(device: torch.device) -> int:
    if device.type != "cuda":
        return 8
    return torch.cuda.get_device_properties(device).multi_processor_count


def most_segments(batch: int, programs: int, device: torch.device) -> int:
    """Cutting doubles the work, so it takes a GPU that would be more than half idle."""
    processors = _processors(device)
    return processors // programs if 0 < 2 * batch * programs < processors else 1


def _rounds(segments: int) -> int:
    """Where few segments fill the GPU, there are twice as many, which it takes in two rounds.

    A map takes as long as its segment, also when most heads forget and leave the GPU idle.
    """
    return 2 if 2 < segments < 8 else 1


def plan_split(
    batch: int, length: int, programs: int, chunk: int, device: torch.device, sharded: bool = False
) -> Split:
    """`programs` is how many one sequence's scan has."""
    rounds = _rounds(segments := most_segments(batch, programs, device))
    span = torch.sym_max(cdiv(cdiv(length, rounds * segments), chunk) * chunk, SHORTEST_SPAN)
    # Splitting needs two passes, so a two-way split gains nothing. Context parallelism already
    # pays for the first pass.
    uncut = torch.sym_max(span if sharded else 2 * rounds * span, LONGEST_UNCUT)
    uncut = torch.sym_min(uncut, length)
    return Split(span, uncut, (length - 1) // span if length > uncut else 0)


def cut_capacity(batch: int, length: int, programs: int, device: torch.device) -> int:
    """At least `batch * plan_split(...).cuts`, by arithmetic that needs no guard on the length."""
    segments = most_segments(batch, programs, device)
    return batch * torch.sym_min(_rounds(segments) * segments - 1, length // SHORTEST_SPAN)


class Plan(NamedTuple):
    batch: int
    length: int
    programs: int
    chunk: int
    device: torch.device
    sharded: bool

    @property
    def cuttable(self) -> bool:
        """Whether some length would be cut. Such a call compiles that path at any length."""
        return self.sharded or most_segments(self.batch, self.programs, self.device) > 1

    @property
    def split(self) -> Split:
        return plan_split(*self)

    def slots(self, cu_seqlens: Tensor | None) -> int:
        packed = None if cu_seqlens is None else cu_seqlens.shape[0] - 1
        return slot_count(self.batch, self.length, packed, self.chunk)


def plan_scan(k: Tensor, v: Tensor, sharded: bool = False) -> Plan:
    """For `[B, T, H, …]` tensors. The chunk is the largest whose whole keys every card can hold."""
    row = k.shape[3] * k.itemsize
    chunk = 64 if k.itemsize == 2 and row <= 256 else 32 if row <= 512 else 16
    return Plan(
        v.shape[0], v.shape[1], v.shape[2] * cdiv(v.shape[3], 128), chunk, v.device, sharded
    )


def worth_halving(k: Tensor, v: Tensor) -> bool:
    """Whether the scans of a batch's two halves take no more rounds of the GPU than the whole's."""
    if v.numel() < LEAST_HALVED or v.shape[0] % 2:
        return False
    plan = plan_scan(k, v)
    programs, at_once = plan.batch * plan.programs, _processors(v.device) * (1 + (k.shape[3] <= 64))
    return 2 * cdiv(programs // 2, at_once) == cdiv(programs, at_once)


def allocate_cuts(k: Tensor, v: Tensor, sharded: bool) -> tuple[Tensor, Tensor]:
    """For each cut and head: the state there as `[V, K]`, and Mᵀ of the segment that ends there."""
    plan, heads, key = plan_scan(k, v), v.shape[2], padded(k.shape[3])
    # `torch.compile` specialises on sizes 0 and 1, so these have two entries to spare.
    cuts = cut_capacity(plan.batch, plan.length, plan.programs, plan.device) + 2
    cuts += 2 * plan.batch if sharded else 0
    single = functools.partial(v.new_empty, dtype=torch.float32)
    return single(cuts, heads, padded(v.shape[3]), key), single(cuts, heads, key, key)
