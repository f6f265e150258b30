"""What the operator is given, and what its Triton forward leaves for the backward."""

from typing import NamedTuple

import torch
from torch import Tensor

from ops_common._linear.split import ChunkTable, allocate_cuts, allocate_table, plan_scan
from ops_common._runtime.dtypes import working_type
from ops_common._runtime.sizes import padded


class DeltaRule(NamedTuple):
    """Tensors are `[B, T, H, …]`, and the first five have one type."""

    q: Tensor
    k: Tensor
    v: Tensor
    a: Tensor
    b: Tensor
    w: Tensor
    initial: Tensor | None
    cu_seqlens: Tensor | None
    scale: float
    decay: str
    """What `w` is."""
    v_first: bool

    @property
    def per_token(self) -> dict[str, Tensor]:
        return {"q": self.q, "k": self.k, "v": self.v, "a": self.a, "b": self.b, "w": self.w}


SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor a, Tensor b, Tensor w, Tensor? initial, "
    "Tensor? cu_seqlens, float scale, str decay, bool v_first"
)


class Saved(NamedTuple):
    totals: Tensor
    """`[slots, H, 1, K]`: each chunk's whole log decay."""
    hard: Tensor
    """`[slots, H]`: non-zero for the chunks that `_kernels.levels` describes."""
    inverses: Tensor
    """`[B, H, T, chunk]`: T."""
    states: Tensor
    """`[slots, H, K, V]`: each chunk's incoming state. It is empty with no backward to come."""
    updates: Tensor
    """`[B, H, T, V]`: U, likewise."""
    carried: Tensor
    maps: Tensor
    """These two come from `allocate_cuts`."""
    bounds: Tensor | None = None
    offsets: Tensor | None = None

    @property
    def table(self) -> ChunkTable:
        return ChunkTable(self.bounds, self.offsets)


def allocate_saved(p: DeltaRule, training: bool, sharded: bool) -> Saved:
    plan, (batch, length, heads, _) = plan_scan(p.k, p.v), p.v.shape
    slots, key, value = plan.slots(p.cu_seqlens), padded(p.k.shape[3]), padded(p.v.shape[3])
    working = working_type(p.v.dtype)
    return Saved(
        p.v.new_empty(slots, heads, 1, key, dtype=torch.float32),
        p.v.new_empty(slots, heads, dtype=torch.int32),
        p.v.new_empty(batch, heads, length, plan.chunk, dtype=working),
        p.v.new_empty((slots, heads, key, value) if training else 0, dtype=working),
        p.v.new_empty((batch, heads, length, value) if training else 0, dtype=working),
        *allocate_cuts(p.k, p.v, sharded),
        *allocate_table(p.cu_seqlens, p.v, plan.chunk),
    )
