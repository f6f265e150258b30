"""T = (I − Aab)⁻¹: computing it, and the form in which it is stored.

On correlated keys, products with T cancel heavily, and rounding T to bfloat16 puts the output 4%
off. So its rounding error is stored too, transposed into the unused upper triangle. With ½ on the
diagonal of that tile P, T is the lower triangle of P + Pᵀ.
"""

import triton
import triton.language as tl

from dplr_ops._kernels.triangles import lag
from ops_common._kernels.tile import to_bfloat16
from ops_common._linear._kernels.solve_tril import invert_unit_lower

# With entries of a or b beyond this, what underflows in a float16 inverse could matter.
LARGEST_ENTRY = tl.constexpr(40.0)
# The kinds of chunk other than 0, which is mild. The last is a hard chunk whose inverse overflowed
# in the Gluon twin of `levels`.
SHORT_CHUNK, HARD_CHUNK, BEYOND_FLOAT16 = map(tl.constexpr, (1, 2, 3))


@triton.jit
def chunk_kind(is_hard: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Among very few tokens rounding does not average out, and the hard path rounds less.

    Only the backward takes that path for a short chunk. In the forward it would make a token's
    output depend on how many tokens follow it.
    """
    return tl.where(is_hard, HARD_CHUNK, tl.where((tokens > 0) & (tokens <= 4), SHORT_CHUNK, 0))


@triton.constexpr_function
def least_hard(backward: bool) -> int:
    """The lowest kind that takes the hard path."""
    return int(SHORT_CHUNK.value if backward else HARD_CHUNK.value)


@triton.jit
def entry_sizes(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.abs(a.to(tl.float32)), tl.abs(b.to(tl.float32)))


@triton.jit
def invert(Aab: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    return invert_unit_lower(tl.where(lag(Aab.shape[0]) > 0, -Aab, 0.0), PRECISION)


@triton.jit
def overflowed(inverse: tl.tensor) -> tl.tensor:
    """An overflow anywhere on the way leaves an entry that is not finite."""
    return tl.sum(tl.sum(inverse, 1)) * 0.0 != 0.0


@triton.jit
def pack_inverse(inverse: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if tl.bfloat16 == DTYPE:
        inverse = tl.where(lag(inverse.shape[0]) == 0, 0.5, inverse)
        rounded = to_bfloat16(inverse)
        inverse = rounded + to_bfloat16(inverse - rounded.to(tl.float32)).T
    return inverse
