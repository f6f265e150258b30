"""The checked arguments that a backend gets. All tensors are `[B, H, T, D]` unless noted.

`doc_bounds` tells both backends how a packed row is divided. It is int32 `[B, T, 3]`. For each
token it holds the start and the stop of the token's document (or run of padding), and the origin
that windows and chunks are counted from: 0 for `doc_ids`, the start for `cu_seqlens`, and −1 for
padding. In one part of a rank's shard, the last document stops one token past the end, since later
parts may read its last summaries. `_context_parallel` gives the first document a negative start.
"""

from typing import Any, NamedTuple

from torch import Tensor


class Pooling(NamedTuple):
    k: Tensor
    v: Tensor
    mu: Tensor
    """`[1, Hkv, 1, D]` in the accumulator's type, like `phi`."""
    phi: Tensor
    hidden: Tensor | None
    """`[B, T]`: True leaves a token out."""
    doc_bounds: Tensor | None
    scale: float
    window: int
    chunk: int


class Saved(NamedTuple):
    """What the Triton pooling saves for its backward, all in float32."""

    mean_k: Any
    mean_v: Any
    log_totals: Any
    """`[B, H, summaries, 2]`: the log₂ normalisers of α and ω."""
    logits: Any
    """`[B, H, T, 2]`: the base-2 logits of α and ω."""


class Aggregation(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    pooled_k: Tensor
    """It may have no rows, like `pooled_v`."""
    pooled_v: Tensor
    window_mask: Tensor | None
    chunk_mask: Tensor | None
    doc_bounds: Tensor | None
    """It never comes together with a mask."""
    scale: float
    window: int
    chunk: int
    earlier: int | None
    """In one part of a rank's shard, how many of the summaries are those of earlier parts."""


class Decoding(NamedTuple):
    """The first three have the cache's type. `_cache` describes the last three tensors."""

    q: Any
    """None when drafts are accepted. They have been attended already."""
    k: Tensor
    v: Tensor
    mu: Tensor
    """`[1, Hkv, 1, D]` in any float type, like `phi`."""
    phi: Tensor
    counts: Tensor | None
    """int32 `[B]`: each row's real tokens, if there is a mask."""
    order: Tensor | None
    """`[B, n]`: the real tokens and then the rest. It comes with `counts`, unless n is 1."""
    keys: Tensor
    values: Tensor
    positions: Tensor
    scale: float
    window: int
    chunk: int
    max_len: int
    empty: bool = False
    """Whether the host knows that every position is 0. It never comes with `counts`."""

    @property
    def summaries(self) -> int:
        return self.keys.shape[2] - self.window - 1


class Drafts(NamedTuple):
    """What a cache keeps of its last tree, so that a path can be appended later."""

    k: Tensor
    """`[B, Hkv, capacity, D]`, padded like the cache. So is `v`."""
    v: Tensor
    mu: Tensor
    """`[1, Hkv, 1, D]`, padded and in the accumulator's type. So is `phi`."""
    phi: Tensor
    parents: Tensor
    """int32 `[B, capacity]`, with `UNUSED` for a node that is masked or deeper than the room."""
    scored: Tensor
    """int32 `[B, 2]`: the row's position when it was scored, and n.

    The position is −1 after a bad parent or a reset. Appending leaves the drafts alone: they are
    stale once the row's position differs from this one.
    """


UNUSED = -2


class Tree(NamedTuple):
    """The shape of the tree whose nodes are a `Decoding`'s tokens."""

    parents: Tensor
    """`[B, n]`, as the caller gave it."""
    real: Tensor | None
    """Dense bool `[B, n]`, if there is a mask."""
