"""The gradients of q, k, β and the gate: the adjoint of `prepare`.

Here q and k are normalised, and w = βk is the key that writes. The scores' gradients are

    D = scale dO Uᵀ      F = −Z Uᵀ

below the diagonal, and are mirrored above it. At each of the `levels`, with f its factors and D and
F masked to its pairs,

    P = (q if later, else w) f      a = D P      later rows:  dq += f a,  dk += f b
    R = (k if later, else w) f      b = F R      earlier rows:  dw += f (a + b)

and P a + R b is added to dg at each token in f's exponent. No terms cancel, so dg stays accurate
under strong decay. The states are two more such levels, whose exponents reach the chunk's start or
its end. Last, dβ = Σ k dw and dk += β dw.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from dplr_ops._kernels.decay import split, token_sums
from dplr_ops._kernels.kda.gates import (
    INVERSE_Q_NORM,
    STRENGTH,
    Gates,
    gate_input,
    grad_gate,
    load_gate,
    log_decay,
    store_grad_beta,
)
from dplr_ops._kernels.kda.levels import in_level, is_later, ones, to_middle
from dplr_ops._kernels.kda.operands import Operands, Scratch
from dplr_ops._kernels.kda.tiles import Place, beta_at, if_real, load_at, store_at
from dplr_ops._kernels.subchunk_decay import level_count
from dplr_ops._problems import Kda
from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import pointer_operand, triton_type
from ops_common._kernels.tile import Value, as_operand, exp, load_tile, open_rows
from ops_common._linear._kernels.chunks import chunk_at
from ops_common._linear._kernels.gated.vectors import (
    KEY_READ,
    TOTALS,
    load_vector,
    open_vectors,
    row_count,
)


class Grads(NamedTuple):
    """The last two hold each slot's partial sums."""

    q: Value
    k: Value
    g: Value
    beta: Value
    A_log: Value
    dt_bias: Value


@triton.jit
def store_grad_gate(
    dg: tl.tensor,
    gate: Value,
    grads: Grads,
    at: Place,
    tokens: tl.tensor,
    columns: tl.tensor,
    SETTINGS: tl.constexpr,
) -> tl.tensor:
    """`gate` comes from `load_gate`. It returns these columns' part of A_log's gradient."""
    real = at.start + tokens[:, None] < at.stop
    x, A_log = gate_input(gate)
    dx, by_rate = grad_gate(tl.where(real, dg, 0.0), x, A_log, SETTINGS)
    store_at(grads.g, at, tokens, columns, dx)
    if grads.dt_bias is not None:
        width = grads.g[4]
        partials = grads.dt_bias + tl.program_id(0).to(tl.int64) * width + columns
        tl.store(partials, tl.sum(dx, 0), columns < width)
    return tl.sum(tl.sum(by_rate, 1), 0)


@triton.jit
def _by_values(
    rows: Value, at: Place, value: tl.tensor, CHUNK: tl.constexpr, VALUES: tl.constexpr
) -> Value:
    """Some columns of dO, Z and U."""
    d_out, z, u = rows
    return (
        load_tile(d_out, at.start, at.stop, CHUNK, VALUES, column=value).to(
            z.base.dtype.element_ty
        ),
        load_tile(z, at.start, at.stop, CHUNK, VALUES, column=value),
        load_tile(u, 0, at.stop - at.start, CHUNK, VALUES, column=value),
    )


