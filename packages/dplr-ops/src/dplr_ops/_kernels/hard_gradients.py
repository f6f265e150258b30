"""The gradients of q, k, a, b and the decay in hard chunks: the adjoint of `levels`.

With Y = (dO if later, else V) and X = (Z if later, else U), and for the pairs that part at a level:

    dP = (YYᵀ)P + (YXᵀ)R      dR = (XYᵀ)P + (XXᵀ)R

A row is the later of its pair below the diagonal, so those four matrices serve every level.

A level's factor is e^(Mg), where M picks the tokens up to a block's middle. So it gives dg the sum
Mᵀ(P dP + R dR), and no terms cancel. The states are two more such levels, whose M reaches the
chunk's start or its end.
"""

import triton
import triton.language as tl
from torch import Tensor

from dplr_ops._kernels.decay import (
    grad_decay,
    load_totals,
    log_decay,
    split,
    token_sums,
    wide_operand,
    wide_ranged,
)
from dplr_ops._kernels.operands import Operands, Scanned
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
    partings,
    pinned_zeros,
)
from ops_common._kernels.launcher import launch
from ops_common._kernels.tile import Value, exp, to_type
from ops_common._runtime.configs import Config
from ops_common._runtime.sizes import cdiv


@triton.jit
def _both_triangles(
    below: Value, above: Value, parted: tl.tensor, DTYPE: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    """One pair of `Wide` operands' product down to the diagonal, and another's above it.

    Where the state grows, the halves that are left out overflow first.
    """
    lower, upper = product(below[0], below[1], PRECISION), product(above[0], above[1], PRECISION)
    return wide_operand(tl.where(parted < 0, upper, lower), DTYPE, PRECISION)


@triton.jit
def _from_state(
    dg: tl.tensor,
    parts: Value,
    met: tl.tensor,
    factors: Value,
    rows: Value,
    state: Wide,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> Value:
    """The gradients of two `factors`, which decay where `met` is positive, and the new dg."""
    decay = exp(token_sums(ones_where(met, "gt", 0), parts))
    first = wide_ranged(decay * product(rows[0], state, PRECISION), DTYPE)
    second = wide_ranged(decay * product(rows[1], state, PRECISION), DTYPE)
    terms = split(factors[0] * first + factors[1] * second, DTYPE)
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
    factors: Value,
    wide: Value,
    grads: Value,
    scale: tl.tensor,
    DECAY: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    CHUNK: tl.constexpr = x.like.shape[0]
    d_out, z, v, u, state, d_state = wide
    q, k, a = load_part(x, factors[0]), load_part(x, factors[1]), load_part(x, factors[2])
    b, w = load_part(x, factors[3]), load_part(x, factors[4])
    g = log_decay(w, x.stop - x.start, DECAY, FLOOR=True)
    parts, parted = split(g, DTYPE), partings(CHUNK, x.start)
    zeros = pinned_zeros(parted, parts, DTYPE)
    q = wide_ranged(q * scale * exp(g.to(tl.float32)), DTYPE)
    q, k, a, b = q + zeros, k + zeros, a + zeros, b + zeros

    total = exp(load_totals(x.totals, x.column, x.like.shape[1]))
    dg = zeros.to(tl.float32) + (row_products(state, d_state) * total)[None, :]
    dq, da, dg = _from_state(dg, parts, parted, (q, a), (d_out, z), state, DTYPE, PRECISION)
    dk, db, dg = _from_state(dg, parts, -parted, (k, b), (v, u), d_state, DTYPE, PRECISION)

    YY = _both_triangles((d_out, v), (v, d_out), parted, DTYPE, PRECISION)
    YX = _both_triangles((d_out, u), (v, z), parted, DTYPE, PRECISION)
    XY = _both_triangles((z, v), (u, d_out), parted, DTYPE, PRECISION)
    XX = _both_triangles((z, u), (u, z), parted, DTYPE, PRECISION)
    for index in tl.range(1, level_count(CHUNK) + 1, num_stages=1, disable_licm=True):
        level = level_at(parted, index)
        factor = wide_ranged(exp(token_sums(level.to_middle, parts)), DTYPE)
        P = wide_operand((q * level.later + k * level.earlier) * factor, DTYPE, PRECISION)
        R = wide_operand((a * level.later + b * level.earlier) * factor, DTYPE, PRECISION)
        dP = wide_ranged(_gathered((YY, YX), level.pairs, P, R, PRECISION), DTYPE)
        dR = wide_ranged(_gathered((XY, XX), level.pairs, P, R, PRECISION), DTYPE)
        dg += token_sums(level.to_middle_T, split(P * dP + R * dR, DTYPE))
        dP, dR = dP * factor, dR * factor
        dq, dk = dq + dP * level.later, dk + dP * level.earlier
        da, db = da + dR * level.later, db + dR * level.earlier
    store_part(x, da, grads[2])

    # From q' back to q, which also meets its own token's k and b.
    dg += dq.to(tl.float32) * q
    q, w = load_part(x, factors[0]), load_part(x, factors[4])
    g = log_decay(w, x.stop - x.start, DECAY, FLOOR=True)
    own = ones_where(parted, "eq", 0)
    own_k = tl.sum((YY * own).to(tl.float32), 1)[:, None] * scale
    own_b = tl.sum((YX * own).to(tl.float32), 1)[:, None] * scale
    dq = dq * scale * exp(g.to(tl.float32)) + own_k * k + own_b * b
    store_part(x, to_type(dq, DTYPE), grads[0])
    store_part(x, to_type(dk + own_k * q, DTYPE), grads[1])
    store_part(x, to_type(db + own_b * q, DTYPE), grads[3])
    store_part(x, to_type(grad_decay(dg, w, g, DECAY), w.dtype), grads[4])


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
    totals: Value,
    hard: tl.tensor,
    scale: tl.float32,
    table: Value,
    length: tl.tensor,
    heads: tl.tensor,
    width: tl.tensor,
    items: tl.tensor,
    group: tl.tensor,
    CHUNK: tl.constexpr,
    COLUMNS: tl.constexpr,
    VALUES: tl.constexpr,
    HELD: tl.constexpr,
    DECAY: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    begin, end = own_items(hard, items, group, tl.arange(0, 32), 1)
    column, scale = tl.program_id(1) * COLUMNS, tl.cast(scale, tl.float32)
    for item in tl.range(begin, end, num_stages=1, disable_licm=True):
        if tl.load(hard + item) != 0:
            x = own_part(item, column, totals, (length, heads, width), table, CHUNK, COLUMNS)
            wide = (
                open_wide(x, d_out, VALUES, HELD),
                open_wide(x, z, VALUES, HELD),
                open_wide(x, v, VALUES, HELD),
                open_wide(x, u, VALUES, HELD),
                open_wide(x, states, VALUES, HELD, STATE=True),
                open_wide(x, d_states, VALUES, HELD, STATE=True),
            )
            factors, grads = (q, k, a, b, w), (dq, dk, da, db, dw)
            _part_gradients(x, factors, wide, grads, scale, DECAY, DTYPE, PRECISION)


def hard_gradients(
    x: Operands, config: Config, d_out: Tensor, backward: Scanned, grads: list[Tensor]
) -> None:
    programs, groups = x.hard_groups
    arguments = gradient_arguments(x, config, d_out, backward, grads)
    launch(_dplr_hard_gradients, (programs, cdiv(x.key, config.streamed)), **groups, **arguments)
