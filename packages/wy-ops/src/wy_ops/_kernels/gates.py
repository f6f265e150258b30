"""The gates: their activations and running sums, and the gradients of those.

    g = −e^A_log softplus(raw + dt_bias)      β = c sigmoid(raw)      G = cumsum(g) in each chunk

Token t's decay scales whatever is written before t, or comes in with the state, and is read at or
after t, or leaves with the state. So, with the terms that `gradients` writes,

    dgₜ = Σ_{i ≥ t} (PAIRS + QUERY_STATE − KEY_STATE)ᵢ + Σ_{j < t} KEY_OUTGOINGⱼ + THROUGH

No two of these terms cancel, so dg stays accurate under strong decay. dβ is D_BETA.
Where β is small, KEY_STATE lacks its factor β, and dβ = D_BETA + BETA_VALUES − KEY_STATE.
"""

import triton
import triton.language as tl
from torch import Tensor

from ops_common._kernels.launcher import launch
from ops_common._kernels.tile import LOG2E, Value
from ops_common._linear._kernels.chunks import chunk_at
from ops_common._linear._kernels.gated.gates import gate_terms, softplus
from ops_common._linear._kernels.gated.vectors import BETA, G_LOW, G, divisible, open_vectors
from ops_common._runtime.sizes import cdiv
from wy_ops._kernels.operands import Operands
from wy_ops._kernels.vectors import (
    BETA_VALUES,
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


@triton.jit(do_not_specialize=["length", "heads"])
def _wy_grad_gates(
    g: Value,
    beta: Value,
    A_log: Value,
    dt_bias: Value,
    vectors: tl.tensor,
    terms: tl.tensor,
    dg: Value,
    d_beta: Value,
    partials: Value,
    chunk_bounds: Value,
    length: tl.tensor,
    heads: tl.tensor,
    CHUNK: tl.constexpr,
    HEADS: tl.constexpr,
    SIGMOID: tl.constexpr,
) -> None:
    slot, index = tl.program_id(0), tl.arange(0, CHUNK)[None, :]
    head, place, real = _locate(chunk_bounds, length, heads, CHUNK, HEADS)
    terms = open_vectors(terms, slot, head, heads, CHUNK, TERMS) + index
    key_state = tl.load(terms + KEY_STATE * CHUNK, mask=real, other=0)
    strength = open_vectors(vectors, slot, head, heads, CHUNK) + BETA * CHUNK + index
    strength = tl.load(strength, mask=real, other=0)
    small = ~divisible(strength)

    if beta is not None:
        grad = tl.load(terms + D_BETA * CHUNK, mask=real)
        direct = tl.load(terms + BETA_VALUES * CHUNK, mask=real & small)
        grad += tl.where(small, direct - key_state, 0.0)
        if SIGMOID:
            logit = tl.load(beta + place, mask=real).to(tl.float32)
            grad *= SIGMOID * tl.sigmoid(logit) * tl.sigmoid(-logit)
        tl.store(d_beta + place, grad, mask=real)

    if g is not None:
        reads = tl.load(terms + PAIRS * CHUNK, mask=real, other=0)
        reads += tl.load(terms + QUERY_STATE * CHUNK, mask=real, other=0)
        reads -= tl.where(small, strength, 1.0) * key_state
        writes = tl.load(terms + KEY_OUTGOING * CHUNK - 1, mask=real & (index > 0), other=0)
        grad = tl.cumsum(reads, 1, reverse=True) + tl.cumsum(writes, 1)
        grad += tl.load(terms + THROUGH * CHUNK, mask=real, other=0)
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


def _launch(kernel: Value, x: Operands, **tensors: Tensor | None) -> None:
    launch(
        kernel,
        (x.chunks.slots, cdiv(x.heads, _HEADS)),
        *(x.p.g, x.p.beta, x.p.A_log, x.p.dt_bias, x.vectors),
        **tensors,
        **x.chunks.arguments,
        heads=x.heads,
        HEADS=_HEADS,
        SIGMOID=x.p.sigmoid_factor,
    )


def activate(x: Operands) -> None:
    _launch(_wy_gates, x)


def grad_gates(x: Operands, terms: Tensor, grads: DeltaRule, partials: Tensor | None) -> None:
    _launch(_wy_grad_gates, x, terms=terms, dg=grads.g, d_beta=grads.beta, partials=partials)
