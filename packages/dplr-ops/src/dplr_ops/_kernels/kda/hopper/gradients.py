"""The plain `gradients` for up to 128 channels and values. Two warpgroups take a chunk.

The levels work on transposed tiles, with a row for each channel. P, R and dg's terms are then left
operands that stay in registers, and only a level's three masked 64×64 matrices go through shared
memory. The gates and the norms, before and after, work with a row for each token.
"""

from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from dplr_ops._kernels.kda.gates import (
    INVERSE_Q_NORM,
    STRENGTH,
    Gates,
    gate_input,
    load_gate,
    log_decay,
    store_grad_beta,
)
from dplr_ops._kernels.kda.gradients import Grads, store_grad_gate
from dplr_ops._kernels.kda.levels import CENTRE, is_bounded
from dplr_ops._kernels.kda.operands import Operands
from dplr_ops._kernels.kda.tiles import Place, beta_at, if_real, load_at, store_at
from dplr_ops._kernels.subchunk_decay import level_count, ones_where
from ops_common._kernels.hopper import ROWS as CHUNK
from ops_common._kernels.hopper import (
    TILE,
    make_barriers,
    pinned,
    tma_descriptor,
    tma_load_tile,
    transposed,
)
from ops_common._kernels.launcher import launch
from ops_common._kernels.releases import reinterpret, thread_barrier
from ops_common._kernels.tile import LOG2E, Value, to_bfloat16, to_float32
from ops_common._linear._kernels.chunks import chunk_at
from ops_common._linear._kernels.gated.vectors import KEY_READ, TOTALS, open_vectors

K, LEVELS = gl.constexpr(128), gl.constexpr(level_count(CHUNK.value))
_BY_CHANNEL = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [8, 1], [16, 64, 16]))
_PAIRS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 32, 16]))
_BY_TOKEN = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [8, 1], [1, 0]))
# g is summed in float16 and dg's terms in bfloat16. The bits of 2 are the same in both, so one tile
# of weights serves both, and g and dg are halved.
_WEIGHT = gl.constexpr(2.0)


class _Tiles(NamedTuple):
    """`[CHUNK, K]` in shared memory: the normalised inputs, or their gradients."""

    q: Value
    k: Value
    w: Value
    g: Value


class _Inputs(NamedTuple):
    """In registers, as they were loaded."""

    gate: Value
    q: gl.tensor
    k: gl.tensor
    rq: gl.tensor
    rk: gl.tensor
    beta: gl.tensor


@gluon.jit
def _allocate(ROWS: gl.constexpr, DTYPE: gl.constexpr = gl.bfloat16) -> Value:
    return gl.allocate_shared_memory(DTYPE, [ROWS, K], TILE)


@gluon.jit
def _publish() -> None:
    fence_async_shared()
    thread_barrier()


@gluon.jit
def _product(a: Value, b: Value, LAYOUT: gl.constexpr = _BY_CHANNEL) -> Value:
    ROWS: gl.constexpr = a.shape[0]
    unused = gl.zeros([ROWS, CHUNK], gl.float32, LAYOUT)
    return warpgroup_mma(a, b, unused, use_acc=False, is_async=True)


@gluon.jit
def _left(x: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x, gl.DotOperandLayout(0, _BY_CHANNEL, 2), assert_trivial=True)


@gluon.jit
def _by_channel(tile: Value) -> gl.tensor:
    return transposed(tile).load(_BY_CHANNEL)


@gluon.jit
def _start_sums(g: Value, weights: Value) -> Value:
    weights = reinterpret(weights, gl.float16, [CHUNK, CHUNK], TILE)
    return _product(transposed(g), transposed(weights))


@gluon.jit
def _add_terms(dg: gl.tensor, terms: gl.tensor, weights: Value) -> gl.tensor:
    terms = _left(terms)
    return warpgroup_mma_wait(0, [warpgroup_mma(terms, weights, dg, is_async=True), terms])[0]


