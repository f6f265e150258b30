"""The float32 values that the kernels keep for each token and value head, a chunk to a row.

With G the running sum of g in a chunk, γ = e^G and ρ = e^(G_end − G). rq and rk are the inverse
norms of q and k, which are folded into these rows and into T and P.

KDA folds γ and ρ into copies of q and k, so here they are 1. The scans read none of its first two
rows.
"""

import triton
import triton.language as tl

from ops_common._linear import gated

VECTORS = tl.constexpr(gated.VECTORS)

# G is in base 2, and G_LOW is its float32 rounding error.
G, G_LOW, BETA = map(tl.constexpr, range(3))
# γ rk, scale γ rq and ρ rk, then scale rq and rk alone.
KEY_READ, QUERY_READ, KEY_WRITE, QUERY_NORM, KEY_NORM = map(tl.constexpr, range(3, 8))
# KDA has e^G_end for each key channel from this row on, in as many rows as that takes.
TOTALS = tl.constexpr(gated.TOKEN_VECTORS)


@triton.jit
def open_vectors(
    vectors: tl.tensor,
    slot: tl.tensor,
    head: tl.tensor,
    heads: tl.tensor,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr = VECTORS,
) -> tl.tensor:
    return vectors + (tl.cast(slot, tl.int64) * heads + head) * (ROWS * CHUNK)


@triton.jit
def load_vector(vectors: tl.tensor, ROW: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    return tl.load(vectors + ROW * CHUNK + tl.arange(0, CHUNK))


@triton.jit
def store_vector(vectors: tl.tensor, ROW: tl.constexpr, x: tl.tensor) -> None:
    tl.store(vectors + ROW * x.shape[0] + tl.arange(0, x.shape[0]), x)


@triton.constexpr_function
def row_count(chunk: int, channels: int | None) -> int:
    """`channels` is the key tiles' width if each has a decay of its own."""
    return gated.VECTORS if channels is None else gated.TOKEN_VECTORS + channels // chunk


@triton.jit
def total_decay(
    vectors: tl.tensor, CHUNK: tl.constexpr, CHANNELS: tl.constexpr = None
) -> tl.tensor:
    """γ_end: a scalar, or a row of `CHANNELS`."""
    if CHANNELS is None:
        return tl.exp2(tl.load(vectors + G * CHUNK + CHUNK - 1))
    else:
        return tl.load(vectors + TOTALS * CHUNK + tl.arange(0, CHANNELS))[None, :]


@triton.jit
def chunks_until_decayed(
    vectors: tl.tensor, stride: tl.tensor, count: tl.tensor, index: tl.tensor, CHUNK: tl.constexpr
) -> tl.tensor:
    """The fewest chunks, from this one on, whose decays multiply to less than 2⁻⁶⁴, or `count`.

    With unit keys no step can grow a state, so a scan may skip the chunks beyond those: their
    share of the result is far below its rounding. Consecutive chunks are `stride` heads apart in
    `vectors`, and `index` is the range of chunks to look at.
    """
    totals = vectors + index * stride * (VECTORS * CHUNK) + G * CHUNK + CHUNK - 1
    gone = tl.cumsum(tl.load(totals, mask=index < count, other=0.0)) < -64
    return tl.min(tl.where(gone, index + 1, count), 0)


@triton.jit
def divisible(beta: tl.tensor) -> tl.tensor:
    """Whether β is large enough to divide it out of U and dV without losing precision."""
    return tl.abs(beta) >= 1 / 512
