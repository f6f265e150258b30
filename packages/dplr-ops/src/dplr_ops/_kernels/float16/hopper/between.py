"""The gradients from pairs of tokens in different subchunks, and from the states.

Write q̂ and â for the factors decayed from their subchunk's start, k̂ and b̂ for those decayed to its
end, and Dₙ for subchunk n's total decay. Two warpgroups hold dq̂ above dâ, and go through the
subchunks n by Horner's rule. Each step updates the rows after subchunk n:

    X = [dO; Z] Sᵀ      X ← X ∘ Dₙ + [dAqk; dAak]ₙ k̂ₙ + [dAqb; dAab]ₙ b̂ₙ

dk̂ and db̂ come the same way from [V; U] Hᵀ, with time reversed.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from dplr_ops._kernels.float16.hopper.runs import (
    SUBCHUNK,
    SUBCHUNKS,
    UNSWIZZLED,
    as_run,
    load_row,
    run_layout,
    stack,
    subchunk_index,
)
from dplr_ops._kernels.float16.hopper.subchunk import TOKEN, decayed_from
from dplr_ops._kernels.float16.hopper.tf32 import (
    allocate_pair,
    summed_order,
)
from dplr_ops._kernels.float16.hopper.values import STACKED, Values, products
from dplr_ops._kernels.operands import Factors
from ops_common._kernels.hopper import ROWS, Tokens, transposed
from ops_common._kernels.releases import thread_barrier
from ops_common._kernels.tile import Value, to_tf32

_LEFT = gl.constexpr(gl.DotOperandLayout(0, STACKED.value, 1))
# A tile of `_store_decayed`, with each entry in the thread that has it in `STACKED`.
_STORED_AS_STACKED = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[1, 0], [0, 8], [8, 0], [16, 0], [32, 0]],
        lane_bases=[[2, 0], [4, 0], [0, 4], [0, 1], [0, 2]],
        warp_bases=[[64, 0], [128, 0], [0, 16]],
        block_bases=[],
        shape=[256, 32],
    )
)


@gluon.jit
def _table(rows: gl.tensor) -> Value:
    return gl.allocate_shared_memory(gl.float32, rows.shape, UNSWIZZLED, rows)


@gluon.jit
def _store_decayed(tile: Value, first: Value, second: Value, reach: Value) -> None:
    """Two runs, each times its `reach`, as `[(subchunk, channel), (run, token)]`."""
    both: Value = ()
    for i in gl.static_range(2 * SUBCHUNK):
        both += ((first + second)[i] * reach[i],)
    tile.store(summed_order(to_tf32(stack(both)).reshape(tile.shape)))


@gluon.jit
def decay_factors(x: Factors) -> Value:
    """The tiles of q̂ with â and of k̂ with b̂, and that of D. `x` has runs, and `x.w` is e^g."""
    decayed = allocate_pair(SUBCHUNKS * ROWS, 2 * SUBCHUNK)
    one = gl.full([SUBCHUNKS, ROWS], 1.0, gl.float32, TOKEN)
    reach = decayed_from(one, x.w)
    _store_decayed(decayed[0], x.q, x.a, reach[1:] + reach[:SUBCHUNK])
    totals = _table(reach[SUBCHUNK])
    left: Value = (one,)
    for i in gl.static_range(SUBCHUNK - 1, 0, -1):
        earlier = (left[0] * x.w[i],)
        left = earlier + left
    _store_decayed(decayed[1], x.k, x.b, left + left)
    return decayed, totals


@gluon.jit
def _column_sums(x: gl.tensor, decayed: Value) -> Value:
    """The sums of x ∘ `decayed` over each subchunk's rows, as `[subchunk, channel]`."""
    own = decayed.load(_STORED_AS_STACKED).reshape([SUBCHUNKS, ROWS, 2, 2, 2, 4])
    own = own.permute([2, 0, 3, 5, 4, 1]).reshape([2 * ROWS, ROWS])
    terms = x * gl.convert_layout(own, STACKED, assert_trivial=True)
    return gl.sum(terms.reshape([2 * SUBCHUNKS, SUBCHUNK, ROWS]), 1)


@gluon.jit
def _by_subchunk(pairs: gl.tensor) -> Value:
    """The columns of each subchunk, of both matrices, as `[rows, 32]`."""
    blocks = pairs.reshape([2 * ROWS, 2, 2, 2, SUBCHUNK]).permute([0, 1, 4, 3, 2])
    early, late = gl.split(blocks.reshape([2 * ROWS, 2 * SUBCHUNK, 2, 2]))
    return gl.split(early) + gl.split(late)


