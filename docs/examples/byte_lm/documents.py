"""Keeping the documents of a packed row apart."""

import shards
from torch import Tensor, nn


def earlier(x: Tensor, steps: int, doc_ids: Tensor) -> Tensor:
    """For each token of `[B, T, C]`, the one `steps` before it in its document, or else zeros.

    `x` may be a shard, and `doc_ids` are always those of whole rows.
    """
    same = nn.functional.pad(doc_ids, (steps, 0))[:, : doc_ids.shape[1]] == doc_ids
    return shards.with_preceding(x, steps)[:, : x.shape[1]] * shards.own(same)[..., None]


def end_to_end(x: Tensor) -> Tensor:
    """`[B, T, C]` as the one row that goes with `cu_seqlens`."""
    return x.flatten(0, 1)[None]


def document_offsets(doc_ids: Tensor) -> Tensor:
    """`cu_seqlens` for the batch's rows laid end to end."""
    starts = doc_ids.diff(prepend=doc_ids[:, :1] - 1).flatten().nonzero()[:, 0]
    return nn.functional.pad(starts, (0, 1), value=doc_ids.numel())
