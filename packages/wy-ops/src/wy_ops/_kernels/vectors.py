"""What only the gated rule has of per-token vectors: its decays, and the backward's terms."""

import triton
import triton.language as tl

from ops_common._kernels.tile import masked_exp2
from ops_common._linear._kernels.gated.vectors import G_LOW, G, load_vector

# The backward's `terms` are laid out like the vectors, with these rows. `gradients` defines them.
TERMS = tl.constexpr(6)
PAIRS, QUERY_STATE, KEY_STATE, KEY_OUTGOING, THROUGH, D_BETA = map(tl.constexpr, range(6))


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
