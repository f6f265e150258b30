"""`_kernels.hard_gradients` for up to 64 channels, in fourteen tiles, so two programs share an SM.

XYᵀ is read as the transpose of YXᵀ, so three tiles hold the four matrices.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from dplr_ops._kernels.decay import grad_decay
from dplr_ops._kernels.hopper.decay import log_decay, start_sums, store_parts
from dplr_ops._kernels.hopper.subchunk_decay import (
    LEVELS,
    decayed_factors,
    is_later,
    orient,
    pair_levels,
)
from dplr_ops._kernels.operands import Factors, Operands
from dplr_ops._kernels.subchunk_decay import ones_where, own_items
from ops_common._kernels.hopper import (
    ROWS,
    left_operand,
    make_barriers,
    store_shared,
    tma_descriptor,
    tma_load_tile,
    tma_store_tile,
    transposed,
    wgmma_async,
)
from ops_common._kernels.launcher import launch
from ops_common._kernels.releases import thread_barrier
from ops_common._kernels.tile import Value, exp, to_bfloat16
from ops_common._linear._kernels.call import Scan
from ops_common._linear._kernels.chunks import chunk_at
from ops_common._linear._kernels.hopper.mma_tile import (
    COLUMN,
    MMA_TILE,
    ROW,
    allocate,
    constant,
    diagonal,
    masked,
)


@gluon.jit
def _from_state(
    dg: gl.tensor, parts: Value, factors: Value, rows: Value, state: Value, LATER: gl.constexpr
) -> Value:
    """The gradients of two `factors`, and the new dg. The state's tile is overwritten."""
    weights = left_operand(constant("lt" if LATER else "gt", 1.0), state)
    summing = start_sums(weights, parts)
    products = wgmma_async(rows[0], transposed(state)), wgmma_async(rows[1], transposed(state))
    decay = exp(warpgroup_mma_wait(2, [summing, weights])[0])
    first, second = warpgroup_mma_wait(0, products)
    first, second = to_bfloat16(first * decay), to_bfloat16(second * decay)
    thread_barrier()
    store_shared(state, factors[0].load(MMA_TILE) * first + factors[1].load(MMA_TILE) * second)
    weights = left_operand(constant("gt" if LATER else "lt", 1.0), state)
    adding = warpgroup_mma(weights, state, dg, is_async=True)
    return first, second, warpgroup_mma_wait(0, [adding, weights])[0]


@gluon.jit
def _both_triangles(target: Value, below: Value, above: Value) -> gl.tensor:
    """Store one pair's product below the diagonal and another's above it. Return the first's."""
    products = (
        wgmma_async(below[0], transposed(below[1])),
        wgmma_async(above[0], transposed(above[1])),
    )
    lower, upper = warpgroup_mma_wait(0, products)
    target.store(masked(lower.to(gl.bfloat16), "gt") + masked(upper.to(gl.bfloat16), "lt"))
    return diagonal(lower)[:, None]


@gluon.jit
def _gathered(first: Value, second: Value, pairs: gl.tensor, P: Value, R: Value) -> gl.tensor:
    first = left_operand(first.load(MMA_TILE) * pairs, P)
    summing = wgmma_async(first, P)
    second = left_operand(second.load(MMA_TILE) * pairs, R)
    summing = warpgroup_mma(second, R, summing, is_async=True)
    return to_bfloat16(warpgroup_mma_wait(0, [summing, first, second])[0])


