"""The plain `gradients` for one chunk of a head's 128 values: a warpgroup each for dq and dk.

Both sum the gradient of a unit row times its inverse norm. So the norms go into the two tiles of
pairs, which multiply q and k as they are.

dg's terms are the products of these sums with q or k, taken as each part is added. That needs
neither QKᵀ nor KKᵀ. The tiles are strict triangles, and dP's diagonal is added last, since it has
no share in dg and is far larger than the rest under strong decay.

The kernel's loops come to about 60 KB of code, and its warps often wait for instructions. So
rows are scaled and added on tensor cores, where that takes fewer instructions.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ops_common._kernels.hopper import (
    Pipeline,
    by_row,
    consumer_release,
    consumer_wait,
    pinned,
    producer_acquire,
    producer_commit,
    transposed,
    wait_for_stage,
    wgmma_async,
)
from ops_common._kernels.releases import thread_barrier
from ops_common._kernels.tile import Value, to_float32
from ops_common._linear._kernels.gated.hopper.vectors import (
    last_sum,
    pair_factors,
    read_vector,
    write_vector,
)
from ops_common._linear._kernels.gated.vectors import (
    BETA,
    KEY_NORM,
    KEY_READ,
    KEY_WRITE,
    QUERY_NORM,
    QUERY_READ,
    G,
    divisible,
)
from ops_common._linear._kernels.hopper.blocks import (
    add_rows,
    block_pairs,
    load_paired,
    row_products,
    row_weights,
    zero_pairs,
)
from ops_common._linear._kernels.hopper.mma_tile import (
    MMA_TILE,
    ROW,
    diagonal,
    lag,
    masked,
    row_dots,
)
from wy_ops._kernels.hopper.recurrence import Chunk
from wy_ops._kernels.vectors import D_BETA, KEY_OUTGOING, KEY_STATE, PAIRS, QUERY_STATE, THROUGH


class Step(NamedTuple):
    """What both warpgroups get for a chunk."""

    x: Chunk
    q: Value
    keys: Value
    """Every stage's k."""
    incoming: Pipeline
    """dO, and dV as the reverse scan wrote it: Z in the rows whose β is small."""
    d_states: Pipeline
    states: Pipeline
    pairs: Pipeline
    """Its tile has dP. E is in the place of T."""
    diagonals: Value
    """They come with the pairs: dP's diagonal, and that times QKᵀ's."""
    terms: gl.tensor
    number: gl.tensor


@gluon.jit
def _row(x: Chunk, WHICH: gl.constexpr, LAYOUT: gl.constexpr = ROW) -> gl.tensor:
    return read_vector(x.vectors, x.stage, WHICH, LAYOUT)


@gluon.jit
def _scaled(grad: gl.tensor, factor: gl.tensor) -> gl.tensor:
    return grad * by_row(factor, grad)


@gluon.jit
def _halves(grad: gl.tensor) -> Value:
    """A sum leaves too few registers to load a whole tile, so the rest goes half at a time."""
    first, second = gl.split(grad.reshape([64, 2, 64]).permute([0, 2, 1]))
    return (
        gl.convert_layout(first, MMA_TILE, assert_trivial=True),
        gl.convert_layout(second, MMA_TILE, assert_trivial=True),
    )


@gluon.jit
def _columns(tile: Value, HALF: gl.constexpr) -> Value:
    return tile.slice(64 * HALF, 64, 1)


@gluon.jit
def _half(tile: Value, HALF: gl.constexpr) -> gl.tensor:
    return to_float32(_columns(tile, HALF).load(MMA_TILE))


@gluon.jit
def _along(grad: gl.tensor, tile: Value) -> gl.tensor:
    """Each row's product with the tile's."""
    first, second = _halves(grad)
    return row_dots(first, _half(tile, 0)) + row_dots(second, _half(tile, 1))


@gluon.jit
def _add_diagonal(grad: gl.tensor, at: Step, own: Value, other: Value) -> Value:
    """The halves of `grad + diagonal × other`, and the products with `own` before and after."""
    parts, weights = _halves(grad), row_weights(at.diagonals[0].load(ROW))
    before = gl.zeros([64], gl.float32, ROW)
    results: Value = ()
    for half in gl.static_range(2):
        before = pinned(before + row_dots(parts[half], _half(own, half)))
        results += (add_rows(parts[half], weights, _columns(other, half)),)
    after = before + at.diagonals[1].load(ROW)
    thread_barrier()
    return results, before, after


@gluon.jit
def _finish(
    target: Value, parts: Value, rows: Value, along: gl.tensor, L2NORM: gl.constexpr
) -> None:
    """Store a gradient, less `along` times its `rows`."""
    weights = row_weights(-along)
    for half in gl.static_range(2):
        result = add_rows(parts[half], weights, _columns(rows, half)) if L2NORM else parts[half]
        _columns(target, half).store(result.to(target.dtype))


@gluon.jit
def _any_small(x: Chunk) -> gl.tensor:
    """Each warp reads every β, so they agree with no barrier."""
    betas = _row(x, BETA, gl.BlockedLayout([2], [32], [4], [0]))
    return gl.max((~divisible(betas)).to(gl.int32), 0) > 0


