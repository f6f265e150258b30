"""What one value head adds to a chunk's gradients, for each consumer of `gradients`.

The products with S and H come first. Shared memory has room for only one such pair, so the next
head's cannot be loaded until these are released.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ops_common._kernels.hopper import (
    COALESCED,
    Pipeline,
    by_row,
    consumer_release,
    consumer_wait,
    left_operand,
    mma_layout,
    store_shared,
    transposed,
    wgmma_async,
)
from ops_common._kernels.tile import Value, open_rows, to_bfloat16
from ops_common._linear._kernels.chunks import chunk_at
from ops_common._linear._kernels.gated.hopper.vectors import (
    CHUNK,
    K,
    last_sum,
    read_vector,
    write_vector,
)
from ops_common._linear._kernels.gated.vectors import (
    BETA,
    KEY_NORM,
    QUERY_NORM,
    VECTORS,
    G,
    divisible,
)
from ops_common._linear._kernels.hopper.mma_tile import COLUMN, MMA_TILE, ROW, diagonal, lag
from wy_ops._kernels.vectors import (
    BETA_VALUES,
    D_BETA,
    KEY_OUTGOING,
    KEY_STATE,
    PAIRS,
    QUERY_STATE,
    THROUGH,
)

WIDE = gl.constexpr(mma_layout(128))


class Sizes(NamedTuple):
    items: gl.tensor
    """The number of (slot, key head) pairs."""
    length: gl.tensor
    heads: gl.tensor
    group: gl.tensor
    height: gl.tensor


class Pipelines(NamedTuple):
    held: Pipeline
    """q and k, which stay for all of an item's value heads."""
    tokens: Pipeline
    """Each head's dO, dV and U."""
    states: Pipeline
    """Each head's S and H."""
    vectors: Pipeline


class Head(NamedTuple):
    vectors: Value
    stage: gl.tensor
    """This head's stage in `vectors`."""
    terms: gl.tensor
    number: gl.tensor
    """How many heads the program has finished."""
    leaving: gl.tensor
    """The `held` tile that TMA may still be storing the previous result from, or negative."""