@gluon.jit
def _chunk_gradients(
    factors: Value,
    values: Value,
    states: Value,
    spare: Value,
    full: Value,
    phase: gl.tensor,
    total: gl.tensor,
    scale: gl.tensor,
    tokens: gl.tensor,
    DECAY: gl.constexpr,
) -> None:
    """Leave dq, dk, da, db and dw in the tiles of dO, V, Z, U and k. `total` is a column."""
    w_tile, q, k, a, b = factors
    d_out, z, v, u = values
    state, h = states
    early, YY = spare[1], spare[2]
    mbarrier.wait(full.index(0), phase)
    w = w_tile.load(MMA_TILE)
    g = log_decay(w, tokens, DECAY)
    early.store((q.load(MMA_TILE) * scale * exp(g.to(gl.float32))).to(gl.bfloat16))
    parts = store_parts(g, (w_tile, spare[0]))

    mbarrier.wait(full.index(1), phase)
    mbarrier.wait(full.index(2), phase)
    through = gl.sum(state.load(MMA_TILE).to(gl.float32) * h.load(MMA_TILE) * exp(total), 1)
    dg = gl.zeros(w.shape, gl.float32, MMA_TILE) + gl.convert_layout(through, COLUMN)[None, :]
    dq, da, dg = _from_state(dg, parts, (early, a), (d_out, z), state, LATER=False)
    dk, db, dg = _from_state(dg, parts, (k, b), (v, u), h, LATER=True)
    thread_barrier()
    YX, XX = states
    own_k = _both_triangles(YY, (d_out, v), (v, d_out)) * scale
    own_b = _both_triangles(YX, (d_out, u), (v, z)) * scale
    _both_triangles(XX, (z, u), (u, z))
    thread_barrier()

    P, R, terms, to_middle = values
    inward = pair_levels()
    for level in tl.range(1, LEVELS + 1, disable_licm=True):
        inward, later = orient(inward, level), is_later(level)
        p, r, factor = decayed_factors((early, k, a, b), parts, inward, level, gl.bfloat16)
        P.store(p)
        store_shared(R, r)
        pairs = ones_where(inward, "eq", level)
        dP, dR = _gathered(YY, YX, pairs, P, R), _gathered(transposed(YX), XX, pairs, P, R)
        to_middle.store(ones_where(inward, "gt", level))
        store_shared(terms, P.load(MMA_TILE) * dP + R.load(MMA_TILE) * dR)
        adding = warpgroup_mma(transposed(to_middle), terms, dg, is_async=True)
        dP, dR = dP * factor, dR * factor
        later, earlier = later.to(gl.bfloat16), (~later).to(gl.bfloat16)
        dq, dk = dq + dP * later, dk + dP * earlier
        da, db = da + dR * later, db + dR * earlier
        dg = warpgroup_mma_wait(0, [adding])

    # From q' back to q, which also meets its own token's k and b.
    thread_barrier()
    z.store(da)
    v.store((dk + own_k * q.load(MMA_TILE)).to(gl.bfloat16))
    u.store((db + own_b * q.load(MMA_TILE)).to(gl.bfloat16))
    dg += dq.to(gl.float32) * early.load(MMA_TILE)
    g = w_tile.load(MMA_TILE).to(gl.float32)
    if DECAY != "log":
        g += spare[0].load(MMA_TILE)
    dq = dq * scale * exp(g) + own_k * k.load(MMA_TILE) + own_b * b.load(MMA_TILE)
    d_out.store(dq.to(gl.bfloat16))
    store_shared(k, grad_decay(dg, w, g, DECAY))


@gluon.jit
def _allocate(COUNT: gl.constexpr) -> Value:
    tiles: Value = ()
    for _ in gl.static_range(COUNT):
        tiles += (allocate(gl.bfloat16),)
    return tiles


@gluon.jit
def _request(
    sources: Value, tiles: Value, full: Value, batch: Value, head: Value, rows: Value
) -> None:
    mbarrier.expect(full, len(sources) * sources[0].block_type.nbytes)
    for i in gl.static_range(len(sources)):
        tma_load_tile(sources[i], full, tiles[i], batch, head, rows[0], rows[1])


@gluon.jit(do_not_specialize=["length", "heads", "key", "items", "group"])
def _dplr_hard_gradients(
    w: Value,
    q: Value,
    k: Value,
    a: Value,
    b: Value,
    d_out: Value,
    z: Value,
    v: Value,
    u: Value,
    state: Value,
    h: Value,
    dq: Value,
    dk: Value,
    da: Value,
    db: Value,
    dw: Value,
    totals: gl.tensor,
    hard: gl.tensor,
    scale: gl.float32,
    chunk_bounds: Value,
    length: gl.tensor,
    heads: gl.tensor,
    key: gl.tensor,
    items: gl.tensor,
    group: gl.tensor,
    DECAY: gl.constexpr,
) -> None:
    lanes = gl.arange(0, 32, gl.BlockedLayout([1], [32], [4], [0]))
    first, end = own_items(hard, items, group, lanes, 1)
    factors, values, states, spare = _allocate(5), _allocate(4), _allocate(2), _allocate(3)
    full, grads, done = make_barriers(3, 1), (dq, dk, da, db, dw), 0
    for item in tl.range(first, end, disable_licm=True):
        slot, head = item // heads, item % heads
        batch, start, stop = chunk_at(slot, chunk_bounds, length, ROWS)
        if (gl.load(hard + item) != 0) & (start < stop):
            _request((w, q, k, a, b), factors, full.index(0), batch, head, (start, stop))
            _request((d_out, z, v, u), values, full.index(1), batch, head, (start, stop))
            _request((state, h), states, full.index(2), slot, head, (0, key))
            channels = gl.arange(0, ROWS, ROW)[:, None]
            total = gl.load(totals + item.to(gl.int64) * key + channels, channels < key, 0.0)
            _chunk_gradients(
                factors, values, states, spare, full, done & 1, total, scale, stop - start, DECAY
            )
            results = values[0], values[2], values[1], values[3], factors[2]
            for i in gl.static_range(len(grads)):
                tma_store_tile(grads[i], results[i], batch, head, start, stop, 0)
            tma.store_wait(0)
            thread_barrier()
            done += 1
    full._keep_alive()


def hard_gradients(x: Operands, reverse: Scan, grads: Factors) -> None:
    values = reverse.values, reverse.updates, x.v, x.saved.updates
    tensors = x.w, x.q, x.k, x.a, x.b, *values, x.saved.states, reverse.states, *grads
    programs, groups = x.hard_groups
    launch(
        _dplr_hard_gradients,
        (programs,),
        *(tma_descriptor(t, 64, 64) for t in tensors),
        x.saved.totals,
        x.saved.hard,
        x.p.scale,
        x.chunks.chunk_bounds,
        x.chunks.length,
        x.heads,
        x.key,
        **groups,
        DECAY=x.p.decay,
        num_warps=4,
    )
