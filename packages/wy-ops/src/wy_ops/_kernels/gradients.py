"""The gradients of q and k. A program takes one chunk of a key head, and sums over its value heads.

    dP = dO Uᵀ ∘ D      E = −strict(dV Uᵀ) ∘ D
    dQ = γ dO Sᵀ + dP K      dK = ρ UHᵀ − γ dV Sᵀ + dPᵀQ + (E + Eᵀ)K

The sums do not fit in registers together, so there are three passes: over pairs of tokens, for dK
and for dQ. They also write the terms of dg and dβ for `gates`. With ⟨,⟩ a row-wise dot product and
W = strict(dP ∘ QKᵀ) + E ∘ KKᵀ,

    PAIRS = rowsum(W) − colsum(W)    QUERY_STATE = γ ⟨dO, QS⟩    KEY_STATE = γ ⟨dV, KS⟩
    KEY_OUTGOING = ρ ⟨U, KH⟩         ΣTHROUGH = γ_end sum(S ∘ H)  D_BETA = ⟨dV, U⟩ / β²

That form of D_BETA avoids reading V and rewriting dV. In rows where β is too small to divide by,
`reverse_scan` has stored Z = dV / β instead of dV. Those rows are multiplied by β here, and

    D_BETA = −rowsum(strict(ZUᵀ) ∘ D ∘ KKᵀ)      KEY_STATE = γ ⟨Z, KS⟩
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import operand, pointer_operand
from ops_common._kernels.tile import (
    Value,
    as_operand,
    load_tile,
    open_rows,
    store_tile,
    widened,
)
from ops_common._linear._kernels.call import Scan
from ops_common._linear._kernels.chunks import chunk_at
from ops_common._linear._kernels.gated.norms import inverse_norm, sum_of_squares, through_norm
from ops_common._linear._kernels.gated.scan import launch_scan
from ops_common._linear._kernels.gated.vectors import (
    BETA,
    KEY_NORM,
    QUERY_NORM,
    VECTORS,
    G,
    divisible,
    load_vector,
    open_vectors,
    store_vector,
    total_decay,
)
from ops_common._runtime.sizes import cdiv
from wy_ops._kernels.operands import Operands, Scratch
from wy_ops._kernels.vectors import (
    D_BETA,
    KEY_OUTGOING,
    KEY_STATE,
    PAIRS,
    QUERY_STATE,
    TERMS,
    THROUGH,
    decay_to_end,
    pair_decay,
)
from wy_ops._problems import DeltaRule


class Work(NamedTuple):
    """The chunk and the heads that a program takes."""

    slot: tl.tensor
    batch: tl.tensor
    start: tl.tensor
    stop: tl.tensor
    first_head: tl.tensor
    group: tl.tensor
    height: tl.tensor
    """The value size."""
    vectors: tl.tensor
    """The first value head's, as are `terms`."""
    terms: tl.tensor


class Streamed(NamedTuple):
    """The operands that the passes go through, a block of values at a time."""

    d_out: Value
    dv: Value
    updates: Value
    states: Value
    d_states: Value


@triton.jit
def _member(at: Work, index: tl.tensor, CHUNK: tl.constexpr) -> Value:
    """One of the group's value heads, with its vectors and terms."""
    vectors, terms = at.vectors + index * (VECTORS * CHUNK), at.terms + index * (TERMS * CHUNK)
    return at.first_head + index, vectors, terms


@triton.jit
def _tokens(
    x: Value, at: Work, head: tl.tensor, column: Value, CHUNK: tl.constexpr, COLS: tl.constexpr
) -> tl.tensor:
    return load_tile(open_rows(x, at.batch, head), at.start, at.stop, CHUNK, COLS, False, column)


@triton.jit
def _updates(
    x: Value, at: Work, head: tl.tensor, column: Value, CHUNK: tl.constexpr, VALUES: tl.constexpr
) -> tl.tensor:
    return load_tile(open_rows(x, at.slot, head), 0, CHUNK, CHUNK, VALUES, False, column)


@triton.jit
def _state(
    x: Value, at: Work, head: tl.tensor, row: Value, VALUES: tl.constexpr, K: tl.constexpr
) -> tl.tensor:
    return load_tile(open_rows(x, at.slot, head), row, at.height, VALUES, K, CLEAR=False)


