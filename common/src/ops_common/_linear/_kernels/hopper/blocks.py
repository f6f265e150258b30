"""Products within each warp's 16 tokens, with `mma.sync`. They need no shared memory or barrier.

A `[64, C]` tile in the layout of a wgmma's result is also, register for register, a batch of four
`[16, C]` results of `mma.sync`, a left operand of it, and the transpose of a right operand.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ops_common._kernels.hopper import pinned
from ops_common._kernels.tile import Value, to_bfloat16, to_float32
from ops_common._linear._kernels.hopper.mma_tile import COLUMN, MMA_TILE, ROW

_BLOCKS = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1, 1], [1, 16, 8]))
_LEFT, _RIGHT = (gl.constexpr(gl.DotOperandLayout(i, _BLOCKS.value, 2)) for i in range(2))
# `_RIGHT` for a `[64, 64]` tile, whose rows are the tokens that a product sums over.
_SUMMED_ROWS = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[1, 0], [8, 0], [0, 8], [0, 16], [0, 32]],
        lane_bases=[[2, 0], [4, 0], [0, 1], [0, 2], [0, 4]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[64, 64],
    )
)
# The transpose of `_RIGHT`, for a tile whose columns a product sums over.
_PAIRED_ROWS = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 8], [0, 16], [0, 32], [8, 0]],
        lane_bases=[[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[64, 64],
    )
)
_HALVES = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [2, 2, 1], [1, 16, 8]))
# The transpose of its right operand: two warps each hold the same 32 rows.
_OWN_HALF = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 8], [0, 16], [0, 32], [8, 0], [16, 0]],
        lane_bases=[[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[0, 0], [32, 0]],
        block_bases=[],
        shape=[64, 64],
    )
)


@gluon.jit
def _as_blocks(x: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(x.reshape([4, 16, x.shape[1]]), LAYOUT, assert_trivial=True)


@gluon.jit
def _index(AXIS: gl.constexpr, LAYOUT: gl.constexpr, SIZE: gl.constexpr = 16) -> gl.tensor:
    index = gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(3 - AXIS, LAYOUT)))
    return index[None, :].expand_dims(3 - AXIS).broadcast_to([64 // SIZE, SIZE, SIZE])


@gluon.jit
def pair_indices() -> Value:
    """The row and the column of each entry of `block_pairs`, within its block."""
    return _index(1, _BLOCKS), _index(2, _BLOCKS)


@gluon.jit
def weight_indices() -> Value:
    """The same for the weights of `block_sums`, but counted from the chunk's start."""
    block = gl.arange(0, 4, gl.SliceLayout(1, gl.SliceLayout(2, _LEFT)))[:, None][:, :, None]
    return _index(1, _LEFT) + 16 * block, _index(2, _LEFT) + 16 * block


@gluon.jit
def zero_pairs() -> gl.tensor:
    return gl.zeros([4, 16, 16], gl.float32, _BLOCKS)


@gluon.jit
def load_summed(tile: Value) -> gl.tensor:
    """A `[64, 64]` tile of shared memory, for `block_sums`."""
    return _as_blocks(tile.load(_SUMMED_ROWS), _RIGHT)


@gluon.jit
def load_paired(tile: Value) -> gl.tensor:
    """The same, as the second operand of `block_pairs`."""
    return tile.load(_PAIRED_ROWS)


@gluon.jit
def block_sums(weights: gl.tensor, x: gl.tensor, PLUS: gl.constexpr = 0.0) -> gl.tensor:
    """Each block's `weights @ x + PLUS`, as a `[64, 64]` tile."""
    sums = mma_v2(weights, x, gl.full([4, 16, 64], PLUS, gl.float32, _BLOCKS))
    return gl.convert_layout(sums.reshape([64, 64]), MMA_TILE, assert_trivial=True)


