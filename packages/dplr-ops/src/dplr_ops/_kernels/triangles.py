"""Masks over a chunk's pairs of tokens, in 16 bits so that one instruction masks two entries."""

import triton
import triton.language as tl


@triton.jit
def lag(CHUNK: tl.constexpr) -> tl.tensor:
    """i − j: by how many tokens a row comes after a column."""
    return tl.arange(0, CHUNK)[:, None] - tl.arange(0, CHUNK)[None, :]


@triton.jit
def _pinned_differences(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """xᵢ − yⱼ as a product, so that values derived from it keep the tensor cores' layout."""
    term = tl.arange(0, 16)[None, :]
    left = tl.where(term == 0, x[:, None], tl.where(term == 1, 1, 0)).to(tl.float16)
    right = tl.where(term == 0, 1, tl.where(term == 1, -y[:, None], 0)).to(tl.float16)
    return tl.dot(left, right.T)


@triton.jit
def pinned_lag(CHUNK: tl.constexpr) -> tl.tensor:
    """`lag` in the tensor cores' layout."""
    return _pinned_differences(tl.arange(0, CHUNK), tl.arange(0, CHUNK))


@triton.jit
def bit_mask(x: tl.tensor) -> tl.tensor:
    """16 ones where a whole number is positive. The compiler would undo a plain comparison."""
    return tl.minimum(tl.maximum(-x, -1.0), 0.0).to(tl.int16)


@triton.jit
def after_first_token(CHUNK: tl.constexpr) -> tl.tensor:
    """The `bit_mask` of 0 < j ≤ i.

    It comes from a single product because ptxas miscompiles the obvious forms. Clearing the first
    column of `pinned_lag(CHUNK) + 1` gives a constant: with a mask under Triton 3.9, and with a
    factor under Triton 3.6.
    """
    token = tl.arange(0, CHUNK)
    return bit_mask(_pinned_differences(token + 1, tl.where(token == 0, CHUNK, token)))


@triton.jit
def without_first_token(mask: tl.tensor) -> tl.tensor:
    """A `bit_mask` with its first column cleared."""
    return mask & tl.where(tl.arange(0, mask.shape[1]) > 0, -1, 0).to(tl.int16)[None, :]


@triton.jit
def masked(x: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A 16-bit tile under a `bit_mask`, and zero elsewhere, even where it was not finite."""
    return (x.to(tl.int16, bitcast=True) & mask).to(x.dtype, bitcast=True)


@triton.jit
def centred_weights(upper: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The weights of the backward's G − m: −½ under the strict `upper` triangle's mask, else ½.

    On Hopper, ptxas may wrongly reuse the registers of a loop-invariant left operand of wgmma. So
    the weights depend on the sign bit of the loop's `token`, which the compiler cannot know is 0.
    """
    half = (0x3F00 | token >> 31).to(tl.int16)
    return (upper & -0x8000 | half).to(tl.bfloat16, bitcast=True)


@triton.jit
def ones_under(mask: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Weights of 1 under a `bit_mask`. `centred_weights` says why it takes a `token`."""
    return (mask & 0x3F80 | (token >> 31).to(tl.int16)).to(tl.bfloat16, bitcast=True)
