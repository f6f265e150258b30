"""The gates: their activations and running sums, and the gradients of those.

    g = −e^A_log softplus(raw + dt_bias)      β = c sigmoid(raw)      G = cumsum(g) in each chunk

Token t's decay scales whatever is written before t, or comes in with the state, and is read at or
after t, or leaves with the state. So, with the terms that `gradients` writes,

    dgₜ = Σ_{i ≥ t} (PAIRS + QUERY_STATE − KEY_STATE)ᵢ + Σ_{j < t} KEY_OUTGOINGⱼ + Σ THROUGH

No two of these terms cancel, so dg stays accurate under strong decay. dβ is D_BETA.
Where β is small, KEY_STATE lacks its factor β, and dβ = D_BETA + ⟨Z, V⟩ − KEY_STATE. Those
rows of dV still hold Z = dV / β, and are finished here.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import pointer_operand
from ops_common._kernels.tile import LOG2E, Value, gather_rows, open_rows, scatter_rows
from ops_common._linear._kernels.chunks import chunk_at
from ops_common._linear._kernels.gated.gates import gate_terms, softplus
from ops_common._linear._kernels.gated.vectors import (
    BETA,
    G_LOW,
    G,
    divisible,
    load_vector,
    open_vectors,
)
from ops_common._runtime.sizes import cdiv
from wy_ops._kernels.operands import Operands
from wy_ops._kernels.vectors import (
    D_BETA,
    KEY_OUTGOING,
    KEY_STATE,
    PAIRS,
    QUERY_STATE,
    TERMS,
    THROUGH,
)
from wy_ops._problems import DeltaRule

# e^g is zero in float32 from here down, and a g of −∞ would make NaN of G's differences.
_FLOOR = tl.constexpr(-104.0)
_HEADS = 8


@triton.jit
def _locate(
    chunk_bounds: Value,
    length: tl.tensor,
    heads: tl.tensor,
    CHUNK: tl.constexpr,
    HEADS: tl.constexpr,
) -> Value:
    """This program's `[HEADS, CHUNK]` tile: its heads, its offsets in `[B, T, HV]`, and a mask."""
    batch, start, stop = chunk_at(tl.program_id(0), chunk_bounds, length, CHUNK)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    token = start + tl.arange(0, CHUNK)[None, :]
    place = (batch.to(tl.int64) * length + token) * heads + head
    return head, place, (token < stop) & (head < heads)


@triton.jit
def _raw_gate(
    g: tl.tensor, A_log: tl.tensor, dt_bias: Value, head: tl.tensor, heads: tl.tensor
) -> Value:
    if dt_bias is not None:
        g += tl.load(dt_bias + head, mask=head < heads, other=0).to(tl.float32)
    return gate_terms(g, tl.load(A_log + head, mask=head < heads, other=0).to(tl.float32))


@triton.jit(do_not_specialize=["length", "heads"])
def _wy_gates(
    g: Value,
    beta: Value,
    A_log: Value,
    dt_bias: Value,
    vectors: tl.tensor,
    chunk_bounds: Value,
    length: tl.tensor,
    heads: tl.tensor,
    CHUNK: tl.constexpr,
    HEADS: tl.constexpr,
    SIGMOID: tl.constexpr,
) -> None:
    head, place, real = _locate(chunk_bounds, length, heads, CHUNK, HEADS)
    decay = tl.zeros([HEADS, CHUNK], tl.float32)
    if g is not None:
        decay = tl.load(g + place, mask=real, other=0).to(tl.float32)
        if A_log is not None:
            raw, rate = _raw_gate(decay, A_log, dt_bias, head, heads)
            decay = tl.where(real, rate * softplus(raw), 0.0)
        decay = tl.where(decay < _FLOOR, _FLOOR, decay) * LOG2E
    # Split each value into a multiple of 1/256, whose cumsum is exact, and a small remainder.
    coarse = tl.floor(decay * 256 + 0.5) / 256
    coarse, fine = tl.cumsum(coarse, 1), tl.cumsum(decay - coarse, 1)
    total = coarse + fine

    strength = tl.full([HEADS, CHUNK], 1.0, tl.float32)
    if beta is not None:
        strength = tl.load(beta + place, mask=real, other=0).to(tl.float32)
        if SIGMOID:
            strength = SIGMOID * tl.sigmoid(strength)

    out = open_vectors(vectors, tl.program_id(0), head, heads, CHUNK) + tl.arange(0, CHUNK)[None, :]
    tl.store(out + G * CHUNK, total, mask=head < heads)
    tl.store(out + G_LOW * CHUNK, coarse - total + fine, mask=head < heads)
    tl.store(out + BETA * CHUNK, tl.where(real, strength, 0.0), mask=head < heads)


