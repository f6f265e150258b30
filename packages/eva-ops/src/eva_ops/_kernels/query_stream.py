"""The queries that a tile of keys goes through, for the gradients of tokens and of summaries.

    Pᵀ = 2^(s log₂e K Qᵀ − lse)      dV = Pᵀ dO      dK = s (Pᵀ ∘ (V dOᵀ − δ)) Q

The transposed products are computed directly, so that they stay register operands.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from eva_ops._kernels.segments import Row
from ops_common._kernels.tile import LOG2E, Value, add_product, gather_rows, load_tile, open_rows


class Readers(NamedTuple):
    """The queries `start` to `stop`, which read a tile of keys."""

    start: tl.tensor
    stop: tl.tensor
    first: tl.tensor
    """For each key, the first query that sees it."""
    everything: tl.tensor
    """From this query on, every key is seen."""
    column: tl.tensor
    """The tile's first column in a dense mask."""


@triton.jit
def _load_statistics(pairs: tl.tensor, TWICE: tl.constexpr) -> Value:
    """lse and δ of each query, from the address of each pair.

    Triton shares a load among the threads only if it has an element for each, and otherwise makes
    every thread load its own copies. `TWICE` repeats the elements to get there with 8 warps.
    """
    pairs = pairs[:, None] + tl.arange(0, 2)[None, :]
    if TWICE:
        both = tl.split(tl.load(pairs[:, :, None] + tl.zeros([1, 1, 2], tl.int32)))[0]
    else:
        both = tl.load(pairs)
    return tl.split(both)


@triton.jit
def key_gradients(
    k: tl.tensor,
    v: tl.tensor,
    readers: Readers,
    q: Value,
    d_out: Value,
    statistics: tl.tensor,
    mask: Value,
    row: Row,
    kv_head: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    scale: tl.tensor,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> Value:
    """dK and dV of one tile, summed over the query heads that share it."""
    PACKED: tl.constexpr = row.doc_bounds is not None
    DENSE: tl.constexpr = mask is not None
    # Computing dP right after the scores gained 5% on an H100, where registers allow it.
    EARLY_DP: tl.constexpr = not PACKED and not DENSE
    KEYS: tl.constexpr = k.shape[0]
    K: tl.constexpr = k.shape[1]
    V: tl.constexpr = v.shape[1]
    # The tiles of queries that need no mask lie between a leading and a trailing edge.
    stop = readers.stop
    span = tl.maximum(stop - readers.start, 0)
    tiles = tl.cdiv(span, TILE)
    if DENSE:
        tiles = tl.maximum(tiles, 1)  # see `key_stream.plan_runs`
    leading = tl.minimum(tl.cdiv(tl.maximum(readers.everything - readers.start, 0), TILE), tiles)
    whole = tl.maximum(span // TILE - leading, 0) * (0 if DENSE else 1)

    dk, dv = tl.zeros([KEYS, K], tl.float32), tl.zeros([KEYS, V], tl.float32)
    for member in tl.range(group, disable_licm=True):
        head = kv_head * group + member
        q_rows, do_rows = open_rows(q, row.batch, head), open_rows(d_out, row.batch, head)
        pairs = statistics + (row.batch.to(tl.int64) * kv_heads * group + head) * row.length * 2
        for EDGE in tl.static_range(1 if DENSE else 0, 2):
            for step in range(tiles - whole if EDGE else whole):
                if EDGE:
                    start = readers.start + tl.where(step < leading, step, step + whole) * TILE
                else:
                    # Last to first, so that neighbouring programs read the same queries from L2.
                    start = readers.start + (leading + whole - 1 - step) * TILE
                queries = start + tl.arange(0, TILE)
                q_tile = load_tile(q_rows, start, stop, TILE, K, CLEAR=EDGE == 1 and PACKED)
                do_tile = load_tile(do_rows, start, stop, TILE, V, CLEAR=EDGE == 1 and PACKED)
                inside = queries < stop
                index = tl.minimum(queries, stop - 1) if EDGE else queries
                lse, delta = _load_statistics(pairs + index * 2, TWICE=KEYS > TILE)

                scores = tl.dot(k, q_tile.T, input_precision=PRECISION)
                if EARLY_DP:
                    dp = tl.dot(v, do_tile.T, input_precision=PRECISION)
                p = tl.exp2(scores * (scale * LOG2E) - lse[None, :])
                if EDGE:
                    reader = tl.where(inside, queries, -1)[None, :]
                    if DENSE:
                        rows = open_rows(mask, row.batch, 0)
                        column = tl.multiple_of(readers.column, KEYS)
                        # Masked pairs turn negative, which takes fewer instructions than booleans.
                        reader |= -gather_rows(rows, queries, inside, KEYS, column).T.to(tl.int32)
                    p = tl.where(reader >= readers.first[:, None], p, 0.0)
                dv = tl.dot(p.to(v.dtype), do_tile, dv, input_precision=PRECISION)
                if not EARLY_DP:
                    dp = tl.dot(v, do_tile.T, input_precision=PRECISION)
                ds = p * (dp - delta[None, :])
                dk = add_product(dk, ds, q_tile, PRECISION)
    return dk * scale, dv
