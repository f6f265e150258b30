"""Flash-Decoding's splits, for steps and trees.

A program takes some pairs of a token and a query head that share a key head, and one *split* of the
cached rows, so that a small batch still fills the GPU. It writes a *part* for each pair: a row of
weighted values, followed by their peak score and total weight. A second kernel merges the parts in
a fixed order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eva_ops._problems import Decoding
from ops_common._kernels.tile import LOWEST, Value
from ops_common._runtime.gpu import current_device
from ops_common._runtime.sizes import ALIGNMENT, block_width, cdiv

_MOST_SPLITS = tl.constexpr(32)
_TAIL = tl.constexpr(ALIGNMENT)
_PROGRAMS_AN_SM = 3
_LEAST_ROWS_A_SPLIT = 64


@triton.jit
def load_pairs(
    q: Value, batch: tl.tensor, pairs: Value, count: tl.tensor, K: tl.constexpr
) -> tl.tensor:
    """`pairs` has each one's head, token, and row of `q`. Tokens from `count` on give zeros."""
    base, per_batch, per_head, per_row, width = q
    head, token, row = pairs[0], pairs[1], pairs[2].to(tl.int64)
    base += batch.to(tl.int64) * per_batch + head.to(tl.int64) * per_head + row * per_row
    columns = tl.arange(0, K)[None, :]
    return tl.load(base[:, None] + columns, (token < count)[:, None] & (columns < width), other=0)


@triton.jit
def add_keys(
    state: Value, q: tl.tensor, k: tl.tensor, v: tl.tensor, seen: tl.tensor, scale2: tl.tensor,
    PRECISION: tl.constexpr,
) -> Value:  # fmt: skip
    weighted, peak, total = state
    scores = tl.where(seen, tl.dot(q, k.T, input_precision=PRECISION) * scale2, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    p, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    weighted = tl.dot(p.to(v.dtype), v, weighted * fade[:, None], input_precision=PRECISION)
    return weighted, new_peak, total * fade + tl.sum(p, 1)


@triton.jit
def store_parts(parts: tl.tensor, index: tl.tensor, valid: tl.tensor, state: Value) -> None:
    V: tl.constexpr = state[0].shape[1]
    parts += index * (V + _TAIL)
    tl.store(parts[:, None] + tl.arange(0, V)[None, :], state[0], mask=valid[:, None])
    tl.store(parts + V, state[1], mask=valid)
    tl.store(parts + V + 1, state[2], mask=valid)


@triton.jit
def merge_parts(
    parts: tl.tensor, splits: tl.tensor, valid: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """The output of the pair that has this program's index, or zero unless it is `valid`."""
    split, columns = tl.arange(0, _MOST_SPLITS), tl.arange(0, V)
    parts += (tl.program_id(0).to(tl.int64) * splits + split) * (V + _TAIL)
    written = split < tl.where(valid, splits, 0)
    weighted = tl.load(parts[:, None] + columns[None, :], mask=written[:, None], other=0)
    peak = tl.load(parts + V, mask=written, other=LOWEST)
    fade = tl.exp2(peak - tl.max(peak))
    total = tl.sum(tl.load(parts + V + 1, mask=written, other=0) * fade)
    return tl.sum(weighted * fade[:, None], 0) / tl.where(total == 0, 1.0, total)


def allocate_parts(p: Decoding, tiles: int) -> Tensor:
    """`[B, H, n, splits, …]`, for this many tiles of pairs in each key head.

    The splits follow from shapes alone, so a graph can be replayed.
    """
    batch, kv_heads, rows, _ = p.keys.shape
    wanted = cdiv(_PROGRAMS_AN_SM * current_device().sm_count, batch * kv_heads * tiles)
    most = torch.sym_min(cdiv(rows, _LEAST_ROWS_A_SPLIT), _MOST_SPLITS.value)
    sizes = *p.q.shape[:3], torch.sym_min(wanted, most), block_width(p.v.shape[3]) + _TAIL.value
    return p.k.new_empty(sizes, dtype=torch.float32)