@gluon.jit
def _row_subchunks(like: gl.tensor) -> gl.tensor:
    rows = gl.arange(0, 2 * ROWS, gl.SliceLayout(1, like.type.layout))
    return (rows // SUBCHUNK % SUBCHUNKS)[:, None]


@gluon.jit
def _own_pairs(blocks: Value) -> gl.tensor:
    """The pairs within each subchunk, as `subchunk_gradients` takes them."""
    own = blocks[0]
    for n in gl.static_range(1, SUBCHUNKS):
        own = gl.where(_row_subchunks(own) == n, blocks[n], own)
    own = own.reshape([2, SUBCHUNKS, SUBCHUNK, 2, SUBCHUNK]).permute([1, 2, 4, 0, 3])
    return own.reshape([SUBCHUNKS, 4 * SUBCHUNK * SUBCHUNK])


@gluon.jit
def _beyond(like: gl.tensor, N: gl.constexpr, SIDE: gl.constexpr) -> gl.tensor:
    return _row_subchunks(like) < N if SIDE else _row_subchunks(like) > N


@gluon.jit
def _horner_step(
    grad: gl.tensor,
    blocks: Value,
    decayed: Value,
    totals: Value,
    N: gl.constexpr,
    SIDE: gl.constexpr,
) -> gl.tensor:
    """The pairs with subchunk `N`. It selects, since the unused pairs may have overflowed."""
    left = gl.convert_layout(summed_order(blocks[N]), _LEFT, assert_trivial=True)
    left = gl.where(_beyond(left, N, SIDE), to_tf32(left), 0.0)
    grad *= gl.where(_beyond(grad, N, SIDE), totals.slice(N, 1).load(STACKED), 1.0)
    return warpgroup_mma(left, transposed(decayed.slice(N * ROWS, ROWS)), grad)


@gluon.jit
def _both_rows(sums: Value, N: gl.constexpr) -> gl.tensor:
    return load_row(sums, N) + load_row(sums, SUBCHUNKS + N)


@gluon.jit
def _grad_totals(totals: Value, sums: Value, through: Value) -> gl.tensor:
    """The gradient of each Dₙ, which is a sum over the pairs that span subchunk n.

    `sums[n]` are the `_column_sums` of the readers before step n, and the last are the writers'
    with H. `through` is rowsum(S ∘ H).
    """
    own = subchunk_index()
    grads, to_end = gl.zeros([SUBCHUNKS, ROWS], gl.float32, TOKEN), load_row(through, 0)
    for n in gl.static_range(SUBCHUNKS):
        grad = to_end
        for m in gl.static_range(SUBCHUNKS - 1, n, -1):
            grad = grad * load_row(totals, m) + _both_rows(sums[n], m)
        grads = gl.where(own == n, grad, grads)
        to_end = to_end * load_row(totals, n) + _both_rows(sums[SUBCHUNKS - 1], n)
    return grads


@gluon.jit
def _as_runs(stacked: gl.tensor) -> Value:
    stacked = gl.convert_layout(stacked, run_layout(SUBCHUNK, 8))
    first, second = gl.split(stacked.reshape([2, ROWS, ROWS]).permute([1, 2, 0]))
    return as_run(first), as_run(second)


@gluon.jit
def outer_gradients(
    values: Values, x: Tokens, channels: Value, decayed: Value, totals: Value, TILES: gl.constexpr
) -> Value:
    """The last two arguments of `subchunk_gradients`."""
    readers, pairs, through = products(values, x, channels, 0, TILES)
    through, parts = _table(through.reshape([1, ROWS])), _by_subchunk(pairs)
    sums: Value = ()
    own_pairs = _table(_own_pairs(parts))
    for n in gl.static_range(SUBCHUNKS - 1):
        sums += (_table(_column_sums(readers, decayed[0])),)
        readers = _horner_step(readers, parts, decayed[1], totals, n, 0)

    writers, pairs, _ = products(values, x, channels, 1, TILES)
    sums += (_table(_column_sums(writers, decayed[1])),)
    parts = _by_subchunk(pairs)
    for n in gl.static_range(SUBCHUNKS - 1, 0, -1):
        writers = _horner_step(writers, parts, decayed[0], totals, n, 1)
    thread_barrier()

    dq, da = _as_runs(readers)
    dk, db = _as_runs(writers)
    return Factors(dq, dk, da, db, _grad_totals(totals, sums, through)), own_pairs
