"""`_kernels.gradients` for keys of 65 to 128, with a warp for each 16 channels.

All eleven operands are requested at once. The decayed factors replace the plain
ones, dAqk takes w's tile, and each gradient is stored by way of the last tile that it read.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from dplr_ops._kernels.decay import grad_decay
from dplr_ops._kernels.hopper.by_channel import (
    add_sums,
    indices,
    load,
    log_decay,
    send,
    wide,
    zeros,
)
from dplr_ops._kernels.hopper.decay import UNIT
from dplr_ops._kernels.operands import Factors, Operands
from ops_common._kernels.hopper import (
    ROWS,
    TILE,
    Tokens,
    make_barriers,
    store_shared,
    tma_descriptor,
    tma_load_tile,
    transposed,
)
from ops_common._kernels.launcher import launch
from ops_common._kernels.releases import reinterpret, thread_barrier
from ops_common._kernels.tile import LOG2E, Value, exp, to_float32
from ops_common._linear._kernels.call import Scan
from ops_common._linear._kernels.chunks import chunk_at
from ops_common._linear._kernels.hopper.mma_tile import allocate

CHUNK = ROWS


@gluon.jit
def _request(sources: Value, full: Value, batch: Value, head: Value, rows: Value) -> Value:
    mbarrier.expect(full, len(sources) * sources[0].block_type.nbytes)
    SHAPE: gl.constexpr = [sources[0].block_shape[3], sources[0].block_shape[4]]
    tiles: Value = ()
    for i in gl.static_range(len(sources)):
        tile = gl.allocate_shared_memory(gl.bfloat16, SHAPE, TILE)
        tma_load_tile(sources[i], full, tile, batch, head, rows[0], rows[1])
        tiles += (tile,)
    return tiles


@gluon.jit
def _both(x: Value, first: Value, second: Value) -> Value:
    """`x firstᵀ` and `x secondᵀ`."""
    unused = zeros(x.shape[0])
    first = warpgroup_mma(x, transposed(first), unused, use_acc=False, is_async=True)
    second = warpgroup_mma(x, transposed(second), unused, use_acc=False, is_async=True)
    return warpgroup_mma_wait(0, [first, second])


@gluon.jit
def _add_pairs(grads: Value, factors: Value, pairs: Value) -> Value:
    """`grads[i] + Σⱼ factors[j] @ pairs[2i + j]`."""
    sums: Value = ()
    for i in gl.static_range(2):
        grad = warpgroup_mma(factors[0], pairs[2 * i], grads[i], is_async=True)
        sums += (warpgroup_mma(factors[1], pairs[2 * i + 1], grad, is_async=True),)
    sums = warpgroup_mma_wait(0, sums)
    thread_barrier()
    return sums


@gluon.jit
def _mild_gradients(
    factors: Value,
    values: Value,
    states: Value,
    pair_tiles: Value,
    full: Value,
    total: gl.tensor,
    scale: gl.tensor,
    grads: Factors,
    place: Tokens,
    DECAY: gl.constexpr,
) -> None:
    first, q, k, a, b = factors
    d_out, z, v, u = values
    state, h = states
    ak, ab, qb = pair_tiles
    K: gl.constexpr = state.shape[0]
    qk, start, tokens = first.slice(0, CHUNK, 1), place.start, place.stop - place.start
    i, j = indices(CHUNK)
    weights = reinterpret(ab, gl.float16, [CHUNK, CHUNK], TILE) if DECAY == "logit" else ab
    store_shared(weights, gl.where(i >= j, 0.5, -0.5) * (UNIT if DECAY == "logit" else 1.0))

    mbarrier.wait(full.index(0), 0)
    w, spare, q, k, a, b = (
        load(transposed(first)),
        k,
        transposed(q),
        transposed(k),
        transposed(a),
        transposed(b),
    )
    g = log_decay(w, tokens, DECAY)
    summed = (g * (1 / UNIT)).to(gl.float16) if DECAY == "logit" else g
    sums = add_sums(zeros(K), summed, transposed(weights)) * LOG2E
    q.store((wide(q) * scale * gl.exp2(sums)).to(gl.bfloat16))
    a.store((wide(a) * gl.exp2(sums - to_float32(g) * LOG2E)).to(gl.bfloat16))
    k.store((wide(k) * gl.exp2(-sums)).to(gl.bfloat16))
    b.store((wide(b) * gl.exp2(-sums)).to(gl.bfloat16))
    # Add a zero that the compiler cannot fold, or it keeps the exponentials and spills.
    sums += 0.0 * scale

    mbarrier.wait(full.index(1), 0)
    thread_barrier()
    for STRICT in gl.static_range(2):
        pairs = _both(z if STRICT else d_out, v, u)
        (ak if STRICT else qk).store(gl.where(i >= j + STRICT, pairs[0], 0.0).to(gl.bfloat16))
        (ab if STRICT else qb).store(gl.where(i >= j + STRICT, pairs[1], 0.0).to(gl.bfloat16))
    fence_async_shared()
    thread_barrier()

    mbarrier.wait(full.index(2), 0)
    half = exp(0.5 * total)
    through = gl.sum(wide(state) * wide(h), 1)[:, None] * half * half
    dk, db = _both(h, v, u)
    through += gl.sum(wide(k) * dk + wide(b) * db, 1)[:, None] * half
    dk, db = _add_pairs((dk * half, db * half), (q, a), (qk, ak, qb, ab))
    terms = -(wide(k) * dk) - wide(b) * db
    send(grads.k, v, dk * gl.exp2(-sums), place)
    send(grads.b, u, db * gl.exp2(-sums), place)

    sums += 0.0 * scale
    dq, da = _both(state, d_out, z)
    pairs = transposed(qk), transposed(qb), transposed(ak), transposed(ab)
    dq, da = _add_pairs((dq * half, da * half), (k, b), pairs)
    terms += wide(q) * dq
    send(grads.q, d_out, dq * gl.exp2(sums) * scale, place)
    w = (w.to(gl.int16, bitcast=True) | (start >> 31).to(gl.int16)).to(w.dtype, bitcast=True)
    g = log_decay(w, tokens, DECAY)
    send(grads.a, z, da * gl.exp2(sums - to_float32(g) * LOG2E), place)

    store_shared(ab, gl.where(i + (start >> 31) >= j, 0.5, -0.5))
    da *= wide(a)
    terms += da
    dg = add_sums(through + 0.5 * gl.sum(terms, 1)[:, None] - da, terms, ab)
    send(grads.w, spare, grad_decay(dg, w, g, DECAY), place)


@gluon.jit(do_not_specialize=["length", "heads", "key"])
def _dplr_gradients(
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
    DECAY: gl.constexpr,
) -> None:
    item = gl.program_id(0)
    slot, head = item // heads, item % heads
    batch, start, stop = chunk_at(slot, chunk_bounds, length, CHUNK)
    if (gl.load(hard + item) != 0) | (start >= stop):
        return
    grads, place, full = (
        Factors(dq, dk, da, db, dw),
        Tokens(batch, head, start, stop),
        make_barriers(3, 1),
    )
    factors = _request((w, q, k, a, b), full.index(0), batch, head, (start, stop))
    values = _request((d_out, z, v, u), full.index(1), batch, head, (start, stop))
    states = _request((state, h), full.index(2), slot, head, (0, key))
    K: gl.constexpr = states[0].shape[0]
    spare: Value = allocate(gl.bfloat16), allocate(gl.bfloat16)
    spare += (factors[0].slice(CHUNK, CHUNK, 1),)
    channels = indices(K)[0]
    total = gl.load(totals + item.to(gl.int64) * key + channels, mask=channels < key, other=0.0)
    _mild_gradients(factors, values, states, spare, full, total, scale, grads, place, DECAY)
    tma.store_wait(0)
    full._keep_alive()


def gradients(x: Operands, reverse: Scan, grads: Factors) -> None:
    values = reverse.values, reverse.updates, x.v, x.saved.updates
    launch(
        _dplr_gradients,
        (x.items,),
        *(tma_descriptor(t, 64, 128) for t in (x.w, x.q, x.k, x.a, x.b, *values)),
        *(tma_descriptor(t, 128, 128) for t in (x.saved.states, reverse.states)),
        *(tma_descriptor(t, 64, 128) for t in grads),
        x.saved.totals,
        x.saved.hard,
        x.p.scale,
        x.chunks.chunk_bounds,
        x.chunks.length,
        x.heads,
        x.key,
        DECAY=x.p.decay,
        num_warps=8,
    )
