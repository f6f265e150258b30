"""The checked arguments that a backend gets. All tensors are `[B, H, T, D]` unless noted."""

from typing import NamedTuple

from torch import Tensor


class Pooling(NamedTuple):
    k: Tensor
    v: Tensor
    mu: Tensor
    """`[1, Hkv, 1, D]` in the accumulator's type, like `phi`."""
    phi: Tensor
    hidden: Tensor | None
    """`[B, T]`: True leaves a token out."""
    bounds: Tensor | None
    """The table of `_documents`."""
    scale: float
    window: int
    chunk: int


POOLING = (
    "Tensor k, Tensor v, Tensor mu, Tensor phi, Tensor? hidden, Tensor? bounds, "
    "float scale, SymInt window, SymInt chunk"
)


class Aggregation(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    pooled_k: Tensor
    """It may have no rows, like `pooled_v`."""
    pooled_v: Tensor
    window_mask: Tensor | None
    chunk_mask: Tensor | None
    bounds: Tensor | None
    """The table of `_documents`. It never comes together with a mask."""
    scale: float
    window: int
    chunk: int


AGGREGATION = (
    "Tensor q, Tensor k, Tensor v, Tensor pooled_k, Tensor pooled_v, Tensor? window_mask, "
    "Tensor? chunk_mask, Tensor? bounds, float scale, SymInt window, SymInt chunk"
)
