"""The float32 values that the kernels keep for each token and value head, a chunk to a row.

With G the running sum of g in a chunk, γ = e^G and ρ = e^(G_end − G). rq and rk are the inverse
norms of q and k, which are folded into these rows and into T and P.
"""

import triton
import triton.language as tl

from ops_common._kernels.tile import masked_exp2
from wy_ops import _problems

VECTORS = tl.constexpr(_problems.VECTORS)

# Written by `gates`. G is in base 2, and G_LOW is its float32 rounding error.
G, G_LOW, BETA = map(tl.constexpr, range(3))
# Written by `prepare`: γ rk, scale γ rq and ρ rk, then scale rq and rk alone.
KEY_READ, QUERY_READ, KEY_WRITE, QUERY_NORM, KEY_NORM = map(tl.constexpr, range(3, 8))

# The backward's `terms` have the same layout, with these rows. `gradients` defines them.
TERMS = tl.constexpr(7)
PAIRS, QUERY_STATE, KEY_STATE, KEY_OUTGOING, THROUGH, D_BETA, BETA_VALUES = map(
    tl.constexpr, range(7)
)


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


@triton.jit
def total_decay(vectors: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """γ_end."""
    return tl.exp2(tl.load(vectors + G * CHUNK + CHUNK - 1))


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
def decay_to_end(vectors: tl.tensor, CHUNK: tl.constexpr, FINE: tl.constexpr) -> tl.tensor:
    """ρ. `FINE` adds G_LOW, which keeps float32's precision when G is large."""
    exponent = tl.load(vectors + G * CHUNK + CHUNK - 1) - load_vector(vectors, G, CHUNK)
    if FINE:
        exponent += tl.load(vectors + G_LOW * CHUNK + CHUNK - 1) - load_vector(
            vectors, G_LOW, CHUNK
        )
    return tl.exp2(exponent)


@triton.jit
def pair_decay(vectors: tl.tensor, CHUNK: tl.constexpr, FINE: tl.constexpr) -> tl.tensor:
    """Dᵢⱼ = e^(Gᵢ − Gⱼ) for i ≥ j, and 0 above the diagonal."""
    index = tl.arange(0, CHUNK)
    rows, columns = vectors + index[:, None], vectors + index[None, :]
    exponent = tl.load(rows + G * CHUNK) - tl.load(columns + G * CHUNK)
    if FINE:
        exponent += tl.load(rows + G_LOW * CHUNK) - tl.load(columns + G_LOW * CHUNK)
    return masked_exp2(exponent, index[:, None] >= index[None, :])


@triton.jit
def divisible(beta: tl.tensor) -> tl.tensor:
    """Whether β is large enough to divide it out of U and dV without losing precision."""
    return tl.abs(beta) >= 1 / 512