@gluon.jit
def _pair_indices() -> Value:
    rows = gl.arange(0, CHUNK, gl.SliceLayout(1, _PAIRS))
    return rows[:, None], gl.arange(0, CHUNK, gl.SliceLayout(0, _PAIRS))[None, :]


@gluon.jit
def _pair_levels() -> gl.tensor:
    """Each pair's level, from 1 for the widest, with the sign of i − j. The diagonal's is +133."""
    i, j = _pair_indices()
    level = LEVELS + 127 - ((i ^ j).to(gl.float32).to(gl.int32, bitcast=True) >> 23)
    return to_bfloat16(gl.where(i >= j, level, -level).to(gl.float32))


@gluon.jit
def _start_mirrored(x: Value, u: Value) -> Value:
    return _product(x, transposed(u), _PAIRS), _product(u, transposed(x), _PAIRS)


@gluon.jit
def _mirrored(below: gl.tensor, above: gl.tensor, factor: Value) -> Value:
    """`factor` times the two triangles of `_start_mirrored`, and times its diagonal."""
    i, j = _pair_indices()
    own = gl.sum(gl.where(i == j, below, 0.0), 1) * factor
    return pinned(to_bfloat16(gl.where(i > j, below, above) * factor)), own


@gluon.jit
def _square_tiles(COUNT: gl.constexpr) -> Value:
    return gl.allocate_shared_memory(gl.bfloat16, [COUNT, CHUNK, CHUNK], TILE)


@gluon.jit
def _store_masks(
    masks: Value, index: Value, weights: gl.tensor, pairs: gl.tensor, D: Value, F: Value
) -> None:
    masks[0].index(index).store(weights + weights)
    masks[1].index(index).store(D * pairs)
    masks[2].index(index).store(F * pairs)


@gluon.jit
def _store_level(
    masks: Value, index: Value, level: Value, levels: gl.tensor, D: Value, F: Value
) -> None:
    """A level's weights, and its part of D and F."""
    later = (_pair_indices()[0] << level) & CHUNK != 0
    inward = levels * gl.where(later, 1.0, -1.0).to(gl.bfloat16)
    _store_masks(
        masks, index, ones_where(inward, "gt", level), ones_where(inward, "eq", level), D, F
    )


@gluon.jit
def _through(states: Value, totals: gl.tensor) -> gl.tensor:
    """What every token's dg gets from the state that passes through the chunk."""
    WHOLE: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [8, 1], [16, 128, 16])
    both = transposed(states[0]).load(WHOLE) * transposed(states[1]).load(WHOLE)
    sums = gl.convert_layout(gl.sum(to_float32(both), 1), totals.type.layout, assert_trivial=True)
    return pinned(sums * (totals * _WEIGHT))


@gluon.jit
def _from_states(
    x: _Tiles, rows: Value, states: Value, edges: Value, through: gl.tensor, scale: gl.tensor
) -> Value:
    """The first parts of dq, dk, dw and dg. `edges` has the weights to the start and the end."""
    d_out, z, u = rows
    state, d_state = transposed(states[0]), transposed(states[1])
    summing = _start_sums(x.g, edges.index(0))
    products = _product(state, transposed(d_out)), _product(state, transposed(z))
    factor = gl.exp2(warpgroup_mma_wait(2, [summing]))
    dq, dk = warpgroup_mma_wait(0, products)
    dq, dk = pinned(to_bfloat16(dq * factor * scale)), pinned(to_bfloat16(dk * -factor))

    products = _start_sums(x.g, edges.index(1)), _product(d_state, transposed(u))
    terms = _by_channel(x.q) * dq + _by_channel(x.k) * dk
    sums, dw = warpgroup_mma_wait(0, products)
    dg = gl.zeros([K, CHUNK], gl.float32, _BY_CHANNEL) + through[:, None]
    dg = _add_terms(dg, terms, edges.index(0))
    dw = to_bfloat16(dw * gl.exp2(sums))
    return dq, dk, dw, _add_terms(dg, _by_channel(x.w) * dw, edges.index(1))


