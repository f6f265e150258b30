"""The operators' arguments, and the sizes of what the Triton backend saves for the backward."""

from typing import NamedTuple

import torch
from torch import Tensor

from ops_common._linear.gated import TOKEN_VECTORS
from ops_common._linear.split import allocate_chunk_table, allocate_splits, scan_shape
from ops_common._runtime.dtypes import working_type
from ops_common._runtime.sizes import block_width, padded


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
    batch_invariant: bool = False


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


class Kda(NamedTuple):
    """Tensors are `[B, T, H, …]`, and q, k and v have one type."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    A_log: Tensor | None
    dt_bias: Tensor | None
    initial_state: Tensor | None
    cu_seqlens: Tensor | None
    scale: float
    gate: str
    """The form of `g`: "log" for the log decay itself, or else "softplus" or "sigmoid"."""
    lower_bound: float
    """The sigmoid's factor."""
    use_qk_l2norm_in_kernel: bool
    use_beta_sigmoid_in_kernel: bool
    allow_neg_eigval: bool
    state_v_first: bool
    batch_invariant: bool = False

    @property
    def sigmoid_factor(self) -> int:
        """β is this many times the sigmoid of `beta`. For 0 it is `beta` itself."""
        return self.use_beta_sigmoid_in_kernel + self.allow_neg_eigval


# Shorter keys are more correlated. With β near 2 and a weak decay, rounding the decayed keys to
# bfloat16 then misses the accuracy bounds, so they work in TF32 as float16 does.
_LEAST_BFLOAT16_KEY = 113


class KdaSaved(NamedTuple):
    vectors: Tensor
    """`[slots, HV, rows, chunk]`: see `_linear._kernels.gated.vectors`."""
    matrices: Tensor
    """`[slots, HV, 2 × chunk, chunk]`: the rows of T, then those of P."""
    q_read: Tensor
    """`[B, HV, T, K]`: q e^G."""
    k_read: Tensor
    """k e^G."""
    k_written: Tensor
    """k e^(G_end − G)."""
    h_split: Tensor
    transitions: Tensor
    chunk_bounds: Tensor | None = None
    cu_seqlens: Tensor | None = None

    @classmethod
    def allocate(cls, p: Kda, training: bool, sharded: bool) -> "KdaSaved":
        shape, (batch, length, heads, key) = scan_shape(p.k, p.v), p.g.shape
        slots, chunk = shape.slots(p.cu_seqlens), shape.chunk
        working = working_type(p.v.dtype) if key >= _LEAST_BFLOAT16_KEY else torch.float32
        rows = TOKEN_VECTORS + max(block_width(key), 64) // chunk
        decayed = batch, heads, length, padded(key)
        return cls(
            p.v.new_empty(slots, heads, rows, chunk, dtype=torch.float32),
            p.v.new_empty(slots, heads, 2 * chunk, chunk, dtype=working),
            p.v.new_empty(decayed, dtype=working),
            p.v.new_empty(decayed, dtype=working),
            p.v.new_empty(decayed, dtype=working),
            *allocate_splits(p.k, p.v, sharded),
            *allocate_chunk_table(p.cu_seqlens, p.v, chunk),
        )
