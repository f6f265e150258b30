"""The table of documents that `_problems` describes, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import ASSERTING
from ops_common._kernels.tile import load_cu_seqlens
from ops_common._linear._kernels.chunks import last_start
from ops_common._runtime.sizes import cdiv

_OFFSETS_BLOCK, _IDS_BLOCK = 256, 4096


@triton.jit(do_not_specialize=["cu_seqlens", "sequences", "length"])
def _eva_bounds_of_offsets(
    doc_bounds: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    load_cu_seqlens(cu_seqlens, token, sequences, length)
    # One more sequence stands for the padding past the last offset.
    sequence = last_start(cu_seqlens, sequences + 1, token, None)
    real = sequence < sequences
    start, stop = tl.load(cu_seqlens + sequence), tl.load(cu_seqlens + sequence + 1, real, length)
    entry = doc_bounds + token.to(tl.int64) * 3
    tl.store(entry, start, token < length)
    tl.store(entry + 1, stop, token < length)
    tl.store(entry + 2, tl.where(real, start, -1), token < length)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit(do_not_specialize=["ids", "per_row", "per_token", "length", "overhang"])
def _eva_bounds_of_ids(
    doc_bounds: tl.tensor,
    ids: tl.tensor,
    per_row: tl.tensor,
    per_token: tl.tensor,
    length: tl.tensor,
    overhang: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A row has two programs. One goes forwards for the starts, and one backwards for the stops."""
    row, backwards = tl.program_id(0).to(tl.int64), tl.program_id(1) == 1
    ids, direction = ids + row * per_row, tl.where(backwards, -1, 1)
    opened = 0
    for first in range(0, length, BLOCK):
        step = first + tl.arange(0, BLOCK)
        token, inside = tl.where(backwards, length - 1 - step, step).to(tl.int64), step < length
        own = tl.load(ids + token * per_token, inside)
        previous = tl.load(ids + (token - direction) * per_token, inside & (step > 0))
        # For each step, the one at which its run of equal ids began.
        began = tl.where(inside & (step > 0) & (own != previous), step, opened)
        began = tl.associative_scan(began, 0, _larger)
        opened = tl.max(began)
        entry = doc_bounds + (row * length + token) * 3
        if backwards:
            tl.store(entry + 1, length - began + tl.where(began == 0, overhang, 0), inside)
        else:
            tl.store(entry, began, inside)
            tl.store(entry + 2, tl.where(own == 0, -1, 0), inside)


def find_documents(
    doc_bounds: Tensor, doc_ids: Tensor | None, cu_seqlens: Tensor | None, sharded: bool
) -> None:
    batch, length, _ = doc_bounds.shape
    if cu_seqlens is not None:
        count = cu_seqlens.shape[0]
        grid = (cdiv(length + count, _OFFSETS_BLOCK),)
        sizes = count - 1, length, _OFFSETS_BLOCK
        launch(
            _eva_bounds_of_offsets, grid, doc_bounds, cu_seqlens.contiguous(), *sizes, **ASSERTING
        )
    elif doc_ids is not None:
        layout = *doc_ids.stride(), length, int(sharded), _IDS_BLOCK
        launch(_eva_bounds_of_ids, (batch, 2), doc_bounds, doc_ids, *layout, num_warps=16)
