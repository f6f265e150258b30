"""The table that tells both backends how a packed row is divided.

It is int32 `[B, T, 3]`. For each token it holds the start and the stop of the token's document (or
run of padding), and the origin that windows and chunks are counted from: 0 for `doc_ids`, the start
for `cu_seqlens`, and −1 for padding. Any input gives a table that is in bounds.

In one rank's shard, the last document stops one token past the end, since later ranks may read its
last summaries. `_exchange` gives the first one a negative start.
"""

from typing import Any

import torch
from torch import Tensor

from ops_common._library import define
from ops_common._sequences import checked_offsets


def _allocate(k: Tensor, *rest: Any) -> list[Tensor]:
    return [k.new_empty(k.shape[0], k.shape[2], 3, dtype=torch.int32)]


def _fill(
    outputs: list[Tensor], k: Tensor, doc_ids: Any, cu_seqlens: Tensor | None, sharded: bool
) -> None:
    length = k.shape[2]
    if cu_seqlens is None:
        ids = doc_ids.long()
    else:
        offsets = checked_offsets(cu_seqlens, length, k.device)
        tokens = torch.arange(length, dtype=offsets.dtype, device=k.device)[None]
        # Tokens past the last offset wrap round to 0, the id of padding.
        ids = torch.searchsorted(offsets, tokens, right=True) % len(offsets)
    run = (ids != ids.roll(1, 1)).cumsum(1).contiguous()
    start = torch.searchsorted(run, run, out_int32=True)
    stop = torch.searchsorted(run, run, out_int32=True, right=True)
    if sharded:
        stop += stop == length
    origin = torch.zeros_like(start) if cu_seqlens is None else start
    torch.stack([start, stop, origin.masked_fill(ids == 0, -1)], dim=2, out=outputs[0])


# It takes one of `doc_ids` and `cu_seqlens`. `k` gives the sizes and the device.
document_bounds = define(
    "eva_document_bounds",
    "Tensor k, Tensor? doc_ids, Tensor? cu_seqlens, bool sharded",
    _allocate,
    _fill,
)