@triton.jit
def _term(terms: tl.tensor, WHICH: tl.constexpr, mask: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    CHUNK: tl.constexpr = terms.shape[1]
    total = tl.load(terms + WHICH * CHUNK, mask=mask, other=0)
    for part in tl.static_range(1, PARTS):
        total += tl.load(terms + (part * TERMS + WHICH) * CHUNK, mask=mask, other=0)
    return total


@triton.jit
def _finish_dv(
    operands: Value,
    vectors: tl.tensor,
    place: Value,
    heads: tl.tensor,
    HEADS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """Where β is small, turn Z into dV and return ⟨Z, V⟩. A `copy` gets every row of dV."""
    v, dv, copy = operands
    batch, start, stop = place
    first, tokens = tl.program_id(1) * HEADS, start + tl.arange(0, CHUNK)
    totals = tl.zeros([HEADS, CHUNK], tl.float32)
    for head in tl.range(first, tl.minimum(first + HEADS, heads), num_stages=1):
        values, grads = open_rows(v, batch, head), open_rows(dv, batch, head)
        beta = load_vector(open_vectors(vectors, tl.program_id(0), head, heads, CHUNK), BETA, CHUNK)
        small = ~divisible(beta) & (tokens < stop)
        due = small if copy is None else tokens < stop
        total = tl.zeros([CHUNK], tl.float32)
        for column in tl.range(0, values.width, 64, num_stages=1):
            z = gather_rows(grads, tokens, due, 64, column).to(tl.float32)
            total += tl.sum(z * gather_rows(values, tokens, small, 64, column), 1)
            target = grads if copy is None else open_rows(copy, batch, head)
            scatter_rows(target, tokens, due, z * tl.where(small, beta, 1.0)[:, None], column)
        totals = tl.where(first + tl.arange(0, HEADS)[:, None] == head, total[None, :], totals)
    return totals


@triton.jit(do_not_specialize=["length", "heads"])
def _wy_grad_gates(
    g: Value,
    beta: Value,
    A_log: Value,
    dt_bias: Value,
    vectors: tl.tensor,
    terms: tl.tensor,
    v: Value,
    dv: Value,
    float16_dv: Value,
    dg: Value,
    d_beta: Value,
    partials: Value,
    chunk_bounds: Value,
    length: tl.tensor,
    heads: tl.tensor,
    CHUNK: tl.constexpr,
    HEADS: tl.constexpr,
    SIGMOID: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """`dv` has the working type. With float16 inputs it is copied to `float16_dv`."""
    slot, index = tl.program_id(0), tl.arange(0, CHUNK)[None, :]
    head, place, real = _locate(chunk_bounds, length, heads, CHUNK, HEADS)
    terms = open_vectors(terms, slot, head, heads, CHUNK, PARTS * TERMS) + index
    key_state = _term(terms, KEY_STATE, real, PARTS)
    strength = open_vectors(vectors, slot, head, heads, CHUNK) + BETA * CHUNK + index
    strength = tl.load(strength, mask=real, other=0)
    small, direct = ~divisible(strength), tl.zeros([HEADS, CHUNK], tl.float32)
    if float16_dv is not None or tl.sum((small & real).to(tl.int32)) > 0:
        chunk = chunk_at(slot, chunk_bounds, length, CHUNK)
        direct = _finish_dv((v, dv, float16_dv), vectors, chunk, heads, HEADS, CHUNK)

    if beta is not None:
        grad = _term(terms, D_BETA, real, PARTS) + tl.where(small, direct - key_state, 0.0)
        if SIGMOID:
            logit = tl.load(beta + place, mask=real).to(tl.float32)
            grad *= SIGMOID * tl.sigmoid(logit) * tl.sigmoid(-logit)
        tl.store(d_beta + place, grad, mask=real)

    if g is not None:
        reads = _term(terms, PAIRS, real, PARTS) + _term(terms, QUERY_STATE, real, PARTS)
        reads -= tl.where(small, strength, 1.0) * key_state
        writes = _term(terms - 1, KEY_OUTGOING, real & (index > 0), PARTS)
        grad = tl.cumsum(reads, 1, reverse=True) + tl.cumsum(writes, 1)
        grad += tl.sum(_term(terms, THROUGH, head < heads, PARTS), 1, keep_dims=True)
        decay = tl.load(g + place, mask=real, other=0).to(tl.float32)
        if A_log is not None:
            raw, rate = _raw_gate(decay, A_log, dt_bias, head, heads)
            decay = rate * softplus(raw)
        dead = ~real | (decay < _FLOOR)
        if A_log is not None:
            partials += (slot.to(tl.int64) * heads + head) * 2
            d_A_log = tl.sum(tl.where(dead, 0.0, grad * decay), 1, keep_dims=True)
            tl.store(partials, d_A_log, mask=head < heads)
            grad *= rate * tl.sigmoid(raw)
            d_bias = tl.sum(tl.where(dead, 0.0, grad), 1, keep_dims=True)
            tl.store(partials + 1, d_bias, mask=head < heads)
        tl.store(dg + place, tl.where(dead, 0.0, grad), mask=real)


def _launch(kernel: Value, x: Operands, **arguments: Any) -> None:
    launch(
        kernel,
        (x.chunks.slots, cdiv(x.heads, _HEADS)),
        *(x.p.g, x.p.beta, x.p.A_log, x.p.dt_bias, x.vectors),
        **arguments,
        **x.chunks.arguments,
        heads=x.heads,
        HEADS=_HEADS,
        SIGMOID=x.p.sigmoid_factor,
    )


def activate(x: Operands) -> None:
    _launch(_wy_gates, x)


def grad_gates(
    x: Operands, terms: Tensor, dv: Tensor, grads: DeltaRule, partials: Tensor | None
) -> None:
    _launch(
        _wy_grad_gates,
        x,
        terms=terms,
        v=pointer_operand(x.v),
        dv=pointer_operand(dv),
        float16_dv=None if dv is grads.v else pointer_operand(grads.v),
        dg=grads.g,
        d_beta=grads.beta,
        partials=partials,
        PARTS=int(terms.shape[2]) // TERMS.value,
    )
