"""The end of a call: cache the tokens of each row's last window, and advance its position."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from eva_ops._kernels.decode.progress import read_progress, window_row
from eva_ops._kernels.segments import place
from eva_ops._problems import Decoding
from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import pointer_operand
from ops_common._kernels.tile import Value, gather_rows, open_rows, scatter_rows
from ops_common._runtime.sizes import block_width, cdiv

TILE = tl.constexpr(16)


@triton.jit
def append_tile(
    tensors: Value,
    batch: tl.tensor,
    head: tl.tensor,
    slot: Value,
    window: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
) -> None:
    """Slots count back from the row's last token."""
    k, v, keys, values, positions, progress = tensors
    position, count = read_progress(progress, batch)
    back = slot * TILE + tl.arange(0, TILE)
    token, kept = count - 1 - back, back < tl.minimum(count, (position + count) % window)
    row = window_row(position + token, window)
    k_tile = gather_rows(open_rows(k, batch, head), token, kept, K)
    v_tile = gather_rows(open_rows(v, batch, head), token, kept, V)
    scatter_rows(open_rows(keys, batch, head), row, kept, k_tile)
    scatter_rows(open_rows(values, batch, head), row, kept, v_tile)
    if (head == 0) & (slot == 0):
        tl.store(positions + batch, position + count)


@triton.jit(do_not_specialize=("slots", "heads", "window"))
def _eva_append(
    tensors: Value,
    slots: tl.tensor,
    heads: tl.tensor,
    window: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
) -> None:
    batch, head, slot = place(slots, heads)
    append_tile(tensors, batch, head, slot, window, K, V)


def append_operands(p: Decoding, progress: Tensor) -> tuple[Any, ...]:
    return *map(pointer_operand, (p.k, p.v, p.keys, p.values)), p.positions, progress


def append(p: Decoding, progress: Tensor) -> None:
    batch, heads, length, key = p.k.shape
    slots = cdiv(torch.sym_min(length, p.window), TILE.value)
    widths = {"K": block_width(key), "V": block_width(p.v.shape[3])}
    tensors = append_operands(p, progress)
    launch(_eva_append, (slots * batch * heads,), tensors, slots, heads, p.window, **widths)
