"""The gradients of q, k, a, b and the decay in hard chunks: the adjoint of `levels`.

With Y = (dO if later, else V) and X = (Z if later, else U), and for the pairs of one level:

    dP = (YYᵀ)P + (YXᵀ)R      dR = (XYᵀ)P + (XXᵀ)R

A row is the later token of its pair exactly when the entry is below the diagonal, so the same four
matrices serve every level.

A level's factor is e^(Mg), where M picks the tokens up to a block's middle. So it gives dg the sum
Mᵀ(P dP + R dR), and no terms cancel. The states are two more such levels, whose M reaches the
chunk's start or its end.
"""

import triton
import triton.language as tl

from dplr_ops._kernels.decay import (
    ChunkDecay,
    grad_decay,
    load_totals,
    log_decay,
    split,
    token_sums,
    wide_operand,
    wide_ranged,
)
from dplr_ops._kernels.operands import Factors, Operands
from dplr_ops._kernels.pairs import (
    Part,
    Wide,
    gradient_arguments,
    load_part,
    open_wide,
    own_part,
    product,
    row_products,
    store_part,
)
from dplr_ops._kernels.subchunk_decay import (
    level_at,
    level_count,
    ones_where,
    own_items,
    pair_levels,
    pinned_zeros,
)
from ops_common._kernels.launcher import launch
from ops_common._kernels.tile import Value, exp, to_type
from ops_common._linear._kernels.call import Scan
from ops_common._runtime.configs import Config
from ops_common._runtime.sizes import cdiv


@triton.jit
def _both_triangles(
    below: Value, above: Value, levels: tl.tensor, NUMERICS: tl.constexpr
) -> tl.tensor:
    """One pair of `Wide` operands' product down to the diagonal, and another's above it.

    It selects instead of multiplying by a mask, since the unused halves may have overflowed.
    """
    lower, upper = (
        product(below[0], below[1], NUMERICS.precision),
        product(above[0], above[1], NUMERICS.precision),
    )
    return wide_operand(tl.where(levels < 0, upper, lower), NUMERICS)


@triton.jit
def _from_state(
    dg: tl.tensor,
    parts: Value,
    met: tl.tensor,
    factors: Value,
    rows: Value,
    state: Wide,
    NUMERICS: tl.constexpr,
) -> Value:
    """The gradients of two `factors`, which decay where `met` is positive, and the new dg."""
    decay = exp(token_sums(ones_where(met, "gt", 0), parts))
    first = wide_ranged(decay * product(rows[0], state, NUMERICS.precision), NUMERICS.dtype)
    second = wide_ranged(decay * product(rows[1], state, NUMERICS.precision), NUMERICS.dtype)
    terms = split(factors[0] * first + factors[1] * second, NUMERICS.dtype)
    return first, second, dg + token_sums(ones_where(met, "lt", 0), terms)


