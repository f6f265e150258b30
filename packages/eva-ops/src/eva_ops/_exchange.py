"""What ranks exchange under context parallelism: summaries, and their gradients on the way back.

Windows never cross shards. So a rank's queries need only the summaries of the ranks before it, and
to know how far back its first document goes. Summaries travel as `[S, B, Hkv, D + Dv]`: with time
first, the shards joined end to end are the whole row's.
"""

from typing import Any

import torch
from torch import Tensor

from ops_common._library import define
from ops_common._shards import Group, agree, all_gather, find_group, reduce_scatter


def keys_and_values(joined: Tensor, key: int) -> list[Tensor]:
    """Two `[B, Hkv, S, …]` views of summaries as they travel."""
    rows = joined.permute(1, 2, 0, 3)
    return [rows[..., :key], rows[..., key:]]


def _reach_back(group: Group, doc_ids: Tensor, bounds: Tensor) -> Tensor:
    """For each row, how many tokens of its first document are on earlier ranks."""
    ids, length = doc_ids.long(), doc_ids.shape[1]
    last_run = torch.stack([ids[:, -1], length - bounds[:, -1, 0]])
    theirs, tokens = all_gather(group, last_run)[: group.rank()].flip(0).unbind(1)
    tokens = tokens * (theirs == ids[:, 0])
    broken = tokens < length
    return (tokens * (broken.cumsum(0) == broken)).sum(0)


def _allocate(
    group: str, ranks: int, q: Tensor, pooled: list[Tensor], doc_ids: Any, bounds: Any, *rest: Any
) -> list[Tensor]:
    batch, heads, summaries, key = pooled[0].shape
    joined = q.new_empty(ranks * summaries, batch, heads, key + pooled[1].shape[3])
    return [joined] if bounds is None else [joined, torch.empty_like(bounds)]


def _fill(
    outputs: list[Tensor],
    name: str,
    ranks: int,
    q: Tensor,
    pooled: list[Tensor],
    doc_ids: Any,
    bounds: Tensor | None,
    *settings: Any,
) -> None:
    group = find_group(name)
    names = "scale", "window_size", "chunk_size", "backend", "requires_grad"
    call = {"op": "eva_attention", "q": q, "doc_ids": doc_ids} | dict(
        zip(names, settings, strict=True)
    )
    agree(group, q.device, **call, kv_heads=pooled[1].shape[1], value_size=pooled[1].shape[3])
    if q.numel() == 0:
        return
    all_gather(group, torch.cat([x.permute(2, 0, 1, 3) for x in pooled], 3), outputs[0])
    if bounds is not None:
        start = outputs[1].copy_(bounds)[..., 0]
        start -= (start == 0) * _reach_back(group, doc_ids, bounds)[:, None]


# All ranks' summaries, and `bounds` with the first documents' true starts.
share = define(
    "eva_share",
    "str group, int ranks, Tensor q, Tensor[] pooled, Tensor? doc_ids, Tensor? bounds, "
    "float scale, SymInt window, SymInt chunk, str backend, bool training",
    _allocate,
    _fill,
)


def return_gradients(name: str, grads: list[Tensor], summaries: int) -> list[Tensor]:
    """From this rank's gradients of the first summaries, to all ranks' of its own `summaries`."""
    if not name:
        return grads
    group, (batch, heads, _, key) = find_group(name), grads[0].shape
    joined = grads[0].new_zeros(group.size(), summaries, batch, heads, key + grads[1].shape[3])
    for part, grad in zip(keys_and_values(joined.flatten(0, 1), key), grads, strict=True):
        part[:, :, : grad.shape[2]] = grad
    return keys_and_values(reduce_scatter(group, joined), key)
