"""One chunk of a scan, with `_kernels.steps`' equations and a `[K, V]` state.

Names are the forward's: in reverse, the tiles Q and A hold k and b, and K and B hold q and a.
Two programs fit on an SM only if a step needs no shared memory beyond its seven tiles, so they are
reused:

    K, B    are decayed in place
    W       takes Ŝ
    A       takes a hard chunk's Aak, then T's right-hand side
    T       takes a hard chunk's Aqb, then U
    Q       takes a hard chunk's Aqk or a mild one's S, then O

`backward` needs those tiles afterwards, and has more. There Q and A are decayed in place too, Ŝ is
in `CENTRED` and a hard chunk's scores from `SCORES` on, and a spare tile takes T's right-hand side
and then O.

A hard chunk has no anchor, which changes only the sums' weights and some factors.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from dplr_ops._kernels.decay import headroom, state_factors
from dplr_ops._kernels.hopper.decay import decay_sums, floored
from ops_common._kernels.hopper import (
    ROWS,
    left_operand,
    store_shared,
    tma_load_tile,
    tma_store_tile,
    transposed,
    wgmma_async,
)
from ops_common._kernels.releases import thread_barrier
from ops_common._kernels.tile import LOG2E, Value, exp, to_float32
from ops_common._linear._kernels.hopper.mma_tile import COLUMN, MMA_TILE, masked

TILES = gl.constexpr(7)
W, K, A, B, T, V, Q, CENTRED, SCORES = map(gl.constexpr, range(9))


class Chunk(NamedTuple):
    batch: gl.tensor
    head: gl.tensor
    column: gl.tensor
    """The program's first value."""
    slot: gl.tensor
    start: gl.tensor
    stop: gl.tensor
    tiles: Value
    first: gl.tensor
    """The index of its first tile in `tiles`."""
    hard: gl.tensor
    total: gl.tensor
    """The sum of its log decay, for each row of the state."""
    first_w: gl.tensor
    """Its first token's w, likewise. Only the forward has it."""


@gluon.jit
def _tile(x: Chunk, WHICH: Value) -> Value:
    return x.tiles.index(x.first + WHICH)


@gluon.jit
def _matrix(x: Chunk, WHICH: gl.constexpr, TRANSPOSED: gl.constexpr) -> gl.tensor:
    return (transposed(_tile(x, WHICH)) if TRANSPOSED else _tile(x, WHICH)).load(MMA_TILE)


@gluon.jit
def _visible(x: gl.tensor, like: Value, STRICT: gl.constexpr, REVERSE: gl.constexpr) -> gl.tensor:
    RELATION: gl.constexpr = ("l" if REVERSE else "g") + ("t" if STRICT else "e")
    return left_operand(masked(x.to(gl.bfloat16), RELATION), like)


@gluon.jit
def _decay(x: Chunk, WHICH: gl.constexpr, factor: gl.tensor) -> None:
    _tile(x, WHICH).store((to_float32(_matrix(x, WHICH, False)) * factor).to(gl.bfloat16))


@gluon.jit
def _inverse_parts(x: Chunk, REVERSE: gl.constexpr) -> Value:
    like = _tile(x, T)
    high = _visible(_matrix(x, T, False), like, False, REVERSE)
    return high, _visible(_matrix(x, T, True), like, False, REVERSE)


@gluon.jit
def _take_left(x: Chunk, stored: Value, READS: gl.constexpr, REVERSE: gl.constexpr) -> Value:
    """Load q, a and T's parts, and request a hard chunk's scores in their place."""
    a = _matrix(x, A, False)
    q = _matrix(x, Q, False) if READS else a
    high, low = _inverse_parts(x, REVERSE)
    if x.hard:
        fence_async_shared()
        thread_barrier()
        sources, full = stored
        mbarrier.expect(full, 3 * sources[0].block_type.nbytes)
        tma_load_tile(sources[0], full, _tile(x, A), x.batch, x.head, x.start, x.stop)
        tma_load_tile(sources[1], full, _tile(x, T), x.batch, x.head, x.start, x.stop)
        tma_load_tile(sources[2], full, _tile(x, Q), x.batch, x.head, x.start, x.stop)
    return q, a, high, low


@gluon.jit
def start_step(
    x: Chunk,
    stored: Value,
    scale: gl.tensor,
    READS: gl.constexpr,
    DECAY: gl.constexpr,
    REVERSE: gl.constexpr,
) -> Value:
    """Decay the factors, and return the left operands: q̃, ã and T's two parts.

    `stored` is the sources of Aak, Aqb and Aqk, and their barrier. For `backward` it is None, and
    the left operands stay in their tiles.
    """
    w = _tile(x, W)
    if DECAY == "log" and x.hard:
        store_shared(w, floored(w.load(MMA_TILE)))
    if REVERSE:
        scratch = _tile(x, CENTRED) if stored is None else w
        share = gl.where(x.hard, 0.0, 0.5)
        g, sums = decay_sums(w, x.stop - x.start, (share, share), "gt", DECAY, scratch)
        before, after = exp(sums[0]), exp(sums[1])
        through = gl.exp2((sums[0] + g) * LOG2E) * scale
    else:
        # In a mild chunk the sums are G − g − G₀ and G₀ − G, where G₀ is the first token's.
        mild, first = gl.where(x.hard, 0.0, 1.0), gl.arange(0, ROWS, COLUMN)[None, :] == 0
        shares = gl.where(first, mild, 0.0), gl.where(first, 0.0, mild)
        g, sums = decay_sums(w, x.stop - x.start, shares, "gt", DECAY, w)
        exponent = sums[0] * LOG2E + mild * headroom(ROWS)
        before, after = gl.exp2(exponent), gl.exp2(sums[1] * LOG2E - mild * headroom(ROWS))
        through = gl.exp2(exponent + g * LOG2E)
    _decay(x, K, through if REVERSE else after)
    _decay(x, B, before if REVERSE else after)
    if stored is None:
        _decay(x, Q, after)
        _decay(x, A, after)
        return _tile(x, Q), _tile(x, A)
    else:
        q, a, high, low = _take_left(x, stored, READS, REVERSE)
        q = left_operand(to_float32(q) * (after if REVERSE else through), w)
        return q, left_operand(to_float32(a) * (after if REVERSE else before), w), high, low


