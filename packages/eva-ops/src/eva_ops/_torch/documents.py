"""The table of documents that `_problems` describes, in PyTorch."""

import torch
from torch import Tensor

from ops_common._runtime.varlen import checked_cu_seqlens


def find_documents(
    doc_bounds: Tensor, doc_ids: Tensor | None, cu_seqlens: Tensor | None, sharded: bool
) -> None:
    length = doc_bounds.shape[1]
    if cu_seqlens is not None:
        offsets = checked_cu_seqlens(cu_seqlens, length, doc_bounds.device)
        tokens = torch.arange(length, dtype=offsets.dtype, device=doc_bounds.device)[None]
        # Tokens past the last offset wrap round to 0, the id of padding.
        ids = torch.searchsorted(offsets, tokens, right=True) % len(offsets)
    elif doc_ids is not None:
        ids = doc_ids.long()
    run = (ids != ids.roll(1, 1)).cumsum(1).contiguous()
    start = torch.searchsorted(run, run, out_int32=True)
    stop = torch.searchsorted(run, run, out_int32=True, right=True)
    if sharded:
        stop += stop == length
    origin = torch.zeros_like(start) if cu_seqlens is None else start
    torch.stack([start, stop, origin.masked_fill(ids == 0, -1)], dim=2, out=doc_bounds)
