"""`_kernels.gradients` for one chunk of `backward`, with a row for each key channel.

One warpgroup takes the factors that write the state, k and b. The other takes those that read it,
q and a, and finishes dg. Each computes two of the four tiles of pairs, and stores a gradient by way
of a tile that only it still reads.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from dplr_ops._kernels.decay import grad_decay, split
from dplr_ops._kernels.hopper import steps
from dplr_ops._kernels.hopper.by_channel import add_sums, log_decay, send, wide
from dplr_ops._kernels.hopper.decay import UNIT
from dplr_ops._kernels.operands import Factors
from ops_common._kernels.hopper import (
    ROWS,
    TILE,
    Pipeline,
    Tokens,
    pinned,
    producer_commit,
    store_shared,
    transposed,
    wgmma_async,
)
from ops_common._kernels.releases import reinterpret, thread_barrier
from ops_common._kernels.tile import LOG2E, Value, exp, to_float32
from ops_common._linear._kernels.hopper.mma_tile import COLUMN, MMA_TILE, allocate, lag, masked

# A stage has the reverse scan's tiles, by what they hold when it is done, and then three more.
_W, _Q, _B, _A, _Z, _D_OUT, _K, _H = (
    steps.W,
    steps.K,
    steps.A,
    steps.B,
    steps.T,
    steps.V,
    steps.Q,
    steps.CENTRED,
)
_V, _U, _S, STAGE = (gl.constexpr(steps.SCORES.value + i) for i in range(4))
_QK, _QB, _AK, _AB = map(gl.constexpr, range(4))
# The sums over tokens weigh each by ±½. The tile holds ±2, whose bits are the same in both 16-bit
# types.
_WEIGHT = gl.constexpr(2.0)


class Shared(NamedTuple):
    pairs: Pipeline
    """dAqk, dAqb, dAak and dAab, which both warpgroups fill and read."""
    weights: Value
    handed: Value
    """The barrier at which the writers' terms of dg are in the tiles of V and Ĥ."""


class Step(NamedTuple):
    tiles: Value
    first: gl.tensor
    """The index of its first tile in `tiles`."""
    place: Tokens
    total: gl.tensor
    """The sum of its log decay, for each channel."""
    phase: gl.tensor
    """That of the `Shared` barriers."""


@gluon.jit
def store_weights() -> Value:
    weights = allocate(gl.bfloat16)
    store_shared(weights, gl.where(lag() >= 0, _WEIGHT, -_WEIGHT))
    return weights


@gluon.jit
def _tile(x: Step, WHICH: gl.constexpr) -> Value:
    return x.tiles.index(x.first + WHICH)


@gluon.jit
def _by_channel(x: Step, WHICH: gl.constexpr) -> gl.tensor:
    return wide(transposed(_tile(x, WHICH)))


@gluon.jit
def _share_pairs(x: Step, pairs: Pipeline, STRICT: gl.constexpr) -> None:
    """Store those of Z if `STRICT`, and else those of dO."""
    rows = _tile(x, _Z if STRICT else _D_OUT)
    first = wgmma_async(rows, transposed(_tile(x, _V)))
    products = warpgroup_mma_wait(0, [first, wgmma_async(rows, transposed(_tile(x, _U)))])
    mbarrier.wait(pairs.empty.index(0), x.phase ^ 1)
    for i in gl.static_range(2):
        visible = masked(products[i].to(gl.bfloat16), "gt" if STRICT else "ge")
        pairs.slots.index((_AK if STRICT else _QK) + i).store(visible)


@gluon.jit
def _decay(x: Step, DECAY: gl.constexpr) -> Value:
    """w and g."""
    w = transposed(_tile(x, _W)).load(MMA_TILE)
    return w, log_decay(w, x.place.stop - x.place.start, DECAY)


@gluon.jit
def _exponents(x: Step, weights: Value, DECAY: gl.constexpr) -> Value:
    """G − m in base 2, and g as it was summed, with the factor that takes it to base 2."""
    g = _decay(x, DECAY)[1]
    # `UNIT` says why a "logit" decay is scaled, and summed in float16.
    SCALE: gl.constexpr = 1 / UNIT if DECAY == "logit" else 1.0
    if DECAY == "logit":
        g, weights = (
            (g * SCALE).to(gl.float16),
            reinterpret(weights, gl.float16, [ROWS, ROWS], TILE),
        )
    sums = add_sums(gl.zeros([ROWS, ROWS], gl.float32, MMA_TILE), g, transposed(weights))
    return pinned(sums * (LOG2E * 0.5 / _WEIGHT / SCALE)), g, LOG2E / SCALE