@gluon.jit
def _share_pairs(at: Step, d_out: Value, z: Value) -> None:
    """Store dP, E and the diagonals, and write D_BETA."""
    x, u = at.x, transposed(at.x.v)
    pairing = wgmma_async(d_out, u)
    scores = zero_pairs()
    for half in gl.static_range(2):
        keys = load_paired(_columns(x.k, half))
        scores = block_pairs(_columns(at.q, half).load(MMA_TILE), keys, scores)
    own_score = pinned(row_products(scores))
    factors = pinned(pair_factors(x.vectors, x.stage, _row(x, G)))
    beta, rk, rq = _row(x, BETA), _row(x, KEY_NORM), _row(x, QUERY_NORM)
    dp = warpgroup_mma_wait(0, [pairing])
    pairing = wgmma_async(z, u)
    weight = diagonal(dp) * rq * rk
    at.diagonals[0].store(weight)
    at.diagonals[1].store(weight * own_score)
    at.pairs.slots.index(0).store(masked((dp * factors * rq[:, None]).to(x.k.dtype), "gt"))
    e = warpgroup_mma_wait(0, [pairing])
    large, d_beta = divisible(beta), diagonal(e) / (beta * beta)
    e *= factors
    x.inverse.store(masked((e * (gl.where(large, -1.0, -beta) * rk)[:, None]).to(x.k.dtype), "gt"))
    producer_commit(at.pairs.full.index(0))
    if _any_small(x):
        # If ptxas saw that this is `x.k`, it would compute the tile's descriptors here alone.
        k = at.keys.index(x.stage + (pinned(at.number) >> 31))
        gram = warpgroup_mma_wait(0, [wgmma_async(k, transposed(k))])
        d_beta = gl.where(large, d_beta, gl.sum(gl.where(lag() > 0, e * gram, 0.0), 1) * -rk)
    write_vector(at.terms, D_BETA, d_beta)


@gluon.jit
def for_queries(at: Step, scale: gl.tensor, L2NORM: gl.constexpr) -> None:
    """Leave dq in the place of q. dP's share of PAIRS by rows goes in QUERY_STATE."""
    x = at.x
    d_out, z = wait_for_stage(at.incoming, at.number)
    _share_pairs(at, d_out, z)
    state = consumer_wait(at.states, at.number)
    reading = wgmma_async(d_out, state)
    h = consumer_wait(at.d_states, at.number)
    # sum(S ∘ H) is the trace of SHᵀ.
    overlap = wgmma_async(state.slice(0, 64), transposed(h.slice(0, 64)))
    overlap = warpgroup_mma(
        state.slice(64, 64), transposed(h.slice(64, 64)), overlap, is_async=True
    )
    grad, overlap = warpgroup_mma_wait(0, [reading, overlap])
    consumer_release(at.states, at.number)
    mbarrier.arrive(at.incoming.empty.index(0))
    mbarrier.arrive(at.d_states.empty.index(0))
    grad = _scaled(grad, _row(x, QUERY_READ))
    adding = warpgroup_mma(at.pairs.slots.index(0), x.k, grad, is_async=True)
    write_vector(at.terms, THROUGH, diagonal(overlap) * gl.exp2(last_sum(x.vectors, x.stage)))
    grad = warpgroup_mma_wait(0, [adding])

    parts, reads, along = _add_diagonal(grad, at, at.q, x.k)
    write_vector(at.terms, QUERY_STATE, reads)
    rq = gl.where(scale != 0, _row(x, QUERY_NORM) / scale, 0.0)
    # The other warpgroup releases the pairs when it has done with q too.
    producer_acquire(at.pairs, at.number + 1)
    _finish(at.q, parts, at.q, along * rq * rq, L2NORM)


@gluon.jit
def _add_outgoing(grad: gl.tensor, x: Chunk, h: Value, HALF: gl.constexpr) -> Value:
    """Add half of ρ UH, whose columns would not all fit in registers. Return its product with k."""
    part = warpgroup_mma_wait(0, [wgmma_async(x.v, _columns(h, HALF))])
    rho = _row(x, KEY_WRITE)
    along = pinned(row_dots(part, _half(x.k, HALF)) * rho)
    return pinned(grad + part * rho[:, None]), along


@gluon.jit
def for_keys(at: Step, L2NORM: gl.constexpr) -> None:
    """Leave dk in the place of U."""
    x, z = at.x, wait_for_stage(at.incoming, at.number)[1]
    grad = warpgroup_mma_wait(0, [wgmma_async(z, consumer_wait(at.states, at.number))])
    consumer_release(at.states, at.number)
    mbarrier.arrive(at.incoming.empty.index(0))
    beta, read = _row(x, BETA), _row(x, KEY_READ)
    recalled = gl.zeros_like(beta)
    if _any_small(x):
        recalled = gl.where(divisible(beta), 0.0, _along(grad, x.k) * read)
    write_vector(at.terms, KEY_STATE, recalled)
    grad = _scaled(grad, gl.where(divisible(beta), -1.0, -beta) * read)

    dp = consumer_wait(at.pairs, at.number)
    grad = warpgroup_mma_wait(0, [warpgroup_mma(x.inverse, x.k, grad, is_async=True)])
    reads = _along(grad, x.k)
    adding = warpgroup_mma(transposed(x.inverse), x.k, grad, is_async=True)
    grad = warpgroup_mma_wait(0, [warpgroup_mma(transposed(dp), at.q, adding, is_async=True)])
    parts, total, along = _add_diagonal(grad, at, x.k, at.q)
    write_vector(at.terms, PAIRS, reads - (total - reads) + beta * recalled)
    mbarrier.arrive(at.pairs.empty.index(0))

    h = consumer_wait(at.d_states, at.number)
    first, outgoing = _add_outgoing(parts[0], x, h, 0)
    second, more = _add_outgoing(parts[1], x, h, 1)
    consumer_release(at.d_states, at.number)
    write_vector(at.terms, KEY_OUTGOING, outgoing + more)
    rk = _row(x, KEY_NORM)
    _finish(x.v, (first, second), x.k, (along + outgoing + more) * rk * rk, L2NORM)
