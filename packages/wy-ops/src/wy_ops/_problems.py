"""What the operators are given, and the sizes of what the Triton backend keeps for the backward."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ops_common._recurrence.plan import Split, cut_capacity, most_segments, plan_split, slot_count
from ops_common._sizes import cdiv, padded


class DeltaRule(NamedTuple):
    """Tensors are `[B, T, H, …]`, and q, k and v have one type."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor | None
    beta: Tensor | None
    A_log: Tensor | None
    """If given, `g` is raw."""
    dt_bias: Tensor | None
    initial: Tensor | None
    cu_seqlens: Tensor | None
    scale: float
    sigmoid: int
    """`beta` is this many times its sigmoid, or itself for 0."""
    l2norm: bool
    v_first: bool

    @property
    def optional(self) -> tuple[Tensor | None, ...]:
        """The float tensors that may be absent."""
        return self.g, self.beta, self.A_log, self.dt_bias, self.initial

    @property
    def packed(self) -> int | None:
        """The number of sequences in a packed row."""
        return None if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    @property
    def chunk(self) -> int:
        """The largest that lets every card hold a chunk's whole keys and queries."""
        row = self.k.shape[3] * self.k.itemsize
        return 64 if self.k.itemsize == 2 and row <= 256 else 32 if row <= 512 else 16

    @property
    def _scan_programs(self) -> int:
        return self.v.shape[2] * cdiv(self.v.shape[3], 128)

    @property
    def cuttable(self) -> bool:
        """Whether some length would be cut. Such a call compiles that path at any length."""
        return most_segments(self.v.shape[0], self._scan_programs, self.v.device) > 1

    @property
    def split(self) -> Split:
        batch, length = self.v.shape[:2]
        return plan_split(batch, length, self._scan_programs, self.chunk, self.v.device)


DELTA_RULE = (
    "Tensor q, Tensor k, Tensor v, Tensor? g, Tensor? beta, Tensor? A_log, Tensor? dt_bias, "
    "Tensor? initial, Tensor? cu_seqlens, float scale, int sigmoid, bool l2norm, bool v_first"
)


def state_shape(k: Tensor, v: Tensor, cu_seqlens: Tensor | None, v_first: bool) -> list[int]:
    sequences = v.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    sizes = [v.shape[3], k.shape[3]] if v_first else [k.shape[3], v.shape[3]]
    return [sequences, v.shape[2], *sizes]


VECTORS = 8


class Prepared(NamedTuple):
    """The Triton forward's work that the backward uses again."""

    vectors: Tensor
    """`[slots, HV, VECTORS, chunk]`: see `_kernels.vectors`."""
    matrices: Tensor
    """`[slots, HV, 2 × chunk, chunk]`: T above P."""
    carried: Tensor
    """`[cuts, HV, V, K]`: the state at each cut."""
    maps: Tensor
    """`[cuts, HV, K, K]`: Mᵀ of the segment that ends at each cut."""
    table: Tensor | None = None
    """In a packed row, each slot's first token and end."""


def allocate_prepared(p: DeltaRule) -> Prepared:
    batch, length, heads, value = p.v.shape
    chunk, key = p.chunk, padded(p.k.shape[3])
    slots = slot_count(batch, length, p.packed, chunk)
    # `torch.compile` specialises on sizes 0 and 1, so these have two entries to spare.
    cuts = cut_capacity(batch, length, p._scan_programs, p.v.device) + 2
    single = functools.partial(p.v.new_empty, dtype=torch.float32)
    return Prepared(
        single(slots, heads, VECTORS, chunk),
        p.v.new_empty(slots, heads, 2 * chunk, chunk),
        single(cuts, heads, padded(value), key),
        single(cuts, heads, key, key),
        None if p.cu_seqlens is None else p.cu_seqlens.new_empty(slots, 2),
    )


class Representation(NamedTuple):
    """Tensors are `[B, T, H, …]` with one head count, and `beta` is float32 or float64."""

    k: Tensor
    v: Tensor
    beta: Tensor
    cu_seqlens: Tensor | None
    chunk: int


REPRESENTATION = "Tensor k, Tensor v, Tensor beta, Tensor? cu_seqlens, SymInt chunk"