@gluon.jit
def locate_item(item: gl.tensor, chunk_bounds: Value, sizes: Sizes) -> Value:
    """The slot, key head, batch row, first token and end."""
    length, heads, group = sizes.length, sizes.heads, sizes.group
    slot = item // (heads // group)
    batch, start, stop = chunk_at(slot, chunk_bounds, length, CHUNK)
    return slot, item % (heads // group), batch, start, stop


@gluon.jit
def _release_result(held: Value, at: Head) -> None:
    if at.leaving >= 0:
        tma.store_wait(0)
        consumer_release(held, at.leaving)


@gluon.jit
def _vector(at: Head, WHICH: gl.constexpr, LAYOUT: gl.constexpr = ROW) -> gl.tensor:
    return read_vector(at.vectors, at.stage, WHICH, LAYOUT)


@gluon.jit
def _imbalance(w: gl.tensor) -> gl.tensor:
    return gl.sum(w, 1) - gl.convert_layout(gl.sum(w, 0), ROW)


@gluon.jit
def _add(grad: gl.tensor, part: gl.tensor, weight: gl.tensor, x: Value) -> Value:
    """`grad + weight part`, and ⟨part, x⟩."""
    along = gl.convert_layout(gl.sum(part * x.load(WIDE), 1), ROW)
    return grad + part * by_row(weight, part), along


@gluon.jit
def _after(grad: gl.tensor, x: gl.tensor, count: gl.tensor) -> gl.tensor:
    """`x`, made to depend on `grad` through the sign of a `count`, which is 0.

    Otherwise ptxas delays the sums of `_add`, and spills their operands meanwhile.
    """
    zero = gl.convert_layout(gl.xor_sum(grad.to(gl.int32, bitcast=True), 1), ROW) & count >> 31
    return x + zero.to(gl.float32, bitcast=True)


@gluon.jit
def _pairs(tokens: Value, at: Head, rows: Value, u: Value, readers: Value, k: Value) -> Value:
    """`rows Uᵀ`, which is the last use of U, and `readers Kᵀ`."""
    pairing = wgmma_async(rows, transposed(u))
    pairs, scores = warpgroup_mma_wait(0, [pairing, wgmma_async(readers, transposed(k))])
    consumer_release(tokens, 3 * at.number + 2)
    return pairs, scores


@gluon.jit
def _decay(at: Head, sums: gl.tensor) -> gl.tensor:
    return gl.exp2(sums[:, None] - _vector(at, G, COLUMN)[None, :])


@gluon.jit
def for_queries(
    grad: gl.tensor, pair_sum: gl.tensor, pipelines: Pipelines, at: Head, q: Value, k: Value
) -> Value:
    """dQ and dP. Their share of PAIRS goes in QUERY_STATE, to which `gates` adds it anyway."""
    tokens, states = pipelines.tokens, pipelines.states
    d_out, state = consumer_wait(tokens, 3 * at.number), consumer_wait(states, 2 * at.number)
    reading = wgmma_async(d_out, state)
    h = consumer_wait(states, 2 * at.number + 1)
    # sum(S ∘ H) is the trace of SHᵀ, which the tensor cores have time for.
    overlap = wgmma_async(state.slice(0, 64), transposed(h.slice(0, 64)))
    overlap = warpgroup_mma(
        state.slice(64, 64), transposed(h.slice(64, 64)), overlap, is_async=True
    )
    part, overlap = warpgroup_mma_wait(0, [reading, overlap])
    consumer_release(states, 2 * at.number)
    consumer_release(states, 2 * at.number + 1)
    _release_result(pipelines.held, at)
    sums, norm = _vector(at, G), _vector(at, QUERY_NORM)
    total = gl.exp2(last_sum(at.vectors, at.stage))
    write_vector(
        at.terms, THROUGH, gl.full([CHUNK], total * gl.sum(diagonal(overlap), 0), gl.float32, ROW)
    )
    grad, along = _add(grad, part, gl.exp2(sums), q)
    along = _after(grad, along, at.number)

    pairs, scores = _pairs(tokens, at, d_out, consumer_wait(tokens, 3 * at.number + 2), q, k)
    consumer_release(tokens, 3 * at.number, 2)
    pairs *= _decay(at, sums)
    scores *= _vector(at, KEY_NORM, COLUMN)[None, :]
    imbalance = _imbalance(gl.where(lag() > 0, pairs * scores * norm[:, None], 0.0))
    write_vector(at.terms, QUERY_STATE, along * gl.exp2(sums) * norm + imbalance)
    return grad, pair_sum + gl.where(lag() >= 0, pairs, 0.0)


@gluon.jit
def _finish_small_rows(v: Value, dv: Value, at: Head, place: Value) -> None:
    item, member, chunk_bounds, sizes, vectors = place
    _, key_head, batch, start, stop = locate_item(item, chunk_bounds, sizes)
    head = key_head * sizes.group + member
    betas = vectors + ((item.to(gl.int64) * sizes.group + member) * VECTORS + BETA) * CHUNK
    v, dv = open_rows(v, batch, head), open_rows(dv, batch, head)
    columns = gl.arange(0, K, gl.SliceLayout(0, COALESCED))[None, :]
    for first in range(0, stop - start, 16):
        rows = first + gl.arange(0, 16, gl.SliceLayout(1, COALESCED))[:, None]
        beta, tokens = gl.load(betas + rows), start + rows
        small = ~divisible(beta) & (tokens < stop) & (columns < v.width)
        z = gl.load(dv.base + tokens * dv.stride + columns, small, 0).to(gl.float32)
        values = gl.load(v.base + tokens * v.stride + columns, small, 0)
        gl.store(at.terms + BETA_VALUES * CHUNK + rows, gl.sum(z * values, 1)[:, None])
        gl.store(dv.base + tokens * dv.stride + columns, z * beta, small)


@gluon.jit
def for_keys(
    grad: gl.tensor, pipelines: Pipelines, at: Head, k: Value, v: Value, dv: Value, place: Value
) -> gl.tensor:
    """dK without its dPᵀQ term. `place` is for `_finish_small_rows`."""
    tokens, states = pipelines.tokens, pipelines.states
    z = consumer_wait(tokens, 3 * at.number + 1)
    recalling = wgmma_async(z, consumer_wait(states, 2 * at.number))
    sums, beta, norm = _vector(at, G), _vector(at, BETA), _vector(at, KEY_NORM)
    large, gamma = divisible(beta), gl.exp2(sums)
    missing_beta, rho = gl.where(large, 1.0, beta), gl.exp2(last_sum(at.vectors, at.stage) - sums)
    part = warpgroup_mma_wait(0, [recalling])
    consumer_release(states, 2 * at.number)
    _release_result(pipelines.held, at)
    grad, along = _add(grad, part, -gamma * missing_beta, k)
    write_vector(at.terms, KEY_STATE, _after(grad, along * gamma * norm, at.number))

    u = consumer_wait(tokens, 3 * at.number + 2)
    part = warpgroup_mma_wait(0, [wgmma_async(u, consumer_wait(states, 2 * at.number + 1))])
    consumer_release(states, 2 * at.number + 1)
    grad, along = _add(grad, part, rho, k)
    write_vector(at.terms, KEY_OUTGOING, _after(grad, along * rho * norm, at.number))
    betas = _vector(at, BETA, gl.BlockedLayout([2], [32], [4], [0]))
    if gl.max((~divisible(betas)).to(gl.int32), 0) > 0:
        _finish_small_rows(v, dv, at, place)

    pairs, scores = _pairs(tokens, at, z, u, k, k)
    d_beta = diagonal(pairs) / (beta * beta)
    e = gl.where(lag() > 0, -pairs * _decay(at, sums), 0.0)
    across = _vector(at, KEY_NORM, COLUMN)[None, :]
    d_beta = gl.where(large, d_beta, gl.sum(e * across * scores, 1) * norm)
    write_vector(at.terms, D_BETA, d_beta)
    # No registers are left to sum E over the heads, so each adds its own, using dV's tile.
    pair_tile, left = z.slice(0, CHUNK, 1), left_operand(e * across * missing_beta[:, None], k)
    rounded = to_bfloat16(e * (missing_beta * norm)[:, None])
    store_shared(pair_tile, rounded)
    adding = warpgroup_mma(left, k, grad, is_async=True)
    adding = warpgroup_mma(transposed(pair_tile), k, adding, is_async=True)
    # KKᵀ is symmetric, so W's column sums are row sums of the transposed tile.
    columns = gl.sum(transposed(pair_tile).load(MMA_TILE) * scores, 1) * norm
    write_vector(at.terms, PAIRS, gl.sum(rounded * (scores * across), 1) - columns)
    grad, left = warpgroup_mma_wait(0, [adding, left])
    consumer_release(tokens, 3 * at.number + 1, 2)
    return grad
