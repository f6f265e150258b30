"""What ranks exchange under context parallelism: summaries, and their gradients on the way back.

Windows never cross the parts of `_layouts`. So a part's queries need only the summaries of the
parts before it, and to know how far back its first document goes, and the backends take each part
as a problem of its own. Summaries are sent as `[S, B, Hkv, D + Dv]`: with time first, the parts
joined end to end are the whole row's.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from eva_ops._layouts import gather_row, join, own_parts, reduce_row, split
from eva_ops._problems import Aggregation
from ops_common._runtime.distributed import Group, find_group
from ops_common._runtime.plans import opaque


class Part(NamedTuple):
    """One part in `eva_attention`'s backward. A row that is not sharded is a single part."""

    a: Aggregation
    out: Tensor
    lse: Tensor
    d_out: Tensor
    saved: list[Tensor]
    dq: Tensor
    """The part's view of the gradient, to be filled like `dk` and `dv`."""
    dk: Tensor
    dv: Tensor


def keys_and_values(joined: Tensor, key: int) -> list[Tensor]:
    """Two `[B, Hkv, S, …]` views of the exchanged tensor."""
    rows = joined.permute(1, 2, 0, 3)
    return [rows.narrow(3, 0, key), rows.narrow(3, key, rows.shape[3] - key)]


def _reach_back(group: Group, layout: str, doc_ids: Tensor, doc_bounds: list[Tensor]) -> None:
    """Move the start of each part's first document back by its tokens in the earlier parts."""
    parts, length = split(doc_ids.long(), 1, len(doc_bounds)), doc_bounds[0].shape[1]
    own = [
        torch.stack([ids[:, -1], length - bounds[:, -1, 0]])[None]
        for ids, bounds in zip(parts, doc_bounds, strict=True)
    ]
    last_runs = own[0].new_empty(group.size() * len(own), *own[0].shape[1:])
    gather_row(group, layout, join(own, 0), last_runs)
    places = own_parts(layout, group.rank(), group.size())
    for place, ids, bounds in zip(places, parts, doc_bounds, strict=True):
        theirs, tokens = last_runs[:place].flip(0).unbind(1)
        tokens = tokens * (theirs == ids[:, 0])
        broken, start = tokens < length, bounds[..., 0]
        start -= (start == 0) * (tokens * (broken.cumsum(0) == broken)).sum(0)[:, None]


@opaque
def share(
    name: str,
    layout: str,
    pooled: list[Tensor],
    joined: Tensor,
    doc_ids: Tensor | None,
    doc_bounds: list[Tensor],
) -> None:
    """Gather all ranks' summaries, and correct the first documents' starts in `doc_bounds`."""
    group = find_group(name)
    gather_row(group, layout, torch.cat([x.permute(2, 0, 1, 3) for x in pooled], 3), joined)
    if doc_ids is not None:
        _reach_back(group, layout, doc_ids, doc_bounds)


@opaque
def _sum_over_ranks(name: str, layout: str, grads: list[list[Tensor]], own: Tensor) -> None:
    group = find_group(name)
    joined = own.new_zeros(group.size() * own.shape[0], *own.shape[1:])
    totals = keys_and_values(joined, grads[0][0].shape[3])
    for total, *earlier, last in zip(totals, *grads, strict=True):
        total[:, :, : last.shape[2]] = last
        for grad in earlier:
            total[:, :, : grad.shape[2]].add_(grad)
    reduce_row(group, layout, joined, own)


def return_gradients(
    name: str, layout: str, parts: list[Part], grads: list[list[Tensor]]
) -> list[list[Tensor]]:
    """From each part's gradients of the summaries that it read, to all ranks' of its own ones."""
    if not name:
        return grads
    (d_keys, d_values), a = grads[0], parts[0].a
    batch, heads, _, key = d_keys.shape
    summaries = a.k.shape[2] // a.chunk * len(parts)
    own = d_keys.new_empty(summaries, batch, heads, key + d_values.shape[3])
    _sum_over_ranks(name, layout, grads, own)
    return [keys_and_values(x, key) for x in split(own, 0, len(parts))]