@gluon.jit
def _add_pairs(grad: gl.tensor, factors: Value, pairs: Value) -> gl.tensor:
    grad = warpgroup_mma(transposed(factors[0]), pairs[0], grad, is_async=True)
    grad = warpgroup_mma(transposed(factors[1]), pairs[1], grad, is_async=True)
    return warpgroup_mma_wait(0, [grad])


@gluon.jit
def for_writers(x: Step, shared: Shared, grads: Factors, DECAY: gl.constexpr) -> None:
    pairs, h = shared.pairs, _tile(x, _H)
    _share_pairs(x, pairs, STRICT=True)
    producer_commit(pairs.full.index(0))
    through = pinned(gl.sum(wide(_tile(x, _S)) * wide(h), 1) * exp(0.5 * x.total))
    factor = pinned(gl.exp2(-_exponents(x, shared.weights, DECAY)[0]))
    terms = gl.zeros([ROWS, ROWS], gl.float32, MMA_TILE)
    for i in gl.static_range(2):
        rows = _tile(x, _U if i else _V)
        grad = warpgroup_mma_wait(0, [wgmma_async(h, transposed(rows))])
        through = pinned(through + gl.sum(_by_channel(x, _B if i else _K) * grad, 1))
        mbarrier.wait(pairs.full.index(0), x.phase)
        own = pairs.slots.index(_QK + i), pairs.slots.index(_AK + i)
        grad = _add_pairs(grad, (_tile(x, _Q), _tile(x, _A)), own)
        thread_barrier()
        terms = pinned(terms - _by_channel(x, _B if i else _K) * grad)
        send(grads.b if i else grads.k, rows, grad * factor, x.place)
    mbarrier.arrive(pairs.empty.index(0))

    # The last token has the same weight in every sum, so it carries what all tokens get.
    everyone = 2 * through + gl.sum(terms, 1)
    terms += gl.where(gl.arange(0, ROWS, COLUMN)[None, :] == ROWS - 1, everyone[:, None], 0.0)
    high, low = split(terms, gl.bfloat16)
    h.store(low)
    tma.store_wait(1)
    thread_barrier()
    _tile(x, _V).store(high)
    producer_commit(shared.handed.index(0))


@gluon.jit
def for_readers(
    x: Step, shared: Shared, grads: Factors, scale: gl.tensor, DECAY: gl.constexpr
) -> None:
    pairs, state = shared.pairs, _tile(x, _S)
    _share_pairs(x, pairs, STRICT=False)
    producer_commit(pairs.full.index(0))
    sums, summed, unit = _exponents(x, shared.weights, DECAY)
    half = exp(0.5 * x.total)[:, None]
    factors = _tile(x, _K), _tile(x, _B)

    grad = warpgroup_mma_wait(0, [wgmma_async(state, transposed(_tile(x, _D_OUT)))]) * half
    mbarrier.wait(pairs.full.index(0), x.phase)
    own = transposed(pairs.slots.index(_QK)), transposed(pairs.slots.index(_QB))
    grad = _add_pairs(grad, factors, own)
    thread_barrier()
    terms = pinned(_by_channel(x, _Q) * grad)
    send(grads.q, _tile(x, _D_OUT), grad * gl.exp2(sums) * scale, x.place)

    grad = warpgroup_mma_wait(0, [wgmma_async(state, transposed(_tile(x, _Z)))]) * half
    own = transposed(pairs.slots.index(_AK)), transposed(pairs.slots.index(_AB))
    grad = _add_pairs(grad, factors, own)
    thread_barrier()
    mbarrier.arrive(pairs.empty.index(0))
    sums -= to_float32(pinned(summed)) * unit
    send(grads.a, _tile(x, _Z), grad * gl.exp2(sums), x.place)

    grad *= _by_channel(x, _A)
    terms += grad
    dg = (0.5 * gl.sum(terms, 1)[:, None] - grad) * (2 * _WEIGHT)
    dg = add_sums(dg, terms, shared.weights)
    mbarrier.wait(shared.handed.index(0), x.phase)
    dg = warpgroup_mma(_tile(x, _V), shared.weights, dg, is_async=True)
    dg = warpgroup_mma_wait(0, [warpgroup_mma(_tile(x, _H), shared.weights, dg, is_async=True)])
    w, g = _decay(x, DECAY)
    send(grads.w, state, grad_decay(dg * (0.5 / _WEIGHT), w, g, DECAY), x.place)
