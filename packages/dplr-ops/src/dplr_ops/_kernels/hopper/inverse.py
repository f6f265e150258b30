"""`_kernels.inverse` for a warpgroup, in float16 only."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ops_common._kernels.hopper import Tokens, store_shared, tma_store_tile, transposed
from ops_common._kernels.releases import thread_barrier
from ops_common._kernels.tile import Value, to_bfloat16
from ops_common._linear._kernels.hopper.mma_tile import MMA_TILE, constant
from ops_common._linear._kernels.hopper.solve_tril import invert, workspace


@gluon.jit
def largest(x: gl.tensor) -> gl.tensor:
    """In each row."""
    return gl.max(gl.abs(x.to(gl.float32)), 1)


@gluon.jit
def store_inverse(Aab: gl.tensor, target: Value, tile: Value, place: Tokens) -> gl.tensor:
    """Write T by way of `tile`, and return whether it overflowed."""
    inverse = invert(Aab, workspace())
    rounded = to_bfloat16(inverse)
    transposed(tile).store((inverse - rounded.to(gl.float32)).to(gl.bfloat16))
    thread_barrier()
    store_shared(tile, rounded + tile.load(MMA_TILE) - constant("eq", 0.5))
    tma_store_tile(target, tile, place.batch, place.head, place.start, place.stop, 0)
    overflowed = gl.sum(gl.sum(inverse, 1), 0) * 0.0 != 0.0
    tma.store_wait(0)
    tile._keep_alive()
    return overflowed