@gluon.jit
def _products(x: Chunk, q: Value, a: Value, READS: gl.constexpr) -> Value:
    """Aak and, if `READS`, Aqb and Aqk, before their masks."""
    k = transposed(_tile(x, K))
    if READS:
        first, second = wgmma_async(a, k), wgmma_async(q, transposed(_tile(x, B)))
        return warpgroup_mma_wait(0, [first, second, wgmma_async(q, k), q, a])
    else:
        return warpgroup_mma_wait(0, [wgmma_async(a, k), a])


@gluon.jit
def _scores(
    x: Chunk,
    q: gl.tensor,
    a: gl.tensor,
    stored: Value,
    READS: gl.constexpr,
    REVERSE: gl.constexpr,
) -> Value:
    """Aak, Aqb and Aqk. `stored` is the barrier and the phase that a hard chunk's come with."""
    k = _tile(x, K)
    # `backward` multiplies for hard chunks too, or ptxas would set its descriptors in a branch.
    if stored is None:
        products = _products(x, q, a, READS)
    if x.hard:
        if stored is not None:
            mbarrier.wait(stored[0], stored[1])
        ak = left_operand(_matrix(x, SCORES if stored is None else A, REVERSE), k)
        qb = left_operand(_matrix(x, SCORES + 1 if stored is None else T, REVERSE), k)
        qk = left_operand(_matrix(x, SCORES + 2 if stored is None else Q, REVERSE), k)
        thread_barrier()
    else:
        mild = products if stored is None else _products(x, q, a, READS)
        ak = _visible(mild[0], k, not REVERSE, REVERSE)
        qb = _visible(mild[1], k, REVERSE, REVERSE) if READS else ak
        qk = _visible(mild[2], k, False, REVERSE) if READS else ak
    return ak, qb, qk


@gluon.jit
def finish_step(
    state: gl.tensor,
    x: Chunk,
    left: Value,
    stored: Value,
    outputs: Value,
    key: gl.tensor,
    scale: gl.tensor,
    DECAY: gl.constexpr,
    REVERSE: gl.constexpr,
    spare: Value = None,
) -> gl.tensor:
    """The rest of the step, after a barrier. `left` is what `start_step` returned."""
    q, a = left[0], left[1]
    out, states, updates = outputs
    v, u = _tile(x, V), _tile(x, T)
    if spare is None:
        centred, right, staging = _tile(x, W), _tile(x, A), _tile(x, Q)
        saved = _tile(x, gl.where(x.hard, W, Q))
        if states is not None:
            saved.store(state.to(gl.bfloat16))
    else:
        centred, right, staging, saved = _tile(x, CENTRED), spare, spare, _tile(x, CENTRED)
    if REVERSE:
        entering = exp(gl.where(x.hard, 0.0, 0.5 * x.total))
        leaving = entering
    else:
        entering, leaving = state_factors(x.first_w, x.total, ROWS, DECAY)
        entering, leaving = gl.where(x.hard, 1.0, entering), gl.where(x.hard, 1.0, leaving)
    state *= entering[:, None]
    store_shared(centred, state)
    if states is not None and (spare is None or x.hard):
        tma_store_tile(states, saved, x.slot, x.head, 0, key, x.column)
    state *= exp(gl.where(x.hard, x.total, 0.0))[:, None]

    ak, qb, qk = _scores(x, q, a, stored, out is not None, REVERSE)
    recalling = warpgroup_mma(ak, v, wgmma_async(a, centred), is_async=True)
    writing = warpgroup_mma(transposed(_tile(x, K)), v, state, is_async=True)
    high, low = _inverse_parts(x, REVERSE) if stored is None else left[2:]
    store_shared(right, warpgroup_mma_wait(1, [recalling, a, ak])[0])
    solving = warpgroup_mma(high, right, wgmma_async(low, right), is_async=True)
    if out is not None:
        reading = warpgroup_mma(qk, v, wgmma_async(q, centred), is_async=True)
    update = warpgroup_mma_wait(0 if out is None else 2, [solving, high, low])[0]
    tma.store_wait(0)
    store_shared(u, update)
    if updates is not None and (spare is None or x.hard):
        tma_store_tile(updates, u, x.batch, x.head, x.start, x.stop, x.column)

    if out is not None:
        reading = warpgroup_mma(qb, u, reading, is_async=True)
    writing = warpgroup_mma(transposed(_tile(x, B)), u, writing, is_async=True)
    if out is not None:
        o = warpgroup_mma_wait(1, [reading, q, qk, qb])[0]
        store_shared(staging, o if REVERSE else o * scale)
        tma_store_tile(out, staging, x.batch, x.head, x.start, x.stop, x.column)
    return warpgroup_mma_wait(0, [writing]) * leaving[:, None]
