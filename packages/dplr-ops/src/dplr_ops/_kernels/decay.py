"""The log decay g: its three forms, its sums over tokens, and the factors that they give.

G is g summed from a chunk's start. A token pair's decay e^(Gi − Gj) is split between its two sides
at an anchor m, which makes every pair's score one matrix product:

    q̃ = q e^(G − m)      ã = a e^(G − g − m)      k̃ = k e^(m − G)      b̃ = b e^(m − G)

In the forward, m is the first token's G less a constant, so no later token changes how an earlier
one rounds, and the first token's q̃ and k̃ are exact. In the backward, where later tokens matter
anyway, m is half of the chunk's total, which leaves the most range.

The factors stay in float32's range only if the chunk's total decay is small enough. Such a chunk is
*mild*. The others are *hard*, and `subchunk_decay` takes them.
"""

import dataclasses
from typing import NamedTuple

import triton
import triton.language as tl

from ops_common._kernels.tile import (
    Value,
    exp,
    rounded_operand,
    sigmoid,
    to_bfloat16,
    to_float32,
    to_type,
)

# The largest |G − m| in a mild chunk of 64 tokens. That leaves 10^±20 of float32's range for the
# state. A shorter chunk's limit is in proportion, since a stronger decay makes dg's terms cancel.
MILD = tl.constexpr(40.0)
# The largest |g| of a mild chunk's first token. It comes out of the forward's range too.
MILD_FIRST = tl.constexpr(8.0)
# e^g is zero from here down, and a g of −∞ would make NaN of the sums.
LOWEST = tl.constexpr(-128.0)
_LOGIT_BOUND = tl.constexpr(-0.6065306597126334)


@dataclasses.dataclass(frozen=True)
class Numerics:
    """The plain kernels' constexpr `NUMERICS`."""

    decay: tl.constexpr
    """The form of w."""
    dtype: tl.constexpr
    """The type of q, k, v, a and b."""
    precision: tl.constexpr
    """The `input_precision` of every product."""


class ChunkDecay(NamedTuple):
    """What a kernel knows of each chunk's decay as a whole. `Saved` describes the last two."""

    w_rows: Value
    """w again, by pointer, for a chunk's first token. None if the kernel does not read that."""
    totals: Value
    hard: Value


@triton.jit
def activate(w: tl.tensor, DECAY: tl.constexpr) -> tl.tensor:
    """g from a float32 `w` of one of the other two forms."""
    return -exp(w) if DECAY == "loglog" else _LOGIT_BOUND * sigmoid(w)


@triton.jit
def log_decay(
    w: tl.tensor,
    tokens: tl.tensor,
    DECAY: tl.constexpr,
    FLOOR: tl.constexpr = False,
    AXIS: tl.constexpr = 0,
) -> tl.tensor:
    """g for the first `tokens` along `AXIS`, else 0. It stays bfloat16 where that is exact."""
    g = w
    if DECAY != "log" or FLOOR or w.dtype != tl.bfloat16:
        g = w.to(tl.float32)
        if DECAY != "log":
            g = activate(g, DECAY)
            g = tl.where(tl.expand_dims(tl.arange(0, w.shape[AXIS]), 1 - AXIS) < tokens, g, 0.0)
        if FLOOR:
            g = tl.where(g < LOWEST, LOWEST, g)
        if DECAY == "log" and w.dtype == tl.bfloat16:
            g = to_bfloat16(g)
    return g


@triton.constexpr_function
def headroom(chunk: int) -> float:
    """The forward's constant in base 2: the chunk's share of `MILD`, as a whole number."""
    return float(chunk * 29 // 32)


@triton.jit
def state_factors(
    first: tl.tensor, total: tl.tensor, CHUNK: tl.constexpr, DECAY: tl.constexpr
) -> Value:
    """The forward's e^m and e^(total − m), from the `first` token's w."""
    g = first.to(tl.float32)
    if DECAY != "log":
        g = activate(g, DECAY)
    # The constant is a separate factor: added to the exponent, it would round away a weak decay.
    return exp(g) * 2.0 ** -headroom(CHUNK), exp(total - g) * 2.0 ** headroom(CHUNK)


@triton.jit
def grad_decay(dg: tl.tensor, w: tl.tensor, g: tl.tensor, DECAY: tl.constexpr) -> tl.tensor:
    """From g's gradient to w's."""
    if DECAY == "loglog":
        dg *= g
    elif DECAY == "logit":
        # 1 − sigmoid(w), from what `activate` has computed. Where e^−w overflows, g is 0.
        w = to_float32(w)
        dg *= g * (tl.minimum(exp(-w), 1e30) * sigmoid(w))
    return dg


@triton.jit
def split(x: tl.tensor, DTYPE: tl.constexpr) -> Value:
    """`x` as a sum of bfloat16 tiles. Three hold a float32, and two do for 16-bit results."""
    PARTS: tl.constexpr = 1 if x.dtype == tl.bfloat16 else 3 if tl.float32 == DTYPE else 2
    parts: Value = ()
    for _ in tl.static_range(PARTS):
        part = to_bfloat16(x)
        parts += (part,)
        x = x.to(tl.float32) - part.to(tl.float32)
    return parts


@triton.jit
def token_sums(weights: tl.tensor, parts: Value, ON_RIGHT: tl.constexpr = False) -> tl.tensor:
    """`weights @ x`, or `x @ weights`, for bfloat16 weights and the `split` of x."""
    sums = tl.zeros(parts[0].shape, tl.float32)
    for i in tl.static_range(len(parts)):
        sums = tl.dot(parts[i], weights, sums) if ON_RIGHT else tl.dot(weights, parts[i], sums)
    return sums


@triton.jit
def wide_ranged(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """In the smallest type that has `DTYPE`'s digits and float32's range."""
    return to_type(x, tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float32)


@triton.jit
def wide_operand(x: tl.tensor, NUMERICS: tl.constexpr) -> tl.tensor:
    """`wide_ranged`, and rounded for a product."""
    x = wide_ranged(x, NUMERICS.dtype)
    if x.dtype == tl.float32:
        x = rounded_operand(x, NUMERICS.precision)
    return x


@triton.jit
def load_totals(totals: Value, column: Value, COLUMNS: tl.constexpr) -> tl.tensor:
    columns = column + tl.arange(0, COLUMNS)
    return tl.load(totals.base + columns, mask=columns < totals.width, other=0.0)