@gluon.jit
def _add_level(grads: Value, x: _Tiles, masks: Value, index: gl.tensor, level: gl.tensor) -> Value:
    dq, dk, dw, dg = grads
    weights, tokens = masks[0].index(index), gl.arange(0, CHUNK, gl.SliceLayout(0, _BY_CHANNEL))
    summing = _start_sums(x.g, weights)
    later = gl.where((tokens[None, :] << level) & CHUNK != 0, 1.0, 0.0).to(gl.bfloat16)
    factor = to_bfloat16(gl.exp2(warpgroup_mma_wait(0, [summing])))
    reads = factor * later
    writes = factor - reads
    written = _by_channel(x.w) * writes
    P, R = _by_channel(x.q) * reads + written, _by_channel(x.k) * reads + written
    operands = _left(P), _left(R)
    first = _product(operands[0], masks[1].index(index))
    second = _product(operands[1], masks[2].index(index))
    a, b = warpgroup_mma_wait(0, [first, second, operands[0], operands[1]])[:2]
    a, b = to_bfloat16(a), to_bfloat16(b)
    terms = _left(P * a + R * b)
    adding = warpgroup_mma(terms, weights, dg, is_async=True)
    dq, dk, dw = dq + a * reads, dk + b * reads, dw + (a + b) * writes
    return dq, dk, dw, warpgroup_mma_wait(0, [adding, terms])[0]


@gluon.jit
def _add_bounded_blocks(grads: Value, x: _Tiles, weights: Value, D: Value, F: Value) -> Value:
    """The pairs within 16 tokens, factored at their start. D and F are their strict triangles.

    Each pair's term reaches dg with opposite signs from its two tokens, and cancels before the
    earlier one. So both use the same rounded operands, and the terms keep 16 bits.
    """
    dq, dk, dw, dg = grads
    exponent = warpgroup_mma_wait(0, [_start_sums(x.g, weights)]) + CENTRE
    reads, writes = (
        pinned(to_bfloat16(gl.exp2(exponent))),
        pinned(to_bfloat16(gl.exp2(-exponent))),
    )
    q, k = _by_channel(x.q) * reads, _by_channel(x.k) * reads
    left = _left(q), _left(k)
    adding = warpgroup_mma(left[1], F, _product(left[0], D), is_async=True)
    w = _by_channel(x.w) * writes
    grad = warpgroup_mma_wait(0, [adding, left[0], left[1]])[0]
    dw, terms = pinned(dw + to_bfloat16(grad) * writes), pinned(-grad * to_float32(w))
    written = _left(w)
    grad, written = warpgroup_mma_wait(0, [_product(written, transposed(D)), written])
    dq, terms = pinned(dq + to_bfloat16(grad) * reads), pinned(terms + grad * to_float32(q))
    grad = warpgroup_mma_wait(0, [_product(written, transposed(F)), written])[0]
    terms += grad * to_float32(k)
    high = to_bfloat16(terms)
    left = _left(high), _left(to_bfloat16(terms - to_float32(high)))
    adding = warpgroup_mma(left[0], weights, dg, is_async=True)
    adding = warpgroup_mma(left[1], weights, adding, is_async=True)
    dk = pinned(dk + to_bfloat16(grad) * reads)
    return dq, dk, dw, warpgroup_mma_wait(0, [adding, left[0], left[1]])[0]


@gluon.jit
def _from_levels(
    x: _Tiles, grads: Value, levels: gl.tensor, D: Value, F: Value, BOUNDED: gl.constexpr
) -> Value:
    """The masks of three levels are stored at once, so the warpgroups need not keep in step."""
    masks = _square_tiles(3), _square_tiles(3), _square_tiles(3)
    for first in tl.range(1, 2 if BOUNDED else LEVELS + 1, 3, disable_licm=True):
        thread_barrier()
        for n in gl.static_range(2 if BOUNDED else 3):
            _store_level(masks, n, first + n, levels, D, F)
        if BOUNDED:
            within = ones_where(levels, "gt", 2)
            _store_masks(masks, 2, within, within - ones_where(levels, "gt", LEVELS), D, F)
        _publish()
        for index in tl.range(2 if BOUNDED else 3, disable_licm=True):
            grads = _add_level(grads, x, masks, index, first + index)
    if BOUNDED:
        grads = _add_bounded_blocks(
            grads, x, masks[0].index(2), masks[1].index(2), masks[2].index(2)
        )
    for n in gl.static_range(3):
        masks[n]._keep_alive()
    return grads


