"""`_kernels.decay` for a tile of w in shared memory, with a row for each token."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from dplr_ops._kernels.decay import LOWEST, activate, split
from ops_common._kernels.hopper import ROWS, TILE, left_operand, store_shared, wgmma_async
from ops_common._kernels.releases import reinterpret, thread_barrier
from ops_common._kernels.tile import Value, to_float32
from ops_common._linear._kernels.hopper.mma_tile import MMA_TILE, ROW, constant

# A "logit" decay is summed in float16, with one product where `split` takes two. |g| is at most
# 0.61, so that moves no factor by more than 2e-4. It is divided by this, which keeps a weak decay
# out of the subnormals, and the weights are multiplied by it.
UNIT = gl.constexpr(2.0**-8)


@gluon.jit
def floored(g: gl.tensor) -> gl.tensor:
    return gl.where(g < LOWEST, LOWEST, g).to(g.dtype)


@gluon.jit
def log_decay(w: gl.tensor, tokens: gl.tensor, DECAY: gl.constexpr) -> gl.tensor:
    """`floored`, and zero past the `tokens`."""
    g = w
    if DECAY != "log":
        real = gl.arange(0, ROWS, gl.SliceLayout(1, w.type.layout))[:, None] < tokens
        g = gl.where(real, activate(to_float32(w), DECAY), 0.0)
    return floored(g)


@gluon.jit
def store_parts(g: gl.tensor, tiles: Value) -> Value:
    """Store g's `split` in one or two of these tiles, and return those."""
    parts = split(g, gl.bfloat16)
    if len(parts) > 1:
        tiles[1].store(parts[1])
    store_shared(tiles[0], parts[0])
    return tiles[: len(parts)]


@gluon.jit
def start_sums(weights: gl.tensor, parts: Value) -> Value:
    summing = wgmma_async(weights, parts[0])
    if len(parts) > 1:
        summing = warpgroup_mma(weights, parts[1], summing, is_async=True)
    return summing


@gluon.jit
def _sums(weights: Value, tile: Value, earlier: Value) -> Value:
    sums: Value = ()
    for i in gl.static_range(len(weights)):
        if earlier is None:
            sums += (wgmma_async(weights[i], tile),)
        else:
            sums += (warpgroup_mma(weights[i], tile, earlier[i], is_async=True),)
    return warpgroup_mma_wait(0, sums + weights)[: len(weights)]


@gluon.jit
def _weights(RELATION: gl.constexpr, share: gl.tensor, tile: Value) -> gl.tensor:
    ONE: gl.constexpr = UNIT if tile.dtype == gl.float16 else 1.0
    return left_operand(constant(RELATION, ONE, tile.dtype) - (share * ONE).to(tile.dtype), tile)


@gluon.jit
def decay_sums(
    tile: Value,
    tokens: gl.tensor,
    shares: Value,
    FIRST: gl.constexpr,
    DECAY: gl.constexpr,
    scratch: Value,
) -> Value:
    """g, and one or two sums over tokens, each weighted by a triangle of ones less its share.

    The triangles are where the row is `FIRST`, and then "lt", the column. `scratch` may be `tile`.
    A barrier is needed before either is written again.
    """
    g = to_float32(tile.load(MMA_TILE))
    if DECAY == "logit":
        tile = reinterpret(scratch, gl.float16, [ROWS, ROWS], TILE)
        real = gl.arange(0, ROWS, ROW)[:, None] < tokens
        scaled = gl.where(real, activate(g, DECAY) * (1 / UNIT), 0.0)
        store_shared(tile, scaled)
        g = scaled * UNIT
    weights: Value = ()
    for i in gl.static_range(len(shares)):
        weights += (_weights("lt" if i else FIRST, shares[i], tile),)
    if DECAY == "loglog":
        g, tile = log_decay(g, tokens, DECAY), scratch
        high, low = split(g, gl.bfloat16)
        store_shared(tile, low)
        sums = _sums(weights, tile, None)
        thread_barrier()
        store_shared(tile, high)
        sums = _sums(weights, tile, sums)
    else:
        sums = _sums(weights, tile, None)
    return g, sums
