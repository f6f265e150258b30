"""Each chunk's T and P, and the decayed tiles of q and k that the scans take.

At each of the `levels`, with f its factors, one product gives both kinds of score:

    (k f) ((q if later, else k) f)ᵀ      is Akk below the diagonal, and Aqkᵀ above it

Everything is computed from q and k as given. Their inverse norms rq and rk scale the results.
"""

import torch
import triton
import triton.language as tl

from dplr_ops._kernels.decay import split, token_sums
from dplr_ops._kernels.kda.gates import (
    INVERSE_Q_NORM,
    STRENGTH,
    Gates,
    gate_input,
    load_gate,
    log_decay,
    strength,
)
from dplr_ops._kernels.kda.levels import in_level, is_later, ones, to_middle
from dplr_ops._kernels.kda.operands import Operands
from dplr_ops._kernels.kda.tiles import Place, beta_at, if_real, load_at, store_at
from dplr_ops._kernels.subchunk_decay import level_count
from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import pointer_operand, triton_type
from ops_common._kernels.tile import Value, as_operand, exp, open_rows, store_tile
from ops_common._linear._kernels.chunks import chunk_at
from ops_common._linear._kernels.gated.norms import inverse_norm, sum_of_squares
from ops_common._linear._kernels.gated.vectors import (
    BETA,
    KEY_READ,
    KEY_WRITE,
    QUERY_READ,
    TOTALS,
    open_vectors,
    row_count,
)
from ops_common._linear._kernels.solve_tril import dither, inverse_precision, invert_unit_lower


@triton.jit
def store_factors(
    vectors: tl.tensor, tokens: tl.tensor, rq: Value, rk: Value, beta: Value, scale: tl.tensor
) -> None:
    CHUNK: tl.constexpr = tokens.shape[0]
    vectors += tokens
    tl.store(vectors + STRENGTH * CHUNK, beta)
    tl.store(vectors + INVERSE_Q_NORM * CHUNK, rq)
    tl.store(vectors + BETA * CHUNK, 1.0)
    tl.store(vectors + KEY_READ * CHUNK, rk)
    tl.store(vectors + QUERY_READ * CHUNK, rq * scale)
    tl.store(vectors + KEY_WRITE * CHUNK, rk * beta)


@triton.jit(do_not_specialize=["length", "heads", "group"])
def _kda_prepare(
    q: Value,
    k: Value,
    gates: Gates,
    q_read: Value,
    k_read: Value,
    k_written: Value,
    vectors: tl.tensor,
    matrices: Value,
    scale: tl.float32,
    chunk_bounds: Value,
    length: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    CHUNK: tl.constexpr,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
    WORKING: tl.constexpr,
    SETTINGS: tl.constexpr,
    PRECISION: tl.constexpr,
    INVERSE_PRECISION: tl.constexpr,
) -> None:
    slot, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    batch, start, stop = chunk_at(slot, chunk_bounds, length, CHUNK)
    at, tokens = Place(batch, head, start, stop), tl.arange(0, CHUNK)
    vectors = open_vectors(vectors, slot, head, heads, CHUNK, row_count(CHUNK, K))
    i, j = tokens[:, None], tokens[None, :]
    pairs, own = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK], tl.float32)
    q_squares, k_squares = own, own
    for column in tl.range(0, K, COLUMNS, num_stages=1, disable_licm=True):
        columns = column + tl.arange(0, COLUMNS)
        q_tile = load_at(q, head // group, at, tokens, columns).to(tl.float32)
        k_tile = load_at(k, head // group, at, tokens, columns).to(tl.float32)
        x, A_log = gate_input(load_gate(gates, at, tokens, columns))
        g = log_decay(x, A_log, if_real(1.0, at, tokens), SETTINGS)
        tl.store(vectors + TOTALS * CHUNK + columns, tl.exp(tl.sum(g, 0)))
        q_squares, k_squares = (
            q_squares + sum_of_squares(q_tile),
            k_squares + sum_of_squares(k_tile),
        )
        own += tl.sum(q_tile * k_tile, 1)

        # `triangles.centred_weights` says why these depend on the loop.
        parts, t = split(g, WORKING), j + ((start + column) >> 31)
        factor = exp(token_sums(ones(t <= i), parts))
        store_at(q_read, at, tokens, columns, as_operand(q_tile * factor, WORKING, PRECISION))
        store_at(k_read, at, tokens, columns, as_operand(k_tile * factor, WORKING, PRECISION))
        factor = exp(token_sums(ones(t > i), parts))
        store_at(k_written, at, tokens, columns, as_operand(k_tile * factor, WORKING, PRECISION))
        for level in tl.range(level_count(CHUNK), num_stages=1, disable_licm=True):
            half = 1 << level
            factor = exp(token_sums(ones(to_middle(i, j, half)), parts))
            left = as_operand(k_tile * factor, WORKING, PRECISION)
            right = tl.where(is_later(i, half), q_tile, k_tile) * factor
            product = tl.dot(
                left, as_operand(right, WORKING, PRECISION).T, input_precision=PRECISION
            )
            pairs += tl.where(in_level(i, j, half), product, 0.0)

    rq, rk = inverse_norm(q_squares, SETTINGS.l2norm), inverse_norm(k_squares, SETTINGS.l2norm)
    offsets, real = beta_at(at, tokens, length, heads)
    beta, scale = (
        strength(tl.load(gates.beta + offsets, real, 0), SETTINGS),
        tl.cast(scale, tl.float32),
    )
    store_factors(vectors, tokens, rq, rk, beta, scale)
    matrices, write = open_rows(matrices, slot, head), rk * beta
    scores = tl.where(i == j, own[:, None], pairs) * write[:, None] * (rq * scale)[None, :]
    store_tile(
        matrices, CHUNK, 2 * CHUNK, as_operand(tl.where(i <= j, scores, 0.0), WORKING, PRECISION).T
    )
    lower = tl.where(i > j, pairs * rk[:, None] * write[None, :], 0.0)
    store_tile(matrices, 0, CHUNK, dither(invert_unit_lower(lower, INVERSE_PRECISION), WORKING))


def prepare(x: Operands) -> None:
    # Only unit keys keep the inverse within float16's range.
    config, bounded = x.config("kda.prepare"), x.l2norm and x.k.dtype != torch.float16
    if bounded and (twin := x.twin(config, "prepare", x.q, x.k)):
        twin.prepare(x)
        return
    launch(
        _kda_prepare,
        (x.chunks.slots * x.heads,),
        q=pointer_operand(x.q),
        k=pointer_operand(x.k),
        q_read=pointer_operand(x.saved.q_read),
        k_read=pointer_operand(x.saved.k_read),
        k_written=pointer_operand(x.saved.k_written),
        matrices=pointer_operand(x.matrices),
        CHUNK=x.chunks.size,
        COLUMNS=config.streamed,
        WORKING=triton_type(x.matrices.dtype),
        INVERSE_PRECISION=inverse_precision(x.k.dtype, bounded),
        **x.chunk_arguments,
        **x.constants,
        **config.options,
    )
