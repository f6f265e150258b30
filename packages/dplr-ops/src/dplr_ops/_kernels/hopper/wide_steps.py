"""One chunk of a scan for keys of 65 to 128, with `_kernels.steps`' equations transposed.

Two warpgroups hold a `[V, K]` state, which is the left operand of its products. Names are the
forward's: in reverse, the tiles Q and A hold k and b, K and B hold q and a, and Aak and Aqb swap.
Two stages fill nearly all of shared memory, so their tiles are reused:

    Q, K, A, B    are decayed in place
    W             takes Aak and Aqk
    T             takes T's rounding error, and a spare tile the rest of T
    A, Q, V       take Aqb, U and O
    K, B          take the next step's state, on its way to global memory
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from dplr_ops._kernels.decay import headroom, state_factors
from dplr_ops._kernels.hopper.by_channel import (
    add_sums,
    indices,
    load,
    log_decay,
    send,
    wide,
    zeros,
)
from dplr_ops._kernels.hopper.decay import floored
from ops_common._kernels.hopper import ROWS, Tokens, store_shared, tma_store_tile, transposed
from ops_common._kernels.releases import thread_barrier
from ops_common._kernels.tile import LOG2E, Value, exp, open_rows, to_float32

WIDTH = gl.constexpr(128)


class Stage(NamedTuple):
    """A chunk's tiles. All but the last are `[64, 128]`."""

    w: Value
    k: Value
    a: Value
    b: Value
    v: Value
    q: Value
    inverse: Value


class Workspace(NamedTuple):
    earlier: Value
    """Ones in the strict lower triangle."""
    spare: Value
    factors: Value
    """For each key, the state's factors: before it is read, before it is written, and after."""


@gluon.jit
def keep_state(target: Value, free: Stage, state: gl.tensor, place: Value, key: gl.tensor) -> None:
    """`place` is the slot, the head and the first value."""
    halves = gl.split(state.to(gl.bfloat16).reshape([WIDTH, 2, ROWS]).permute([0, 2, 1]))
    transposed(free.k).store(halves[0])
    store_shared(transposed(free.b), halves[1])
    tma_store_tile(target, free.k, place[0], place[1], 0, key, place[2])
    tma_store_tile(target, free.b, place[0], place[1], ROWS, key, place[2])


@gluon.jit
def _decay(tile: Value, factor: gl.tensor) -> None:
    transposed(tile).store((wide(transposed(tile)) * factor).to(gl.bfloat16))


@gluon.jit
def start_step(
    x: Stage,
    room: Workspace,
    tokens: gl.tensor,
    hard: gl.tensor,
    scale: gl.tensor,
    READS: gl.constexpr,
    DECAY: gl.constexpr,
    REVERSE: gl.constexpr,
) -> gl.tensor:
    """Decay the factors, and store the state's factors and T's larger part. Return the other."""
    summed = log_decay(load(transposed(x.w)), tokens, DECAY)
    if DECAY != "logit":
        summed = floored(summed)
    before, g = add_sums(zeros(WIDTH), summed, transposed(room.earlier)), to_float32(summed)
    total = gl.sum(g, 1)
    if REVERSE:
        anchor, constant = 0.5 * total, 0.0
        entering, leaving = exp(anchor), exp(anchor)
    else:
        anchor = gl.sum(gl.where(indices(WIDTH)[1] == 0, g, 0.0), 1)
        constant = gl.where(hard, 0.0, headroom(ROWS))
        entering, leaving = state_factors(anchor, total, ROWS, "log")
    room.factors[0].store(gl.where(hard, 1.0, entering))
    room.factors[1].store(gl.where(hard, exp(total), 1.0))
    room.factors[2].store(gl.where(hard, 1.0, leaving))

    before -= gl.where(hard, 0.0, anchor)[:, None]
    through = (before + g) * LOG2E + constant
    _decay(x.b if REVERSE else x.a, gl.exp2(before * LOG2E + constant))
    if REVERSE:
        _decay(x.k, gl.exp2(through) * scale)
    elif READS:
        _decay(x.q, gl.exp2(through))
    after = -through
    if hard:
        after = add_sums(zeros(WIDTH), summed, room.earlier) * LOG2E
    after = gl.exp2(after)
    _decay(x.a if REVERSE else x.b, after)
    if READS or not REVERSE:
        _decay(x.q if REVERSE else x.k, after)

    room.spare.store(_lower(load(x.inverse), STRICT=False))
    return _lower(load(transposed(x.inverse)), STRICT=False)


@gluon.jit
def _lower(x: gl.tensor, STRICT: gl.constexpr) -> gl.tensor:
    i, j = indices(ROWS)
    return gl.where(i > j if STRICT else i >= j, x, 0.0).to(gl.bfloat16)