@triton.jit(do_not_specialize=["length", "heads", "group"])
def _kda_gradients(
    q: Value,
    k: Value,
    gates: Gates,
    d_out: Value,
    z: Value,
    updates: Value,
    states: Value,
    d_states: Value,
    vectors: tl.tensor,
    grads: Grads,
    scale: tl.float32,
    chunk_bounds: Value,
    length: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    CHUNK: tl.constexpr,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
    VALUES: tl.constexpr,
    WORKING: tl.constexpr,
    SETTINGS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    slot, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    batch, start, stop = chunk_at(slot, chunk_bounds, length, CHUNK)
    at, tokens, scale = (
        Place(batch, head, start, stop),
        tl.arange(0, CHUNK),
        tl.cast(scale, tl.float32),
    )
    vectors = open_vectors(vectors, slot, head, heads, CHUNK, row_count(CHUNK, K))
    i, j = tokens[:, None], tokens[None, :]
    rows = open_rows(d_out, batch, head), open_rows(z, batch, head), open_rows(updates, slot, head)
    states, d_states = open_rows(states, slot, head), open_rows(d_states, slot, head)
    height = rows[0].width

    D, F = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, CHUNK], tl.float32)
    for value in tl.range(0, height, VALUES, num_stages=1):
        do_tile, z_tile, u_tile = _by_values(rows, at, value, CHUNK, VALUES)
        D = tl.dot(do_tile, u_tile.T, D, input_precision=PRECISION)
        F = tl.dot(z_tile, u_tile.T, F, input_precision=PRECISION)
    own = tl.sum(tl.where(i == j, D, 0.0), 1)[:, None] * scale
    z_u = tl.sum(tl.where(i == j, F, 0.0), 1)
    D, F = as_operand(D * scale, WORKING, PRECISION), as_operand(-F, WORKING, PRECISION)
    D, F = tl.where(i > j, D, D.T), tl.where(i > j, F, F.T)

    rq = load_vector(vectors, INVERSE_Q_NORM, CHUNK)[:, None]
    rk = load_vector(vectors, KEY_READ, CHUNK)[:, None]
    beta = load_vector(vectors, STRENGTH, CHUNK)[:, None]
    d_beta, d_A_log = tl.zeros([CHUNK], tl.float32), tl.cast(0.0, tl.float32)
    along_q, along_k = d_beta, d_beta
    for column in tl.range(0, states.width, COLUMNS, num_stages=1, disable_licm=True):
        columns = column + tl.arange(0, COLUMNS)
        dq = tl.zeros([CHUNK, COLUMNS], tl.float32)
        dk, dw, through = dq, dq, tl.zeros([COLUMNS], tl.float32)
        for value in tl.range(0, height, VALUES, num_stages=1):
            do_tile, z_tile, u_tile = _by_values(rows, at, value, CHUNK, VALUES)
            state = load_tile(states, value, height, VALUES, COLUMNS, column=column)
            d_state = load_tile(d_states, value, height, VALUES, COLUMNS, column=column)
            dq = tl.dot(do_tile, state, dq, input_precision=PRECISION)
            dk = tl.dot(z_tile, state, dk, input_precision=PRECISION)
            dw = tl.dot(u_tile, d_state, dw, input_precision=PRECISION)
            through += tl.sum(state.to(tl.float32) * d_state.to(tl.float32), 0)

        q_tile = load_at(q, head // group, at, tokens, columns).to(tl.float32) * rq
        k_tile = load_at(k, head // group, at, tokens, columns).to(tl.float32) * rk
        x, A_log = gate_input(load_gate(gates, at, tokens, columns))
        parts = split(log_decay(x, A_log, if_real(1.0, at, tokens), SETTINGS), WORKING)
        # `triangles.centred_weights` says why these depend on the loop.
        t = j + ((start + column) >> 31)
        factor = exp(token_sums(ones(t <= i), parts))
        dq, dk = dq * factor * scale, dk * -factor
        dw *= exp(token_sums(ones(t > i), parts))
        dg = token_sums(ones(t >= i), split(q_tile * dq + k_tile * dk, WORKING))
        dg += token_sums(ones(t < i), split(k_tile * beta * dw, WORKING))
        dg += (through * tl.load(vectors + TOTALS * CHUNK + columns))[None, :]
        dq, dw = dq + k_tile * (own * beta), dw + q_tile * own

        for level in tl.range(level_count(CHUNK), num_stages=1, disable_licm=True):
            half = 1 << level
            later, pairs = is_later(i, half), in_level(i, j, half)
            factor = exp(token_sums(ones(to_middle(i, j, half)), parts))
            P = as_operand(tl.where(later, q_tile, k_tile * beta) * factor, WORKING, PRECISION)
            R = as_operand(k_tile * tl.where(later, 1.0, beta) * factor, WORKING, PRECISION)
            a = tl.dot(tl.where(pairs, D, tl.zeros_like(D)), P, input_precision=PRECISION)
            b = tl.dot(tl.where(pairs, F, tl.zeros_like(F)), R, input_precision=PRECISION)
            dg += token_sums(ones(to_middle(j, i, half)), split(a * P + b * R, WORKING))
            dq += tl.where(later, a * factor, 0.0)
            dk += tl.where(later, b * factor, 0.0)
            dw += tl.where(later, 0.0, (a + b) * factor)

        dk += dw * beta
        d_beta += tl.sum(k_tile * dw, 1)
        along_q, along_k = along_q + tl.sum(q_tile * dq, 1), along_k + tl.sum(k_tile * dk, 1)
        store_at(grads.q, at, tokens, columns, dq * rq)
        store_at(grads.k, at, tokens, columns, dk * rk)
        d_A_log += store_grad_gate(
            dg, load_gate(gates, at, tokens, columns), grads, at, tokens, columns, SETTINGS
        )

    where, strengths = beta_at(at, tokens, length, heads), load_vector(vectors, STRENGTH, CHUNK)
    store_grad_beta((d_beta, z_u), strengths, gates.beta, grads.beta, where, SETTINGS)
    if grads.A_log is not None:
        tl.store(grads.A_log + tl.program_id(0), d_A_log)
    if SETTINGS.l2norm:
        # The norm's gradient needs whole rows, so it corrects what was stored.
        tl.debug_barrier()
        along = along_q[:, None] * rq * rq, along_k[:, None] * rk * rk
        for column in tl.range(0, states.width, COLUMNS, num_stages=1):
            columns = column + tl.arange(0, COLUMNS)
            for n in tl.static_range(2):
                given = load_at((q, k)[n], head // group, at, tokens, columns).to(tl.float32)
                grad = load_at(grads[n], head, at, tokens, columns).to(tl.float32)
                store_at(grads[n], at, tokens, columns, grad - given * along[n])


def gradients(x: Operands, d_out: Tensor, grads: Kda, scratch: Scratch) -> None:
    config = x.config("kda.gradients")
    dq, dk, dg = map(pointer_operand, (grads.q, grads.k, grads.g))
    arguments: dict[str, Any] = x.chunk_arguments | {
        "q": pointer_operand(x.q),
        "k": pointer_operand(x.k),
        "grads": Grads(dq, dk, dg, grads.beta, grads.A_log, grads.dt_bias),
    }
    by_value = {"d_out": d_out, "z": grads.v, "updates": scratch.updates}
    by_value |= {"states": scratch.states, "d_states": scratch.d_states}
    if x.value <= 128 and (twin := x.twin(config, "gradients", d_out, grads.v)):
        twin.gradients(x, arguments, by_value)
        return
    launch(
        _kda_gradients,
        (x.chunks.slots * x.heads,),
        **{name: pointer_operand(tensor) for name, tensor in by_value.items()},
        CHUNK=x.chunks.size,
        COLUMNS=config.streamed,
        VALUES=config.resident,
        WORKING=triton_type(x.matrices.dtype),
        **arguments,
        **x.constants,
        **config.options,
    )
