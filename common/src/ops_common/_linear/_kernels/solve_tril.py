"""The inverse of a unit lower triangle, on tensor cores.

If T inverts the diagonal blocks of size s of I + L, then T − T Lₛ T inverts those of size 2s, where
Lₛ keeps the entries with s ≤ (i xor j) < 2s. Every T on the way is part of the answer, so nothing
grows beyond it. The terms of a Neumann series reach 10¹⁸ on identical keys, and cancel.
"""

import torch
import triton
import triton.language as tl

from ops_common._kernels.operands import dot_precision
from ops_common._kernels.tile import rounded_operand
from ops_common._runtime import gpu


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    product = tl.dot(a, b, input_precision=None if PRECISION == "fp16" else PRECISION)
    return rounded_operand(product, PRECISION)


@triton.jit
def _double(
    inverse: tl.tensor,
    lower: tl.tensor,
    apart: tl.tensor,
    SIZE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    bridge = tl.where(apart // SIZE == 1, lower, tl.zeros_like(lower))
    return inverse - _product(_product(inverse, bridge, PRECISION), inverse, PRECISION)


@triton.jit
def invert_unit_lower(lower: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """(I + `lower`)⁻¹ for a strictly lower float32 triangle of size 16, 32 or 64."""
    SIZE: tl.constexpr = lower.shape[0]
    BLOCKS: tl.constexpr = SIZE // 16
    apart = tl.arange(0, 16)[:, None] ^ tl.arange(0, 16)[None, :]
    blocks = lower
    if BLOCKS > 1:
        # The 16×16 diagonal blocks as a batch: one for each warp, and a 16th of the products.
        diagonal = tl.arange(0, BLOCKS)[:, None, None, None] == tl.arange(0, BLOCKS)[:, None]
        blocks = tl.sum(tl.where(diagonal, lower.reshape(BLOCKS, 16, BLOCKS, 16), 0.0), 2)
    inverse = rounded_operand(
        tl.where(apart == 0, 1.0, tl.where(apart == 1, -blocks, 0.0)), PRECISION
    )
    blocks = rounded_operand(blocks, PRECISION)
    for level in tl.static_range(1, 4):
        inverse = _double(inverse, blocks, apart, 1 << level, PRECISION)
    if BLOCKS > 1:
        inverse = tl.where(diagonal, inverse[:, :, None, :], 0.0).reshape(SIZE, SIZE)
        lower = rounded_operand(lower, PRECISION)
        apart = tl.arange(0, SIZE)[:, None] ^ tl.arange(0, SIZE)[None, :]
        for level in tl.static_range(4, 5 if SIZE == 32 else 6):
            inverse = _double(inverse, lower, apart, 1 << level, PRECISION)
    return inverse.to(tl.float32)


@triton.jit
def dither(inverse: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A float32 inverse rounded to `dtype`, so that its rows' errors cancel and do not add up.

    Repeated keys give every row the same entries, and the state adds the same term to every row's
    right-hand side. Rounding to the nearest bfloat16 then puts the next state up to 15% off. Here
    row i rounds up from the fraction frac(i φ), which is evenly spread for any period.
    """
    return dither_rows(inverse, tl.arange(0, inverse.shape[0]), dtype)


@triton.jit
def dither_rows(inverse: tl.tensor, rows: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`dither` for Gluon too, where the rows' numbers come with a layout."""
    if dtype == tl.bfloat16:
        threshold = (rows[:, None] * 40503 + 0x8000) & 0xFFFF
        bits = inverse.to(tl.int32, bitcast=True)
        # The maximum keeps a NaN from overflowing into the sign.
        high = (tl.maximum(bits + threshold, bits) >> 16).to(tl.int16)
        inverse = high.to(tl.bfloat16, bitcast=True)
    return inverse.to(dtype)


def inverse_precision(dtype: torch.dtype, bounded: bool) -> str | None:
    """The cheapest `PRECISION` for operands of this type.

    bfloat16 products are too coarse for correlated keys. float16 has the digits, but not the range
    unless the entries are `bounded`, as unit keys make them.
    """
    if dtype == torch.float32:
        return dot_precision(dtype)
    if bounded:
        return "fp16"
    return "bf16x3" if gpu.current_device().arch.startswith("gfx") else "tf32"
