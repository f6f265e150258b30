"""T = (I − Aab)⁻¹ in TF32, by the block recursion of `solve_tril`.

Each warp inverts its 16×16 diagonal block in registers. It doubles T's transpose along with T,
since its products are x yᵀ. The two levels above take whole tiles.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from dplr_ops._kernels.float16.hopper.tf32 import WIDE_TILE, places, product_layout, summed_order
from dplr_ops._kernels.operands import Operands
from ops_common._kernels.hopper import ROWS, store_shared, transposed
from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import pointer_operand
from ops_common._kernels.releases import thread_barrier
from ops_common._kernels.tile import Rows, Value, open_rows, to_tf32
from ops_common._linear._kernels.chunks import chunk_at
from ops_common._linear._kernels.hopper.blocks import block_diagonal, block_pairs, pair_indices

_PRODUCT = gl.constexpr(product_layout(64, 64, 4))


@gluon.jit
def _load_blocks(
    rows: Rows, start: gl.tensor, stop: gl.tensor, i: gl.tensor, j: gl.tensor
) -> gl.tensor:
    block = gl.arange(0, 4, gl.SliceLayout(1, gl.SliceLayout(2, i.type.layout)))[:, None, None]
    row = start + 16 * block + i
    return gl.load(rows.base + row * rows.stride + 16 * block + j, (i > j) & (row < stop), 0.0)


@gluon.jit
def _times_transposed(x: gl.tensor, y: gl.tensor) -> gl.tensor:
    return block_pairs(x.reshape([ROWS, 16]), y.reshape([ROWS, 16]))


@gluon.jit
def _invert_blocks(rows: Rows, start: gl.tensor, stop: gl.tensor) -> gl.tensor:
    i, j = pair_indices()
    lower, upper = _load_blocks(rows, start, stop, i, j), _load_blocks(rows, start, stop, j, i)
    inverse = gl.where(i == j, 1.0, gl.where(i ^ j == 1, lower, 0.0))
    flipped = gl.where(i == j, 1.0, gl.where(i ^ j == 1, upper, 0.0))
    for level in gl.static_range(1, 4):
        bridge = to_tf32(_times_transposed(inverse, gl.where((i ^ j) >> level == 1, upper, 0.0)))
        inverse += to_tf32(_times_transposed(bridge, flipped))
        flipped += to_tf32(_times_transposed(flipped, bridge))
    return gl.convert_layout(block_diagonal(inverse, gl.float32), _PRODUCT, assert_trivial=True)


@gluon.jit
def _times(x: gl.tensor, y: gl.tensor, tile: Value) -> gl.tensor:
    """x y, rounded. `tile` takes yᵀ."""
    store_shared(tile, summed_order(y.permute([1, 0])))
    left = gl.convert_layout(
        summed_order(x), gl.DotOperandLayout(0, _PRODUCT, 1), assert_trivial=True
    )
    product = warpgroup_mma(left, transposed(tile), gl.zeros_like(x), use_acc=False)
    thread_barrier()
    return to_tf32(product)


@gluon.jit(do_not_specialize=["length", "heads"])
def _dplr_invert(matrices: Value, chunk_bounds: Value, length: gl.tensor, heads: gl.tensor) -> None:
    batch, start, stop = chunk_at(gl.program_id(0) // heads, chunk_bounds, length, ROWS)
    rows = open_rows(matrices, batch, gl.program_id(0) % heads)
    i = gl.arange(0, ROWS, gl.SliceLayout(1, _PRODUCT))[:, None] // 16
    j = gl.arange(0, ROWS, gl.SliceLayout(0, _PRODUCT))[None, :] // 16
    addresses, inside = places(rows, start, stop, 0, ROWS, _PRODUCT)
    lower = gl.load(addresses, inside & (i > j), 0.0)
    inverse = _invert_blocks(rows, start, stop)
    right = gl.allocate_shared_memory(gl.float32, [ROWS, ROWS], WIDE_TILE)
    for level in gl.static_range(2):
        bridge = _times(gl.where((i ^ j) >> level == 1, lower, 0.0), inverse, right)
        inverse += _times(inverse, bridge, right)
    gl.store(addresses, inverse, inside & (i >= j))


def invert_in_place(x: Operands) -> None:
    """`saved.inverses` has Aab below its diagonal, and anything elsewhere."""
    matrices, chunks = pointer_operand(x.saved.inverses), x.chunks
    launch(
        _dplr_invert, (x.items,), matrices, chunks.chunk_bounds, chunks.length, x.heads, num_warps=4
    )