@triton.jit
def _pair_pass(
    at: Work, resident: Value, operands: Streamed, VALUES: tl.constexpr, PRECISION: tl.constexpr
) -> Value:
    """dP and E."""
    q, k, rq, rk = resident
    CHUNK: tl.constexpr = k.shape[0]
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    dp_sum, e_sum = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, CHUNK], tl.float32)
    for index in tl.range(at.group, disable_licm=True):
        head, vectors, terms = _member(at, index, CHUNK)
        dp, e = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, CHUNK], tl.float32)
        for column in range(0, at.height, VALUES):
            do = widened(_tokens(operands.d_out, at, head, column, CHUNK, VALUES))
            dv = _tokens(operands.dv, at, head, column, CHUNK, VALUES)
            u = _updates(operands.updates, at, head, column, CHUNK, VALUES)
            dp = tl.dot(do, u.T, dp, input_precision=PRECISION)
            e = tl.dot(dv, u.T, e, input_precision=PRECISION)
        beta = load_vector(vectors, BETA, CHUNK)
        large = divisible(beta)
        missing_beta = tl.where(large, 1.0, beta)
        d_beta = tl.sum(tl.where(i == j, e, 0.0), 1) / (beta * beta)
        decay = pair_decay(vectors, CHUNK, k.dtype != tl.bfloat16)
        dp, e = dp * decay, tl.where(i > j, -e * decay, 0.0)
        dp_sum += dp
        e_sum += missing_beta[:, None] * e

        e *= tl.dot(k, k.T, input_precision=PRECISION) * rk[None, :]
        store_vector(terms, D_BETA, tl.where(large, d_beta, tl.sum(e, 1) * rk))
        dp *= tl.dot(q, k.T, input_precision=PRECISION) * rk[None, :]
        w = tl.where(i > j, dp * rq[:, None], 0.0) + e * (missing_beta * rk)[:, None]
        store_vector(terms, PAIRS, tl.sum(w, 1) - tl.sum(w, 0))
    return dp_sum, e_sum


