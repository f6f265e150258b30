"""Each chunk's matrices, which need no state.

T = (I + strict(β KKᵀ ∘ D))⁻¹      P = scale QKᵀ ∘ D
"""

import triton
import triton.language as tl

from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import operand, triton_type
from ops_common._kernels.tile import Value, as_operand, load_tile, open_rows, store_tile
from ops_common._linear._kernels.chunks import chunk_at
from ops_common._linear._kernels.gated.norms import inverse_norm, sum_of_squares
from ops_common._linear._kernels.gated.vectors import (
    BETA,
    KEY_NORM,
    KEY_READ,
    KEY_WRITE,
    QUERY_NORM,
    QUERY_READ,
    G,
    load_vector,
    open_vectors,
    store_vector,
)
from ops_common._linear._kernels.solve_tril import dither, inverse_precision, invert_unit_lower
from wy_ops._kernels.operands import Operands
from wy_ops._kernels.vectors import decay_to_end, pair_decay


@triton.jit(do_not_specialize=["length", "heads", "group"])
def _wy_prepare(
    q: Value,
    k: Value,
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
    DTYPE: tl.constexpr,
    L2NORM: tl.constexpr,
    PRECISION: tl.constexpr,
    INVERSE_PRECISION: tl.constexpr,
) -> None:
    slot, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    batch, start, stop = chunk_at(slot, chunk_bounds, length, CHUNK)
    queries, keys = open_rows(q, batch, head // group), open_rows(k, batch, head // group)
    scores, gram = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, CHUNK], tl.float32)
    q_squares, k_squares = tl.zeros([CHUNK], tl.float32), tl.zeros([CHUNK], tl.float32)
    for column in range(0, K, COLUMNS):
        q_tile = load_tile(queries, start, stop, CHUNK, COLUMNS, CLEAR=False, column=column)
        k_tile = load_tile(keys, start, stop, CHUNK, COLUMNS, CLEAR=False, column=column)
        q_squares += sum_of_squares(q_tile)
        k_squares += sum_of_squares(k_tile)
        scores = tl.dot(q_tile, k_tile.T, scores, input_precision=PRECISION)
        gram = tl.dot(k_tile, k_tile.T, gram, input_precision=PRECISION)
    vectors = open_vectors(vectors, slot, head, heads, CHUNK)
    matrices = open_rows(matrices, slot, head)

    rq, rk = inverse_norm(q_squares, L2NORM), inverse_norm(k_squares, L2NORM)
    rq *= tl.cast(scale, tl.float32)
    store_vector(vectors, QUERY_NORM, rq)
    store_vector(vectors, KEY_NORM, rk)
    beta, gamma = load_vector(vectors, BETA, CHUNK), tl.exp2(load_vector(vectors, G, CHUNK))
    store_vector(vectors, KEY_READ, gamma * rk)
    store_vector(vectors, QUERY_READ, gamma * rq)
    store_vector(vectors, KEY_WRITE, decay_to_end(vectors, CHUNK, tl.float32 == DTYPE) * rk)

    decay = pair_decay(vectors, CHUNK, tl.float32 == DTYPE) * rk[None, :]
    store_tile(
        matrices, CHUNK, 2 * CHUNK, as_operand(scores * decay * rq[:, None], DTYPE, PRECISION)
    )
    lower = gram * decay * (beta * rk)[:, None]
    lower = tl.where(tl.arange(0, CHUNK)[:, None] > tl.arange(0, CHUNK)[None, :], lower, 0.0)
    store_tile(matrices, 0, CHUNK, dither(invert_unit_lower(lower, INVERSE_PRECISION), DTYPE))


def prepare(x: Operands) -> None:
    config = x.prepare_config
    x.allocate_matrices()
    columns = config.streamed
    launch(
        _wy_prepare,
        (x.chunks.slots * x.heads,),
        x.tokens(x.q, config, columns),
        x.tokens(x.k, config, columns),
        x.vectors,
        operand(x.matrices, x.chunks.size, config.descriptors and x.matrices.itemsize == 2),
        x.p.scale,
        heads=x.heads,
        group=x.group,
        COLUMNS=columns,
        DTYPE=triton_type(x.matrices.dtype),
        L2NORM=x.l2norm,
        INVERSE_PRECISION=inverse_precision(x.k.dtype, x.bounded),
        **x.chunks.arguments,
        **x.constants,
        **config.options,
    )
