"""The operators' arguments, and the sizes of what the Triton backend saves for the backward."""

from typing import NamedTuple

import torch
from torch import Tensor

from ops_common._linear.split import allocate_chunk_table, allocate_splits, scan_shape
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
    initial_state: Tensor | None
    cu_seqlens: Tensor | None
    scale: float
    decay: str
    """The form of `w`: see `chunk_rwkv7`."""
    state_v_first: bool


class Saved(NamedTuple):
    totals: Tensor
    """`[slots, H, 1, K]`: the sum of the log decay over each chunk."""
    hard: Tensor
    """`[slots, H]`: each chunk's `chunk_kind`, which is 0 for a mild chunk."""
    inverses: Tensor
    """`[B, H, T, chunk]`: T."""
    states: Tensor
    """`[slots, H, K, V]`: each chunk's incoming state. It is empty outside training."""
    updates: Tensor
    """`[B, H, T, V]`: U, likewise."""
    h_split: Tensor
    transitions: Tensor
    chunk_bounds: Tensor | None = None
    cu_seqlens: Tensor | None = None

    @classmethod
    def allocate(cls, p: DeltaRule, training: bool, sharded: bool) -> "Saved":
        shape, (batch, length, heads, _) = scan_shape(p.k, p.v), p.v.shape
        slots, key, value = shape.slots(p.cu_seqlens), padded(p.k.shape[3]), padded(p.v.shape[3])
        working = working_type(p.v.dtype)
        return cls(
            p.v.new_empty(slots, heads, 1, key, dtype=torch.float32),
            p.v.new_empty(slots, heads, dtype=torch.int32),
            p.v.new_empty(batch, heads, length, shape.chunk, dtype=working),
            p.v.new_empty((slots, heads, key, value) if training else 0, dtype=working),
            p.v.new_empty((batch, heads, length, value) if training else 0, dtype=working),
            *allocate_splits(p.k, p.v, sharded),
            *allocate_chunk_table(p.cu_seqlens, p.v, shape.chunk),
        )