@gluon.jit
def block_pairs(x: gl.tensor, y: gl.tensor, plus: Value = None) -> gl.tensor:
    """The four diagonal blocks of x yᵀ, `plus` others."""
    right = y.reshape([4, 16, y.shape[1]]).permute([0, 2, 1])
    right = gl.convert_layout(right, _RIGHT, assert_trivial=True)
    return mma_v2(_as_blocks(x, _LEFT), right, zero_pairs() if plus is None else plus)


@gluon.jit
def row_products(pairs: gl.tensor) -> gl.tensor:
    """The diagonal of `block_pairs`, as a `ROW`."""
    i, j = pair_indices()
    return gl.convert_layout(gl.sum(gl.where(i == j, pairs, 0.0), 2).reshape([64]), ROW)


@gluon.jit
def row_weights(weight: gl.tensor) -> Value:
    """A float32 `ROW` as diagonal weights for `add_rows`, in two bfloat16 parts."""
    i, j = gl.arange(0, 64, ROW)[:, None], gl.arange(0, 16, COLUMN)[None, :]
    # If the compiler saw which registers are zero, it would copy the operand for every product.
    weights = gl.where(i % 16 == pinned(j), weight[:, None], 0.0)
    high = to_bfloat16(weights)
    return _as_blocks(high, _LEFT), _as_blocks(to_bfloat16(weights - to_float32(high)), _LEFT)


@gluon.jit
def add_rows(total: gl.tensor, weights: Value, tile: Value) -> gl.tensor:
    """Add each row of a `[64, 64]` tile of shared memory, times its weight.

    That takes a third of the instructions that unpacking and multiplying the tile do.
    """
    rows, total = load_summed(tile), _as_blocks(total, _BLOCKS)
    total = mma_v2(weights[0], rows, mma_v2(weights[1], rows, total))
    return gl.convert_layout(total.reshape([64, 64]), MMA_TILE, assert_trivial=True)


@gluon.jit
def zero_half_pairs() -> gl.tensor:
    return gl.zeros([2, 32, 32], gl.float32, _HALVES)


@gluon.jit
def add_half_pairs(pairs: gl.tensor, x: gl.tensor, y: Value) -> gl.tensor:
    """Add the two diagonal 32×32 blocks of x yᵀ, for a tile y in shared memory."""
    left = gl.convert_layout(x.reshape([2, 32, 64]), gl.DotOperandLayout(0, _HALVES, 2), True)
    right = y.load(_OWN_HALF).reshape([2, 32, 64]).permute([0, 2, 1])
    return mma_v2(left, gl.convert_layout(right, gl.DotOperandLayout(1, _HALVES, 2), True), pairs)


@gluon.jit
def _twice(pairs: gl.tensor) -> gl.tensor:
    return gl.join(pairs, pairs).permute([0, 1, 3, 2])


@gluon.jit
def block_diagonal(pairs: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """A `[64, 64]` tile with these blocks on its diagonal, and zeros elsewhere."""
    tile = _twice(_twice(pairs.to(DTYPE)).reshape([4, 16, 32])).reshape([64, 64])
    own = gl.arange(0, 64, ROW)[:, None] // 16 == gl.arange(0, 64, COLUMN)[None, :] // 16
    return gl.where(own, gl.convert_layout(tile, MMA_TILE, assert_trivial=True), 0.0).to(DTYPE)


@gluon.jit
def merged(pairs: gl.tensor, half_pairs: gl.tensor) -> gl.tensor:
    """`half_pairs`, with `pairs` as its diagonal blocks."""
    pairs = gl.convert_layout(_twice(pairs).reshape([2, 32, 32]), _HALVES, assert_trivial=True)
    return gl.where(_index(1, _HALVES, 32) >> 4 == _index(2, _HALVES, 32) >> 4, pairs, half_pairs)


@gluon.jit
def repeated(half_pairs: gl.tensor) -> gl.tensor:
    """A `[64, 64]` tile with each of the two blocks in both halves of its rows."""
    return gl.convert_layout(_twice(half_pairs).reshape([64, 64]), MMA_TILE, assert_trivial=True)
