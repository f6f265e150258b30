"""The gradients of q, k, a, b and the decay in hard chunks: the adjoint of `levels`.

A level's factor is e^(Mg), where M picks the tokens up to a block's middle. So each of q', a, k and
b gives dg the sum Mᵀ(x dx) at every level, and no terms cancel. The states are one more such level,
whose M reaches the chunk's start or end.

The four take turns in one loop, and each loads what it needs. Together they would spill.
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
from dplr_ops._kernels.halving import (
    level_at,
    level_count,
    ones_where,
    own_items,
    partings,
    pinned_zeros,
)
from dplr_ops._kernels.operands import Operands, Scanned
from dplr_ops._kernels.pairs import (
    Part,
    gradient_arguments,
    load_part,
    open_wide,
    own_part,
    product,
    row_products,
    store_part,
)
from dplr_ops._kernels.triangles import lag
from ops_common._replay import launch
from ops_common._sizes import cdiv
from ops_common._tile import Value, exp, to_type


@triton.jit
def _pull(
    dg: tl.tensor,
    g: Value,
    parted: tl.tensor,
    direction: tl.tensor,
    own: tl.tensor,
    from_state: tl.tensor,
    others: Value,
    d_pairs: Value,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> Value:
    """`own`'s gradient from the state and from two `others` at other tokens, and the new dg.

    `direction` is 1 for a reader, which meets earlier tokens, and −1 for a writer.
    """
    met = parted * direction.to(tl.bfloat16)
    grad = wide_ranged(exp(token_sums(ones_where(met, "gt", 0), g)) * from_state, DTYPE)
    dg += token_sums(ones_where(met, "lt", 0), split(own * grad, DTYPE))
    for index in tl.range(1, level_count(parted.shape[0]) + 1, num_stages=1, disable_licm=True):
        level = level_at(parted, index)
        factor = wide_ranged(exp(token_sums(level.to_middle, g)), DTYPE)
        first = wide_operand(others[0] * factor, DTYPE, PRECISION)
        second = wide_operand(others[1] * factor, DTYPE, PRECISION)
        pairs = ones_where(parted, "eq", direction * index)
        part = tl.dot(d_pairs[0] * pairs, first, input_precision=PRECISION)
        part = tl.dot(d_pairs[1] * pairs, second, part, input_precision=PRECISION)
        part = wide_ranged(part, DTYPE) * factor
        grad += part
        dg += token_sums(level.to_middle_T, split(own * part, DTYPE))
    return grad, dg


@triton.jit
def _diagonal(x: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(lag(x.shape[0]) == 0, x, 0.0), 1)


@triton.jit
def _turn(
    dg: tl.tensor,
    turn: tl.tensor,
    x: Part,
    factors: Value,
    wide: Value,
    states: Value,
    scale: tl.tensor,
    VALUES: tl.constexpr,
    WHOLE: tl.constexpr,
    DECAY: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> Value:
    """The gradient of one of the `factors` q, a, k and b, and the new dg.

    Each has its own `wide` operand: dO, Z, V or U. It meets the two factors of the other kind.
    """
    CHUNK: tl.constexpr = dg.shape[0]
    q, a, k, b, w = factors
    d_out, z, v, u = wide
    writes = turn // 2
    rows = open_wide(x, wide, VALUES, WHOLE, turn)
    firsts = open_wide(x, (v, d_out), VALUES, WHOLE, writes)
    seconds = open_wide(x, (u, z), VALUES, WHOLE, writes)
    state = open_wide(x, states, VALUES, WHOLE, writes, STATE=True)
    raw, own = load_part(x, w), load_part(x, (q, a, k, b), turn)
    first, second = load_part(x, (k, q), writes), load_part(x, (b, a), writes)

    g = log_decay(raw, x.stop - x.start, DECAY, FLOOR=True)
    parts, parted = split(g, DTYPE), partings(CHUNK, x.start + turn)
    zeros = pinned_zeros(parted, parts, DTYPE)
    early = exp(g.to(tl.float32)) * scale
    d_first, d_second = product(rows, firsts, PRECISION), product(rows, seconds, PRECISION)
    # Only q meets its own token's k and b.
    on_first = _diagonal(d_first) * tl.where(turn == 1, 0.0, scale)
    on_second = _diagonal(d_second) * tl.where(turn == 0, scale, 0.0)
    direct = wide_ranged(on_first[:, None] * first + on_second[:, None] * second, DTYPE)
    own = wide_ranged(own * tl.where(turn == 0, early, 1.0), DTYPE) + zeros
    first = wide_ranged(first * tl.where(writes == 1, early, 1.0), DTYPE) + zeros
    d_pairs = wide_operand(d_first, DTYPE, PRECISION), wide_operand(d_second, DTYPE, PRECISION)
    pulled, others = product(rows, state, PRECISION), (first, second + zeros)
    sign = 1 - 2 * writes
    grad, dg = _pull(dg, parts, parted, sign, own, pulled, others, d_pairs, DTYPE, PRECISION)
    grad = grad.to(tl.float32)
    if turn == 0:
        dg += grad * own
        grad *= exp(log_decay(load_part(x, w), x.stop - x.start, DECAY).to(tl.float32)) * scale
    return to_type(grad + direct, DTYPE), dg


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
    WHOLE: tl.constexpr,
    DECAY: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    begin, end = own_items(hard, items, group)
    column, scale = tl.program_id(1) * COLUMNS, tl.cast(scale, tl.float32)
    for item in tl.range(begin, end, num_stages=1, disable_licm=True):
        if tl.load(hard + item) != 0:
            x = own_part(item, column, totals, (length, heads, width), table, CHUNK, COLUMNS)
            factors, wide, ends = (q, a, k, b, w), (d_out, z, v, u), (states, d_states)
            dg = tl.zeros([CHUNK, COLUMNS], tl.float32)
            for turn in tl.range(4, num_stages=1, disable_licm=True):
                grad, dg = _turn(
                    dg, turn, x, factors, wide, ends, scale, VALUES, WHOLE, DECAY, DTYPE, PRECISION
                )
                store_part(x, grad, (dq, da, dk, db), turn)

            incoming = open_wide(x, states, VALUES, WHOLE, STATE=True)
            outgoing = open_wide(x, d_states, VALUES, WHOLE, STATE=True)
            through = row_products(incoming, outgoing) * exp(load_totals(x.totals, column, COLUMNS))
            raw = load_part(x, w)
            g = log_decay(raw, x.stop - x.start, DECAY, FLOOR=True)
            store_part(x, to_type(grad_decay(dg + through[None, :], raw, g, DECAY), raw.dtype), dw)


def hard_gradients(x: Operands, d_out: Tensor, backward: Scanned, grads: list[Tensor]) -> None:
    config = x.config("dplr.hard_gradients").pointers()
    programs, groups = x.hard_groups
    arguments = gradient_arguments(x, config, d_out, backward, grads)
    launch(_dplr_hard_gradients, (programs, cdiv(x.key, config.streamed)), **groups, **arguments)