@gluon.jit
def _token_indices() -> Value:
    tokens = gl.arange(0, CHUNK, gl.SliceLayout(1, _BY_TOKEN))
    return tokens, gl.arange(0, K, gl.SliceLayout(0, _BY_TOKEN))


@gluon.jit
def _load_inputs(
    q: Value, k: Value, gates: Gates, vectors: gl.tensor, at: Place, group: gl.tensor
) -> _Inputs:
    tokens, columns = _token_indices()
    return _Inputs(
        load_gate(gates, at, tokens, columns),
        load_at(q, at.head // group, at, tokens, columns),
        load_at(k, at.head // group, at, tokens, columns),
        gl.load(vectors + INVERSE_Q_NORM * CHUNK + tokens),
        gl.load(vectors + KEY_READ * CHUNK + tokens),
        gl.load(vectors + STRENGTH * CHUNK + tokens),
    )


@gluon.jit
def _normalised(given: _Inputs, at: Place, SETTINGS: gl.constexpr) -> _Tiles:
    x = _Tiles(_allocate(CHUNK), _allocate(CHUNK), _allocate(CHUNK), _allocate(CHUNK, gl.float16))
    raw, A_log = gate_input(given.gate)
    g = log_decay(raw, A_log, if_real(LOG2E / _WEIGHT, at, _token_indices()[0]), SETTINGS)
    x.g.store(g.to(gl.float16))
    x.q.store((to_float32(given.q) * given.rq[:, None]).to(gl.bfloat16))
    x.k.store((to_float32(given.k) * given.rk[:, None]).to(gl.bfloat16))
    x.w.store((to_float32(given.k) * (given.rk * given.beta)[:, None]).to(gl.bfloat16))
    return x


@gluon.jit
def _finish(
    d: _Tiles,
    diagonals: Value,
    given: _Inputs,
    gates: Gates,
    grads: Grads,
    at: Place,
    where: Value,
    SETTINGS: gl.constexpr,
) -> None:
    """From the gradients `d` of the normalised inputs to those of the `given` ones."""
    tokens, columns = _token_indices()
    dg = to_float32(d.g.load(_BY_TOKEN))
    d_A_log = store_grad_gate(dg, given.gate, grads, at, tokens, columns, SETTINGS)
    if grads.A_log is not None:
        gl.store(grads.A_log + gl.program_id(0), d_A_log)

    own, z_u = (
        diagonals.index(0).load(tokens.type.layout),
        diagonals.index(1).load(tokens.type.layout),
    )
    q, k = to_float32(given.q) * given.rq[:, None], to_float32(given.k) * given.rk[:, None]
    dq = to_float32(d.q.load(_BY_TOKEN)) + k * (own * given.beta)[:, None]
    dw = to_float32(d.w.load(_BY_TOKEN)) + q * own[:, None]
    dk = to_float32(d.k.load(_BY_TOKEN)) + dw * given.beta[:, None]
    store_grad_beta((gl.sum(k * dw, 1), z_u), given.beta, gates.beta, grads.beta, where, SETTINGS)
    if SETTINGS.l2norm:
        dq -= q * gl.sum(q * dq, 1)[:, None]
        dk -= k * gl.sum(k * dk, 1)[:, None]
    store_at(grads.q, at, tokens, columns, dq * given.rq[:, None])
    store_at(grads.k, at, tokens, columns, dk * given.rk[:, None])


@gluon.jit(do_not_specialize=["length", "heads", "group"])
def _kda_gradients(
    q: Value,
    k: Value,
    gates: Gates,
    d_out: Value,
    z: Value,
    updates: Value,
    states: Value,
    d_states: Value,
    vectors: gl.tensor,
    grads: Grads,
    scale: gl.float32,
    chunk_bounds: Value,
    length: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    height: gl.tensor,
    SETTINGS: gl.constexpr,
) -> None:
    slot, head = gl.program_id(0) // heads, gl.program_id(0) % heads
    batch, start, stop = chunk_at(slot, chunk_bounds, length, CHUNK)
    at, vectors = Place(batch, head, start, stop), open_vectors(vectors, slot, head, heads, CHUNK)
    rows, both_states = (
        (_allocate(CHUNK), _allocate(CHUNK), _allocate(CHUNK)),
        (_allocate(K), _allocate(K)),
    )
    barriers = make_barriers(1, 1)
    full = barriers.index(0)
    mbarrier.expect(full, 3 * z.block_type.nbytes + 2 * states.block_type.nbytes)
    tma_load_tile(d_out, full, rows[0], batch, head, start, stop)
    tma_load_tile(z, full, rows[1], batch, head, start, stop)
    tma_load_tile(updates, full, rows[2], slot, head, 0, CHUNK)
    tma_load_tile(states, full, both_states[0], slot, head, 0, height)
    tma_load_tile(d_states, full, both_states[1], slot, head, 0, height)

    totals = gl.load(vectors + TOTALS * CHUNK + gl.arange(0, K, gl.SliceLayout(1, _BY_CHANNEL)))
    given = _load_inputs(q, k, gates, vectors, at, group)
    levels, edges = _pair_levels(), _square_tiles(2)
    before, after = ones_where(levels, "gt", 0), ones_where(levels, "lt", 0)
    edges.index(0).store(before + before)
    edges.index(1).store(after + after)
    x = _normalised(given, at, SETTINGS)
    _publish()

    mbarrier.wait(full, 0)
    products = _start_mirrored(rows[0], rows[2]) + _start_mirrored(rows[1], rows[2])
    through = _through(both_states, totals)
    products = warpgroup_mma_wait(0, products)
    D, own = _mirrored(products[0], products[1], scale)
    F, own_f = _mirrored(products[2], products[3], -1.0)
    diagonals = gl.allocate_shared_memory(
        gl.float32, [2, CHUNK], gl.SwizzledSharedLayout(1, 1, 1, [0])
    )
    diagonals.index(0).store(own)
    diagonals.index(1).store(-own_f)
    first = _from_states(x, rows, both_states, edges, through, scale)
    edges._keep_alive()
    BOUNDED: gl.constexpr = is_bounded(SETTINGS.gate, SETTINGS.lower_bound)
    dq, dk, dw, dg = _from_levels(x, first, levels, D, F, BOUNDED)

    at = Place(pinned(batch), pinned(head), pinned(start), stop)
    given = _load_inputs(q, k, gates, vectors, at, group)
    thread_barrier()
    d = _Tiles(x.q, x.k, x.w, _allocate(CHUNK))
    transposed(d.q).store(dq)
    transposed(d.k).store(dk)
    transposed(d.w).store(dw)
    transposed(d.g).store((dg * (1 / _WEIGHT)).to(gl.bfloat16))
    thread_barrier()
    where = beta_at(at, _token_indices()[0], length, heads)
    _finish(d, diagonals, given, gates, grads, at, where, SETTINGS)
    barriers._keep_alive()


def gradients(x: Operands, arguments: dict[str, Any], by_value: dict[str, Tensor]) -> None:
    tiles = {
        name: tma_descriptor(tensor, 128 if name.endswith("states") else 64, 128)
        for name, tensor in by_value.items()
    }
    grid = (x.chunks.slots * x.heads,)
    launch(_kda_gradients, grid, **arguments, **tiles, height=x.value, num_warps=8)