@triton.jit
def _key_pass(
    at: Work,
    dk: tl.tensor,
    k: tl.tensor,
    rk: tl.tensor,
    operands: Streamed,
    VALUES: tl.constexpr,
    BLOCKS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Add what reaches k through the states."""
    CHUNK: tl.constexpr = k.shape[0]
    zero = tl.zeros([CHUNK], tl.float32)
    recalled, outgoing, through = zero, zero, tl.zeros([VALUES], tl.float32)
    # Heads and blocks share one loop, so that its software pipeline never drains. It runs in the
    # opposite order to the other two passes, so that each starts on tiles that are still in L2.
    for done in tl.range(at.group * BLOCKS, disable_licm=True):
        step = at.group * BLOCKS - 1 - done
        head, vectors, terms = _member(at, step // BLOCKS, CHUNK)
        column = step % BLOCKS * VALUES
        state = _state(operands.states, at, head, column, VALUES, k.shape[1])
        h = _state(operands.d_states, at, head, column, VALUES, k.shape[1])
        dv = _tokens(operands.dv, at, head, column, CHUNK, VALUES)
        u = _updates(operands.updates, at, head, column, CHUNK, VALUES)
        gamma = tl.exp2(load_vector(vectors, G, CHUNK))
        rho = decay_to_end(vectors, CHUNK, k.dtype != tl.bfloat16)
        beta = load_vector(vectors, BETA, CHUNK)
        erased = -gamma * tl.where(divisible(beta), 1.0, beta)

        through += tl.sum(state.to(tl.float32) * h.to(tl.float32), 1)
        if k.dtype == tl.float16:
            # The form below would widen k to float32 and cost two more TF32 products.
            part = tl.dot(u, h, input_precision=PRECISION)
            outgoing += tl.sum(part * k, 1)
            dk += part * rho[:, None]
            part = tl.dot(dv, state, input_precision=PRECISION)
            recalled += tl.sum(part * k, 1)
            dk += part * erased[:, None]
        else:
            outgoing += tl.sum(tl.dot(k, h.T, input_precision=PRECISION) * u, 1)
            recalled += tl.sum(tl.dot(k, state.T, input_precision=PRECISION) * dv, 1)
            dk = tl.dot((u * rho[:, None]).to(k.dtype), h, dk, input_precision=PRECISION)
            dk = tl.dot((dv * erased[:, None]).to(k.dtype), state, dk, input_precision=PRECISION)
        if column == 0:
            store_vector(terms, KEY_STATE, recalled * gamma * rk)
            store_vector(terms, KEY_OUTGOING, outgoing * rho * rk)
            total = tl.sum(through) * total_decay(vectors, CHUNK)
            store_vector(terms, THROUGH, tl.full([CHUNK], total / CHUNK, tl.float32))
            recalled, outgoing, through = zero, zero, tl.zeros_like(through)
    return dk


@triton.jit
def _query_pass(
    at: Work,
    dq: tl.tensor,
    q: tl.tensor,
    rq: tl.tensor,
    operands: Streamed,
    VALUES: tl.constexpr,
    BLOCKS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Add what reaches q through the state."""
    CHUNK: tl.constexpr = q.shape[0]
    read = tl.zeros([CHUNK], tl.float32)
    for step in tl.range(at.group * BLOCKS, disable_licm=True):
        head, vectors, terms = _member(at, step // BLOCKS, CHUNK)
        column = step % BLOCKS * VALUES
        state = _state(operands.states, at, head, column, VALUES, q.shape[1])
        do = widened(_tokens(operands.d_out, at, head, column, CHUNK, VALUES))
        gamma = tl.exp2(load_vector(vectors, G, CHUNK))
        part = tl.dot(do, state, input_precision=PRECISION)
        read += tl.sum(part * q, 1)
        dq += part * gamma[:, None]
        if step % BLOCKS == BLOCKS - 1:
            store_vector(terms, QUERY_STATE, read * gamma * rq)
            read = tl.zeros_like(read)
    return dq


@triton.jit(do_not_specialize=["length", "heads", "group"])
def _wy_gradients(
    q: Value,
    k: Value,
    d_out: Value,
    dv: Value,
    updates: Value,
    states: Value,
    d_states: Value,
    dq: Value,
    dk: Value,
    q_rows: Value,
    k_rows: Value,
    vectors: tl.tensor,
    terms: tl.tensor,
    scale: tl.float32,
    chunk_bounds: Value,
    length: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    height: tl.tensor,
    CHUNK: tl.constexpr,
    VALUES: tl.constexpr,
    BLOCKS: tl.constexpr,
    K: tl.constexpr,
    L2NORM: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """q and k also come by pointer: Triton 3.6 crashes if tiles that stay in registers use TMA."""
    slot, head = tl.program_id(0) // (heads // group), tl.program_id(0) % (heads // group)
    batch, start, stop = chunk_at(slot, chunk_bounds, length, CHUNK)
    if start >= stop:
        return
    tl.assume(group > 0)
    tl.assume(height > 0)
    vectors = open_vectors(vectors, slot, head * group, heads, CHUNK)
    terms = open_vectors(terms, slot, head * group, heads, CHUNK, TERMS)
    at = Work(slot, batch, start, stop, head * group, group, height, vectors, terms)
    scale = tl.cast(scale, tl.float32)
    q_tile = load_tile(open_rows(q_rows, batch, head), start, stop, CHUNK, K)
    k_tile = load_tile(open_rows(k_rows, batch, head), start, stop, CHUNK, K)
    rq, rk = load_vector(vectors, QUERY_NORM, CHUNK), load_vector(vectors, KEY_NORM, CHUNK)
    operands = Streamed(d_out, dv, updates, states, d_states)

    dp, e = _pair_pass(at, (q_tile, k_tile, rq, rk), operands, VALUES, PRECISION)
    keys = widened(k_tile)
    pairs = as_operand(dp * rq[:, None], keys.dtype, PRECISION)
    grad = tl.dot(pairs.T, widened(q_tile), input_precision=PRECISION)
    pairs = as_operand(e * rk[:, None], keys.dtype, PRECISION)
    grad = tl.dot(pairs.T, keys, grad, input_precision=PRECISION)
    pairs = as_operand(e * rk[None, :], keys.dtype, PRECISION)
    grad = tl.dot(pairs, keys, grad, input_precision=PRECISION)
    for_queries = as_operand(dp * rk[None, :], keys.dtype, PRECISION)
    grad = _key_pass(at, grad, k_tile, rk, operands, VALUES, BLOCKS, PRECISION)
    # Loading q and k again is cheaper than holding them in registers.
    raw = _tokens(k, at, head, 0, CHUNK, K)
    grad = through_norm(grad, raw, inverse_norm(sum_of_squares(raw), L2NORM), L2NORM)
    store_tile(open_rows(dk, batch, head), start, stop, grad)

    raw = _tokens(q, at, head, 0, CHUNK, K)
    rq = inverse_norm(sum_of_squares(raw), L2NORM)
    grad = tl.dot(for_queries, keys, input_precision=PRECISION)
    grad = _query_pass(at, grad, raw, rq * scale, operands, VALUES, BLOCKS, PRECISION) * scale
    store_tile(open_rows(dq, batch, head), start, stop, through_norm(grad, raw, rq, L2NORM))


def gradients(x: Operands, reverse: Scan, grads: DeltaRule, scratch: Scratch) -> Tensor:
    """Fill dq and dk, and return the gates' terms. It recomputes S and U."""
    config, (d_out, dv) = x.config("wy.gradients"), (reverse.values, reverse.out)
    if twin := x.twin(config, "backward", d_out, grads.q, grads.k, grads.v):
        return twin.gradients(x, reverse, grads, scratch)
    size, values = x.chunks.size, config.streamed
    states, updates, terms = scratch.states, scratch.updates, scratch.terms()
    launch_scan(x, x.forward_scan._replace(states=states, updates=updates))
    launch(
        _wy_gradients,
        (x.chunks.slots * x.k.shape[1],),
        x.tokens(x.q, config),
        x.tokens(x.k, config),
        x.tokens(d_out, config, values),
        x.tokens(dv, config, values),
        operand(updates, size, config.descriptors, values),
        x.states(states, config, values),
        x.states(reverse.states, config, values),
        x.tokens(grads.q, config),
        x.tokens(grads.k, config),
        *map(pointer_operand, (x.q, x.k)),
        x.vectors,
        terms,
        x.p.scale,
        heads=x.heads,
        group=x.group,
        height=x.value,
        VALUES=values,
        BLOCKS=cdiv(x.value, values),
        L2NORM=x.l2norm,
        **x.chunks.arguments,
        **x.constants,
        **config.options,
    )
    return terms