@gluon.jit
def _start_scores(reader: Value, writer: Value, REVERSE: gl.constexpr) -> Value:
    """In either direction, the matrices are the forward's."""
    if REVERSE:
        reader, writer = writer, reader
    return warpgroup_mma(reader, transposed(writer), zeros(ROWS), use_acc=False, is_async=True)


@gluon.jit
def _scores(
    product: gl.tensor, stored: Value, at: Tokens, hard: gl.tensor, STRICT: gl.constexpr
) -> Value:
    if hard:
        rows = open_rows(stored, at.batch, at.head)
        i, j = indices(ROWS)
        scores = gl.load(rows.base + (at.start + i) * rows.stride + j, at.start + i < at.stop, 0.0)
    else:
        scores = _lower(product, STRICT)
    return scores


@gluon.jit
def _left(x: gl.tensor) -> gl.tensor:
    LEFT: gl.constexpr = gl.DotOperandLayout(0, zeros(WIDTH).type.layout, 2)
    return gl.convert_layout(x.to(gl.bfloat16), LEFT, assert_trivial=True)


@gluon.jit
def _add(total: Value, left: Value, matrix: Value, REVERSE: gl.constexpr) -> Value:
    """Start `total + left @ matrixᵀ`, or in reverse `total + left @ matrix`."""
    return warpgroup_mma(left, matrix if REVERSE else transposed(matrix), total, is_async=True)


@gluon.jit
def _scaled(state: gl.tensor, factors: Value) -> gl.tensor:
    return state * factors.load(gl.SliceLayout(0, state.type.layout))[None, :]


@gluon.jit
def finish_step(
    state: gl.tensor,
    x: Stage,
    room: Workspace,
    low: gl.tensor,
    at: Tokens,
    column: gl.tensor,
    hard: gl.tensor,
    stored: Value,
    outputs: Value,
    scale: gl.tensor,
    REVERSE: gl.constexpr,
) -> gl.tensor:
    """The rest of the step, after a barrier. `stored` is a hard chunk's Aak, Aqb and Aqk."""
    out, updates = outputs
    READS: gl.constexpr = out is not None
    v, ak, qk, qb = (
        transposed(x.v),
        x.w.slice(0, ROWS, 1),
        x.w.slice(ROWS, ROWS, 1),
        x.a.slice(0, ROWS, 1),
    )
    products: Value = (_start_scores(x.a, x.k, REVERSE),)
    if READS:
        products += (_start_scores(x.q, x.b, REVERSE), _start_scores(x.q, x.k, REVERSE))
    x.inverse.store(low)
    state = _scaled(state, room.factors[0])
    centred, state = _left(state), _scaled(state, room.factors[1])
    products += (centred,)
    products = warpgroup_mma_wait(0, products)
    ak.store(_scores(products[0], stored[0], at, hard, STRICT=not REVERSE))
    if READS:
        late = _scores(products[1], stored[1], at, hard, STRICT=REVERSE)
        qk.store(_scores(products[2], stored[2], at, hard, STRICT=False))
    recalling = warpgroup_mma(centred, transposed(x.a), zeros(WIDTH), use_acc=False, is_async=True)
    if READS:
        reading = warpgroup_mma(
            centred, transposed(x.q), zeros(WIDTH), use_acc=False, is_async=True
        )
    fence_async_shared()
    thread_barrier()

    recalling = _add(recalling, v, ak, REVERSE)
    writing = warpgroup_mma(v, x.k, state, is_async=True)
    recalled = _left(warpgroup_mma_wait(1, [recalling, centred])[0])
    solving = _add(_add(zeros(WIDTH), recalled, x.inverse, REVERSE), recalled, room.spare, REVERSE)
    if READS:
        reading = _add(reading, v, qk, REVERSE)
        # Both warpgroups are past their products with A and Q.
        thread_barrier()
        qb.store(late)
    update = warpgroup_mma_wait(1 if READS else 0, [solving, recalled])[0].to(gl.bfloat16)
    u = _left(update)
    writing = warpgroup_mma(u, x.b, writing, is_async=True)
    if READS:
        if updates is None:
            fence_async_shared()
            thread_barrier()
        else:
            send(updates, x.q, update, at, column)
        o, state, u = warpgroup_mma_wait(0, [_add(reading, u, qb, REVERSE), writing, u])
        send(out, x.v, o if REVERSE else o * scale, at, column)
    else:
        state, u = warpgroup_mma_wait(0, [writing, u])
    state = _scaled(state, room.factors[2])
    thread_barrier()
    return state
