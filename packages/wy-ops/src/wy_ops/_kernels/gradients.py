"""The gradients of q and k. A program takes one chunk of a key head, and sums over its value heads.

    dP = dO Uᵀ ∘ D      E = −strict(dV Uᵀ) ∘ D
    dQ = γ dO Sᵀ + dP K      dK = ρ UHᵀ − γ dV Sᵀ + dPᵀQ + (E + Eᵀ)K

The sums do not fit in registers together, so there are three passes: over pairs of tokens, for dK
and for dQ. They also write the terms of dg and dβ for `gates`. With ⟨,⟩ a row-wise dot product and
W = strict(dP ∘ QKᵀ) + E ∘ KKᵀ,

    PAIRS = rowsum(W) − colsum(W)    QUERY_STATE = γ ⟨dO, QS⟩    KEY_STATE = γ ⟨dV, KS⟩
    KEY_OUTGOING = ρ ⟨U, KH⟩         THROUGH = γ_end sum(S ∘ H)   D_BETA = ⟨dV, U⟩ / β²

That form of D_BETA avoids reading V and rewriting dV. In rows where β is too small to divide by,
`reverse_scan` has stored Z = dV / β instead of dV. Those rows are multiplied by β here, and

    D_BETA = −rowsum(strict(ZUᵀ) ∘ D ∘ KKᵀ)      KEY_STATE = γ ⟨Z, KS⟩      BETA_VALUES = ⟨Z, V⟩
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import operand, pointer_operand
from ops_common._kernels.tile import (
    Value,
    as_operand,
    gather_rows,
    load_tile,
    open_rows,
    scatter_rows,
    store_tile,
    widened,
)
from ops_common._linear._kernels.chunks import chunk_at
from ops_common._linear._kernels.gated.norms import inverse_norm, sum_of_squares, through_norm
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
    BETA_VALUES,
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


class Pointers(NamedTuple):
    """Operands that cannot come by descriptor.

    v and dv are read with a mask on each row. Triton 3.6 crashes if the q and k that stay in
    registers are loaded through TMA.
    """

    q: Value
    k: Value
    v: Value
    dv: Value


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
    """dP, E, and whether any β is small."""
    q, k, rq, rk = resident
    CHUNK: tl.constexpr = k.shape[0]
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    dp_sum, e_sum = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, CHUNK], tl.float32)
    smalls = tl.zeros([CHUNK], tl.int32)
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
        smalls += tl.where(large, 0, 1)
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
    return dp_sum, e_sum, tl.sum(tl.where(tl.arange(0, CHUNK) < at.stop - at.start, smalls, 0)) > 0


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
            store_vector(terms, THROUGH, tl.full([CHUNK], total, tl.float32))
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


@triton.jit
def _finish_rows(at: Work, v: Value, dv: Value, copy: Value, CHUNK: tl.constexpr) -> None:
    """Where β is small, turn Z into dV and find ⟨Z, V⟩. A `copy` gets every row of dV."""
    tokens = at.start + tl.arange(0, CHUNK)
    for index in tl.range(at.group, num_stages=1):
        head, vectors, terms = _member(at, index, CHUNK)
        values, grads = open_rows(v, at.batch, head), open_rows(dv, at.batch, head)
        beta = load_vector(vectors, BETA, CHUNK)
        small = ~divisible(beta) & (tokens < at.stop)
        total = tl.zeros([CHUNK], tl.float32)
        for column in tl.range(0, at.height, 64, num_stages=1):
            due = small if copy is None else tokens < at.stop
            z = gather_rows(grads, tokens, due, 64, column).to(tl.float32)
            total += tl.sum(z * gather_rows(values, tokens, small, 64, column), 1)
            if copy is None:
                scatter_rows(grads, tokens, due, z * beta[:, None], column)
            else:
                z *= tl.where(small, beta, 1.0)[:, None]
                scatter_rows(open_rows(copy, at.batch, head), tokens, due, z, column)
        store_vector(terms, BETA_VALUES, total)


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
    pointers: Pointers,
    float16_dv: Value,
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
    """`dv` has the working type. With float16 inputs it is also copied to `float16_dv`."""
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
    q_tile = load_tile(open_rows(pointers.q, batch, head), start, stop, CHUNK, K)
    k_tile = load_tile(open_rows(pointers.k, batch, head), start, stop, CHUNK, K)
    rq, rk = load_vector(vectors, QUERY_NORM, CHUNK), load_vector(vectors, KEY_NORM, CHUNK)
    operands = Streamed(d_out, dv, updates, states, d_states)

    dp, e, any_small = _pair_pass(at, (q_tile, k_tile, rq, rk), operands, VALUES, PRECISION)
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
    if float16_dv is not None:
        _finish_rows(at, pointers.v, pointers.dv, float16_dv, CHUNK)
    elif any_small:
        tl.debug_barrier()  # every thread is done with Z
        _finish_rows(at, pointers.v, pointers.dv, None, CHUNK)


def gradients(x: Operands, d_out: Tensor, grads: DeltaRule, scratch: Scratch) -> None:
    """Fill dq, dk and the gates' terms, and finish dv."""
    config = x.config("wy.gradients")
    fits = x.v.dtype == torch.bfloat16 and 64 < x.value <= 128
    if fits and (twin := x.twin(config, "gradients", d_out, grads.q, grads.k, grads.v)):
        twin.gradients(x, d_out, grads, scratch)
        return
    size, values = x.chunks.size, config.streamed
    dv = scratch.working_dv(grads.v)
    launch(
        _wy_gradients,
        (x.chunks.slots * x.k.shape[1],),
        x.tokens(x.q, config),
        x.tokens(x.k, config),
        x.tokens(d_out, config, values),
        x.tokens(dv, config, values),
        operand(scratch.updates, size, config.descriptors, values),
        x.states(scratch.states, config, values),
        x.states(scratch.d_states, config, values),
        x.tokens(grads.q, config),
        x.tokens(grads.k, config),
        Pointers(*map(pointer_operand, (x.q, x.k, x.v, dv))),
        None if scratch.dv is None else pointer_operand(grads.v),
        x.vectors,
        scratch.terms,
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
