"""What ranks exchange under context parallelism: summaries, and their gradients on the way back.

Windows never cross shards. So a rank's queries need only the summaries of the ranks before it, and
to know how far back its first document goes. Summaries are sent as `[S, B, Hkv, D + Dv]`: with time
first, the shards joined end to end are the whole row's.
"""

from typing import Any

import torch
from torch import Tensor

from ops_common._runtime.distributed import Group, all_gather, find_group, reduce_scatter
from ops_common._runtime.plans import opaque


def keys_and_values(joined: Tensor, key: int) -> list[Tensor]:
    """Two `[B, Hkv, S, …]` views of the exchanged tensor."""
    rows = joined.permute(1, 2, 0, 3)
    return [rows.narrow(3, 0, key), rows.narrow(3, key, rows.shape[3] - key)]


def _reach_back(group: Group, doc_ids: Tensor, doc_bounds: Tensor) -> Tensor:
    """For each row, how many tokens of its first document are on earlier ranks."""
    ids, length = doc_ids.long(), doc_ids.shape[1]
    last_run = torch.stack([ids[:, -1], length - doc_bounds[:, -1, 0]])
    theirs, tokens = all_gather(group, last_run)[: group.rank()].flip(0).unbind(1)
    tokens = tokens * (theirs == ids[:, 0])
    broken = tokens < length
    return (tokens * (broken.cumsum(0) == broken)).sum(0)


@opaque
def share(name: str, pooled: list[Tensor], joined: Tensor, doc_ids: Any, doc_bounds: Any) -> None:
    """Gather all ranks' summaries, and correct the first documents' starts in `doc_bounds`."""
    group = find_group(name)
    all_gather(group, torch.cat([x.permute(2, 0, 1, 3) for x in pooled], 3), joined)
    if doc_bounds is not None:
        start = doc_bounds[..., 0]
        start -= (start == 0) * _reach_back(group, doc_ids, doc_bounds)[:, None]


@opaque
def _sum_over_ranks(name: str, grads: list[Tensor], own: Tensor) -> None:
    group = find_group(name)
    joined = own.new_zeros(group.size(), *own.shape)
    parts = keys_and_values(joined.flatten(0, 1), grads[0].shape[3])
    for part, grad in zip(parts, grads, strict=True):
        part[:, :, : grad.shape[2]] = grad
    reduce_scatter(group, joined, own)


def return_gradients(name: str, grads: list[Tensor], summaries: int) -> list[Tensor]:
    """From this rank's gradients of the first summaries, to all ranks' of its own `summaries`."""
    if not name:
        return grads
    batch, heads, _, key = grads[0].shape
    own = grads[0].new_empty(summaries, batch, heads, key + grads[1].shape[3])
    _sum_over_ranks(name, grads, own)
    return keys_and_values(own, key)
