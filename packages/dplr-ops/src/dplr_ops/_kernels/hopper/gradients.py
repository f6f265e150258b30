"""`_kernels.gradients` in Gluon, with everything done in place so that two programs fit.

All eleven operands are requested at once. The decayed factors replace the plain ones, and dAqk
takes w's tile. Each gradient leaves through the tile of the operand that it read last.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from dplr_ops._kernels.decay import activate, grad_decay, split
from dplr_ops._kernels.operands import Operands, Scanned
from ops_common._gluon import (
    ROWS,
    TILE,
    copy_in,
    copy_out,
    left_operand,
    make_barriers,
    multiply,
    product_layout,
    source,
    turned,
)
from ops_common._recurrence.chunks import chunk_at
from ops_common._replay import launch
from ops_common._tile import LOG2E, Value, exp

CHUNK = ROWS
_SQUARE = gl.constexpr(product_layout(64))
_ROW, _COLUMN = gl.constexpr(gl.SliceLayout(1, _SQUARE)), gl.constexpr(gl.SliceLayout(0, _SQUARE))


@gluon.jit
def _tile() -> Value:
    return gl.allocate_shared_memory(gl.bfloat16, [CHUNK, CHUNK], TILE)


@gluon.jit
def _request(sources: Value, full: Value, batch: Value, head: Value, rows: Value) -> Value:
    mbarrier.expect(full, len(sources) * 2 * CHUNK * CHUNK)
    tiles: Value = ()
    for i in gl.static_range(len(sources)):
        tile = _tile()
        copy_in(sources[i], full, tile, batch, head, rows[0], rows[1])
        tiles += (tile,)
    return tiles


@gluon.jit
def _log_decay(w: gl.tensor, tokens: gl.tensor, DECAY: gl.constexpr) -> gl.tensor:
    g = w
    if DECAY != "log":
        real = gl.arange(0, CHUNK, _COLUMN)[None, :] < tokens
        g = gl.where(real, activate(g.to(gl.float32), DECAY), 0.0)
    return g


@gluon.jit
def _add_sums(total: gl.tensor, x: gl.tensor, weights: Value) -> gl.tensor:
    """`total + x @ weights`."""
    parts = split(x, gl.bfloat16)
    first = left_operand(parts[0], weights)
    last = left_operand(parts[len(parts) - 1], weights)
    total = warpgroup_mma(first, weights, total, is_async=True)
    if len(parts) > 1:
        total = warpgroup_mma(last, weights, total, is_async=True)
    return warpgroup_mma_wait(0, [total, first, last])[0]


@gluon.jit
def _both(x: Value, first: Value, second: Value) -> Value:
    """`x firstᵀ` and `x secondᵀ`."""
    return warpgroup_mma_wait(0, [multiply(x, turned(first)), multiply(x, turned(second))])


@gluon.jit
def _add_pairs(grads: Value, factors: Value, pairs: Value) -> Value:
    """`grads[i] + Σⱼ factors[j] @ pairs[2i + j]`."""
    sums: Value = ()
    for i in gl.static_range(2):
        grad = warpgroup_mma(factors[0], pairs[2 * i], grads[i], is_async=True)
        sums += (warpgroup_mma(factors[1], pairs[2 * i + 1], grad, is_async=True),)
    sums = warpgroup_mma_wait(0, sums)
    gl.thread_barrier()
    return sums


@gluon.jit
def _publish(tile: Value, x: gl.tensor) -> None:
    tile.store(x.to(gl.bfloat16))
    fence_async_shared()
    gl.thread_barrier()


@gluon.jit
def _send(target: Value, tile: Value, x: gl.tensor, place: Value) -> None:
    _publish(turned(tile), x)
    copy_out(target, tile, place[0], place[1], place[2], place[3], 0)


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
    table: Value,
    length: gl.tensor,
    heads: gl.tensor,
    key: gl.tensor,
    DECAY: gl.constexpr,
) -> None:
    item = gl.program_id(0)
    slot, head = item // heads, item % heads
    batch, start, stop = chunk_at(slot, table, length, CHUNK)
    if (gl.load(hard + item) != 0) | (start >= stop):
        return
    factors, values, states = (w, q, k, a, b), (d_out, z, v, u), (state, h)
    grads, place, full = (dq, dk, da, db, dw), (batch, head, start, stop), make_barriers(3, 1)
    qk, q, k, a, b = _request(factors, full.index(0), batch, head, (start, stop))
    d_out, z, v, u = _request(values, full.index(1), batch, head, (start, stop))
    state, h = _request(states, full.index(2), slot, head, (0, key))
    qb, ak, ab = _tile(), _tile(), _tile()
    i, j = gl.arange(0, CHUNK, _ROW), gl.arange(0, CHUNK, _COLUMN)[None, :]
    total = gl.load(totals + item.to(gl.int64) * key + i, mask=i < key, other=0.0)
    i = i[:, None]
    _publish(ab, gl.where(i >= j, 0.5, -0.5))

    mbarrier.wait(full.index(0), 0)
    w, q, k, a, b = turned(qk).load(_SQUARE), turned(q), turned(k), turned(a), turned(b)
    g = _log_decay(w, stop - start, DECAY)
    sums = _add_sums(gl.zeros([CHUNK, CHUNK], gl.float32, _SQUARE), g, turned(ab)) * LOG2E
    q.store((q.load(_SQUARE) * scale * gl.exp2(sums)).to(gl.bfloat16))
    a.store((a.load(_SQUARE) * gl.exp2(sums - g.to(gl.float32) * LOG2E)).to(gl.bfloat16))
    k.store((k.load(_SQUARE) * gl.exp2(-sums)).to(gl.bfloat16))
    b.store((b.load(_SQUARE) * gl.exp2(-sums)).to(gl.bfloat16))
    # A zero that the compiler cannot see, or it would keep all three factors and spill.
    sums += 0.0 * scale

    mbarrier.wait(full.index(1), 0)
    for STRICT in gl.static_range(2):
        pairs = _both(z if STRICT else d_out, v, u)
        (ak if STRICT else qk).store(gl.where(i >= j + STRICT, pairs[0], 0.0).to(gl.bfloat16))
        (ab if STRICT else qb).store(gl.where(i >= j + STRICT, pairs[1], 0.0).to(gl.bfloat16))
    fence_async_shared()
    gl.thread_barrier()

    mbarrier.wait(full.index(2), 0)
    half = exp(0.5 * total)[:, None]
    through = gl.sum(state.load(_SQUARE).to(gl.float32) * h.load(_SQUARE), 1)[:, None] * half * half
    dk, db = _both(h, v, u)
    through += gl.sum(k.load(_SQUARE) * dk + b.load(_SQUARE) * db, 1)[:, None] * half
    dk, db = _add_pairs((dk * half, db * half), (q, a), (qk, ak, qb, ab))
    terms = -(k.load(_SQUARE) * dk) - b.load(_SQUARE) * db
    _send(grads[1], v, dk * gl.exp2(-sums), place)
    _send(grads[3], u, db * gl.exp2(-sums), place)

    sums += 0.0 * scale
    dq, da = _both(state, d_out, z)
    pairs = turned(qk), turned(qb), turned(ak), turned(ab)
    dq, da = _add_pairs((dq * half, da * half), (k, b), pairs)
    terms += q.load(_SQUARE) * dq
    _send(grads[0], d_out, dq * gl.exp2(sums) * scale, place)
    w = (w.to(gl.int16, bitcast=True) | (start >> 31).to(gl.int16)).to(w.dtype, bitcast=True)
    g = _log_decay(w, stop - start, DECAY)
    _send(grads[2], z, da * gl.exp2(sums - g.to(gl.float32) * LOG2E), place)

    _publish(ab, gl.where(i + (start >> 31) >= j, 0.5, -0.5))
    da *= a.load(_SQUARE)
    terms += da
    dg = _add_sums(through + 0.5 * gl.sum(terms, 1)[:, None] - da, terms, ab)
    _send(grads[4], state, grad_decay(dg, w, g, DECAY), place)
    tma.store_wait(0)


def gradients(x: Operands, d_out: Tensor, backward: Scanned, grads: list[Tensor]) -> None:
    values = d_out, backward.updates, x.v, x.forward.updates
    tensors = x.w, x.q, x.k, x.a, x.b, *values, x.forward.states, backward.states, *grads
    launch(
        _dplr_gradients,
        (x.items,),
        *(source(t, 64, 64) for t in tensors),
        x.kept.totals,
        x.kept.hard,
        x.shared["scale"],
        x.chunks.table,
        x.chunks.length,
        x.heads,
        x.key,
        DECAY=x.shared["DECAY"],
        num_warps=4,
    )
