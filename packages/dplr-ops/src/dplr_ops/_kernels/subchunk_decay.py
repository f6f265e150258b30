"""Scores under a decay of any strength, by recursively halving the chunk into blocks.

Each pair of tokens i > j has one *level*, at which i is in the later half of a block and j in the
earlier half. Their decay is factored at that block's middle, so both factors are at most 1. Each
exponent is summed directly, since a difference of two long sums loses digits.

With q' = q e^g, both q' and a read the state before their own token, and take the same factors. At
one level a token either reads or writes, so two tiles hold all four operands:

    P = (q' if later, else k) ∘ factor      R = (a if later, else b) ∘ factor
"""

from typing import NamedTuple

import triton
import triton.language as tl

from dplr_ops._kernels.decay import wide_ranged
from dplr_ops._kernels.triangles import pinned_lag
from ops_common._kernels.tile import Value, compiled_for


class Level(NamedTuple):
    later: tl.tensor
    """A column: 1 for the tokens in their block's later half."""
    earlier: tl.tensor
    pairs: tl.tensor
    """1 for the pairs of this level, in both triangles."""
    to_middle: tl.tensor
    """1 at the tokens between each row and its block's middle."""
    to_middle_T: tl.tensor


@triton.constexpr_function
def level_count(chunk: int) -> int:
    return chunk.bit_length() - 1


@triton.jit
def pair_levels(CHUNK: tl.constexpr, token: tl.tensor) -> tl.tensor:
    """Each pair's level, counted from 1, with the sign of i − j.

    It takes a loop's `token` for the reason that `centred_weights` gives.
    """
    differing = (tl.arange(0, CHUNK)[:, None] ^ tl.arange(0, CHUNK)[None, :]).to(tl.float32)
    level = level_count(CHUNK) + 127 + (token >> 31) - (differing.to(tl.int32, bitcast=True) >> 23)
    return (tl.minimum(tl.maximum(pinned_lag(CHUNK), -1.0), 1.0) * level).to(tl.bfloat16)


@triton.jit
def ones_where(x: tl.tensor, RELATION: tl.constexpr, level: Value) -> tl.tensor:
    """In bfloat16, 1 where `x` is "lt", "eq" or "gt" a whole number."""
    bound = tl.cast(level, tl.float32)
    if compiled_for(9):
        # One instruction for two entries. The compiler takes five.
        operands = [x, bound.to(tl.bfloat16)]
        ones = tl.inline_asm_elementwise(
            "set." + RELATION + ".bf16x2.bf16x2 $0, $1, $2;", "=r,r,r", operands, x.dtype, True, 2
        )
    else:
        holds = x < bound if RELATION == "lt" else x == bound if RELATION == "eq" else x > bound
        ones = tl.where(holds, 1.0, 0.0).to(tl.bfloat16)
    return ones


@triton.jit
def level_at(levels: tl.tensor, level: Value) -> Level:
    """`levels` comes from `pair_levels`, and `level` counts from 1."""
    CHUNK: tl.constexpr = levels.shape[0]
    later = (tl.arange(0, CHUNK) << level) & CHUNK != 0
    inward = levels * tl.where(later, 1.0, -1.0).to(tl.bfloat16)[:, None]
    outward = levels * tl.where(later, -1.0, 1.0).to(tl.bfloat16)[None, :]
    return Level(
        tl.where(later, 1.0, 0.0).to(tl.bfloat16)[:, None],
        tl.where(later, 0.0, 1.0).to(tl.bfloat16)[:, None],
        ones_where(inward, "eq", level),
        ones_where(inward, "gt", level),
        ones_where(outward, "gt", level),
    )


@triton.jit
def pinned_zeros(levels: tl.tensor, parts: Value, DTYPE: tl.constexpr) -> tl.tensor:
    """Adding these puts a tile in the tensor cores' layout once, and not at every level."""
    return wide_ranged(tl.dot(levels, parts[0]) * 0.0, DTYPE)


@triton.jit
def own_items(
    hard: tl.tensor, items: tl.tensor, group: tl.tensor, lanes: tl.tensor, least: Value
) -> Value:
    """The range of (slot, head) pairs that a program goes through, or an empty range.

    It is empty unless one's kind is at least `least`. A program takes up to 32 pairs, indexed by
    `lanes`, because even a program that exits at once takes time to launch.
    """
    first = tl.program_id(0) * group
    end = tl.minimum(first + group, items)
    kinds = tl.load(hard + first + lanes, mask=first + lanes < end, other=0)
    return first, tl.where(tl.max(kinds, 0) >= least, end, first)
