"""KDA's decays as products of two factors of at most 1, which is exact at any gate.

A chunk is halved recursively. A pair of tokens i > j belongs to the *level* at which i is in the
later half of a block and j in the earlier half, and e^(Gᵢ − Gⱼ) is factored at that block's middle.
So at each level every token has one factor, whose exponent is the sum of g between it and the
middle. Those sums are a product with a matrix of ones, so no digits cancel. Nor does a factor
depend on any token after the one that reads with it.
"""

import triton
import triton.language as tl

# With a gate of at least this, 16 tokens decay by at most 2⁻¹¹⁶. Times 2^`CENTRE`, that and its
# inverse are well within bfloat16's range.
_LOWEST_BOUND, CENTRE = -5.0, tl.constexpr(58.0)


@triton.constexpr_function
def is_bounded(gate: str, lower_bound: float) -> bool:
    """Whether the twins replace the four levels within 16 tokens with one factor at their start."""
    return gate == "sigmoid" and lower_bound >= _LOWEST_BOUND


@triton.jit
def is_later(i: tl.tensor, half: tl.tensor) -> tl.tensor:
    """Whether token i is in the later of two halves of this size."""
    return i & half != 0


@triton.jit
def in_level(i: tl.tensor, j: tl.tensor, half: tl.tensor) -> tl.tensor:
    """Whether two tokens, in either order, are a pair of this level."""
    return (i ^ j) & -half == half


@triton.jit
def to_middle(i: tl.tensor, t: tl.tensor, half: tl.tensor) -> tl.tensor:
    """Whether gₜ is in the exponent of token i's factor."""
    return ((i ^ t) < half) & ((t <= i) == is_later(i, half))


@triton.jit
def ones(condition: tl.tensor) -> tl.tensor:
    return tl.where(condition, 1.0, 0.0).to(tl.bfloat16)
