"""`_kernels.subchunk_decay` for a warpgroup, with a row for each token."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from dplr_ops._kernels.hopper.decay import start_sums
from dplr_ops._kernels.subchunk_decay import level_count, ones_where
from ops_common._kernels.hopper import ROWS, left_operand
from ops_common._kernels.tile import Value, exp, to_float32, to_type
from ops_common._linear._kernels.hopper.mma_tile import COLUMN, MMA_TILE, ROW, choose, masked

LEVELS = gl.constexpr(level_count(ROWS.value))


@gluon.jit
def pair_levels() -> gl.tensor:
    """Each pair's level, with the sign of j − i, as `orient` takes it."""
    differing = gl.arange(0, ROWS, ROW)[:, None] ^ gl.arange(0, ROWS, COLUMN)[None, :]
    level = LEVELS + 127 - (differing.to(gl.float32).to(gl.int32, bitcast=True) >> 23)
    level = level.to(gl.float32).to(gl.bfloat16)
    return masked(level, "lt") - masked(level, "gt")


@gluon.jit
def is_later(level: gl.tensor) -> gl.tensor:
    return (gl.arange(0, ROWS, ROW)[:, None] << level) & ROWS != 0


@gluon.jit
def orient(inward: gl.tensor, level: gl.tensor) -> gl.tensor:
    """Flip the previous level's signs, so that they are positive towards this level's middles."""
    return inward * gl.where(is_later(level) == is_later(level - 1), 1.0, -1.0).to(gl.bfloat16)


@gluon.jit
def decayed_factors(
    factors: Value, parts: Value, inward: gl.tensor, level: gl.tensor, DTYPE: gl.constexpr
) -> Value:
    """A level's P and R, from the tiles of q', k, a and b, and their factor. That has `DTYPE`."""
    weights = left_operand(ones_where(inward, "gt", level), parts[0])
    summing, later = start_sums(weights, parts), is_later(level)
    p = choose(later, factors[0].load(MMA_TILE), factors[1].load(MMA_TILE))
    r = choose(later, factors[2].load(MMA_TILE), factors[3].load(MMA_TILE))
    factor = to_type(exp(warpgroup_mma_wait(0, [summing, weights])[0]), DTYPE)
    if gl.float32 == DTYPE:
        p, r = to_float32(p), to_float32(r)
    return (p * factor).to(gl.bfloat16), (r * factor).to(gl.bfloat16), factor