@triton.jit
def _gathered(
    weights: Value, pairs: tl.tensor, P: tl.tensor, R: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    total = tl.dot(weights[0] * pairs, P, input_precision=PRECISION)
    return tl.dot(weights[1] * pairs, R, total, input_precision=PRECISION)


@triton.jit
def _part_gradients(
    x: Part,
    factors: Factors,
    wide: Value,
    grads: Factors,
    scale: tl.tensor,
    NUMERICS: tl.constexpr,
) -> None:
    CHUNK: tl.constexpr = x.like.shape[0]
    d_out, z, v, u, state, d_state = wide
    q, k, a = load_part(x, factors.q), load_part(x, factors.k), load_part(x, factors.a)
    b, w = load_part(x, factors.b), load_part(x, factors.w)
    g = log_decay(w, x.stop - x.start, NUMERICS.decay, FLOOR=True)
    parts, levels = split(g, NUMERICS.dtype), pair_levels(CHUNK, x.start)
    zeros = pinned_zeros(levels, parts, NUMERICS.dtype)
    q = wide_ranged(q * scale * exp(g.to(tl.float32)), NUMERICS.dtype)
    q, k, a, b = q + zeros, k + zeros, a + zeros, b + zeros

    total = exp(load_totals(x.totals, x.column, x.like.shape[1]))
    dg = zeros.to(tl.float32) + (row_products(state, d_state) * total)[None, :]
    dq, da, dg = _from_state(dg, parts, levels, (q, a), (d_out, z), state, NUMERICS)
    dk, db, dg = _from_state(dg, parts, -levels, (k, b), (v, u), d_state, NUMERICS)

    YY = _both_triangles((d_out, v), (v, d_out), levels, NUMERICS)
    YX = _both_triangles((d_out, u), (v, z), levels, NUMERICS)
    XY = _both_triangles((z, v), (u, d_out), levels, NUMERICS)
    XX = _both_triangles((z, u), (u, z), levels, NUMERICS)
    for index in tl.range(1, level_count(CHUNK) + 1, num_stages=1, disable_licm=True):
        level = level_at(levels, index)
        factor = wide_ranged(exp(token_sums(level.to_middle, parts)), NUMERICS.dtype)
        P = wide_operand((q * level.later + k * level.earlier) * factor, NUMERICS)
        R = wide_operand((a * level.later + b * level.earlier) * factor, NUMERICS)
        dP = wide_ranged(_gathered((YY, YX), level.pairs, P, R, NUMERICS.precision), NUMERICS.dtype)
        dR = wide_ranged(_gathered((XY, XX), level.pairs, P, R, NUMERICS.precision), NUMERICS.dtype)
        dg += token_sums(level.to_middle_T, split(P * dP + R * dR, NUMERICS.dtype))
        dP, dR = dP * factor, dR * factor
        dq, dk = dq + dP * level.later, dk + dP * level.earlier
        da, db = da + dR * level.later, db + dR * level.earlier
    store_part(x, da, grads.a)

    # From q' back to q, which also meets its own token's k and b.
    dg += dq.to(tl.float32) * q
    q, w = load_part(x, factors.q), load_part(x, factors.w)
    g = log_decay(w, x.stop - x.start, NUMERICS.decay, FLOOR=True)
    own = ones_where(levels, "eq", 0)
    own_k = tl.sum((YY * own).to(tl.float32), 1)[:, None] * scale
    own_b = tl.sum((YX * own).to(tl.float32), 1)[:, None] * scale
    dq = dq * scale * exp(g.to(tl.float32)) + own_k * k + own_b * b
    store_part(x, to_type(dq, NUMERICS.dtype), grads.q)
    store_part(x, to_type(dk + own_k * q, NUMERICS.dtype), grads.k)
    store_part(x, to_type(db + own_b * q, NUMERICS.dtype), grads.b)
    store_part(x, to_type(grad_decay(dg, w, g, NUMERICS.decay), w.dtype), grads.w)


@triton.jit(do_not_specialize=["length", "heads", "items", "group"])
def _dplr_hard_gradients(
    q: Value,
    k: Value,
    a: Value,
    b: Value,
    w: Value,
    d_out: Value,
    z: Value,
    v: Value,
    u: Value,
    states: Value,
    d_states: Value,
    dq: Value,
    dk: Value,
    da: Value,
    db: Value,
    dw: Value,
    decay: ChunkDecay,
    scale: tl.float32,
    chunk_bounds: Value,
    length: tl.tensor,
    heads: tl.tensor,
    width: tl.tensor,
    items: tl.tensor,
    group: tl.tensor,
    CHUNK: tl.constexpr,
    COLUMNS: tl.constexpr,
    VALUES: tl.constexpr,
    HELD: tl.constexpr,
    NUMERICS: tl.constexpr,
) -> None:
    begin, end = own_items(decay.hard, items, group, tl.arange(0, 32), 1)
    column, scale = tl.program_id(1) * COLUMNS, tl.cast(scale, tl.float32)
    for item in tl.range(begin, end, num_stages=1, disable_licm=True):
        if tl.load(decay.hard + item) != 0:
            x = own_part(
                item, column, decay.totals, chunk_bounds, length, heads, width, CHUNK, COLUMNS
            )
            wide = (
                open_wide(x, d_out, VALUES, HELD),
                open_wide(x, z, VALUES, HELD),
                open_wide(x, v, VALUES, HELD),
                open_wide(x, u, VALUES, HELD),
                open_wide(x, states, VALUES, HELD, STATE=True),
                open_wide(x, d_states, VALUES, HELD, STATE=True),
            )
            factors, grads = Factors(q, k, a, b, w), Factors(dq, dk, da, db, dw)
            _part_gradients(x, factors, wide, grads, scale, NUMERICS)


def hard_gradients(x: Operands, config: Config, reverse: Scan, grads: Factors) -> None:
    programs, groups = x.hard_groups
    arguments = gradient_arguments(x, config, reverse, grads)
    launch(_dplr_hard_gradients, (programs, cdiv(x.key, config.streamed)), **groups, **arguments)
