"""What the operators are given, and the sizes of what the Triton backend keeps for the backward."""

from typing import NamedTuple

import torch
from torch import Tensor

from ops_common._linear.split import ChunkTable, allocate_cuts, allocate_table, plan_scan
from ops_common._runtime.dtypes import working_type

# What A_log has beyond this is added to the softplus' argument instead, so that e^A_log is finite.
# That changes nothing: either the softplus is an exponential there, or the state is wiped anyway.
LARGEST_A_LOG = 40.0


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
    def gates(self) -> tuple[Tensor | None, ...]:
        return self.g, self.beta, self.A_log, self.dt_bias


DELTA_RULE = (
    "Tensor q, Tensor k, Tensor v, Tensor? g, Tensor? beta, Tensor? A_log, Tensor? dt_bias, "
    "Tensor? initial, Tensor? cu_seqlens, float scale, int sigmoid, bool l2norm, bool v_first"
)

VECTORS = 8


class Saved(NamedTuple):
    """The Triton forward's work that the backward uses again."""

    vectors: Tensor
    """`[slots, HV, VECTORS, chunk]`: see `_kernels.vectors`."""
    matrices: Tensor
    """`[slots, HV, 2 × chunk, chunk]`: T above P."""
    carried: Tensor
    maps: Tensor
    """These two come from `allocate_cuts`."""
    bounds: Tensor | None = None
    offsets: Tensor | None = None

    @property
    def table(self) -> ChunkTable:
        return ChunkTable(self.bounds, self.offsets)


def allocate_saved(p: DeltaRule, training: bool, sharded: bool) -> Saved:
    plan, heads = plan_scan(p.k, p.v), p.v.shape[2]
    slots = plan.slots(p.cu_seqlens)
    return Saved(
        p.v.new_empty(slots, heads, VECTORS, plan.chunk, dtype=torch.float32),
        p.v.new_empty(slots, heads, 2 * plan.chunk, plan.chunk, dtype=working_type(p.v.dtype)),
        *allocate_cuts(p.k, p.v, sharded),
        *allocate_table(p.cu_seqlens, p.v, plan.chunk),
    )


class Representation(NamedTuple):
    """Tensors are `[B, T, H, …]` with one head count, and `beta` is float32 or float64."""

    k: Tensor
    v: Tensor
    beta: Tensor
    cu_seqlens: Tensor | None
    chunk: int


REPRESENTATION = "Tensor k, Tensor v, Tensor beta, Tensor? cu_seqlens, SymInt chunk"
