"""The plain `prepare` for unit keys. One warpgroup takes a chunk, 64 channels at a time.

The levels within 16 tokens stay in each warp's registers, and the two above share their right
operands through shared memory. g is rounded to float16 once, which moves no factor by more than
2e-4.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from dplr_ops._kernels.kda.gates import Gates, gate_input, load_gate, log_decay, strength
from dplr_ops._kernels.kda.levels import CENTRE, in_level, is_bounded, is_later, to_middle
from dplr_ops._kernels.kda.operands import Operands
from dplr_ops._kernels.kda.prepare import store_factors
from dplr_ops._kernels.kda.tiles import Place, beta_at, if_real
from ops_common._kernels.hopper import ROWS as CHUNK
from ops_common._kernels.hopper import (
    TILE,
    left_operand,
    make_barriers,
    store_shared,
    tma_descriptor,
    tma_load_tile,
    tma_store_tile,
    transposed,
    wgmma_async,
)
from ops_common._kernels.launcher import launch
from ops_common._kernels.releases import reinterpret, thread_barrier
from ops_common._kernels.tile import LOG2E, Value, to_bfloat16, to_float32
from ops_common._linear._kernels.chunks import chunk_at
from ops_common._linear._kernels.gated.vectors import TOTALS, open_vectors
from ops_common._linear._kernels.hopper import blocks
from ops_common._linear._kernels.hopper.mma_tile import (
    COLUMN,
    MMA_TILE,
    ROW,
    allocate,
    choose,
    masked,
)
from ops_common._linear._kernels.hopper.solve_tril import invert, workspace
from ops_common._linear._kernels.solve_tril import dither_rows

# g is stored in base 2 and divided by this, which keeps a weak decay out of float16's subnormals.
# The weights of its sums have this value in the place of 1.
_UNIT = gl.constexpr(2.0**-8)


@gluon.jit
def _halves(DTYPE: gl.constexpr) -> Value:
    return gl.allocate_shared_memory(DTYPE, [2, CHUNK, 64], TILE)


@gluon.jit
def _store_decay(
    tiles: Value, totals: gl.tensor, gates: Gates, at: Place, SETTINGS: gl.constexpr
) -> None:
    """Each warp takes all the tokens of 32 channels, so it has their totals."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [1, 4], [1, 0])
    tokens = gl.arange(0, CHUNK, gl.SliceLayout(1, LAYOUT))
    columns = gl.arange(0, 128, gl.SliceLayout(0, LAYOUT))
    x, A_log = gate_input(load_gate(gates, at, tokens, columns))
    g = log_decay(x, A_log, if_real(LOG2E / _UNIT, at, tokens), SETTINGS)
    gl.store(totals + columns, gl.exp2(gl.sum(g, 0) * _UNIT))
    store_shared(reinterpret(tiles, gl.float16, [CHUNK, 128], TILE), g)


@gluon.jit
def _rows(tile: Value) -> gl.tensor:
    return to_float32(tile.load(MMA_TILE))


@gluon.jit
def _triangle(RELATION: gl.constexpr, part: gl.tensor) -> gl.tensor:
    """`triangles.centred_weights` says why the weights depend on the loop's `part`."""
    unit = (_UNIT + (part >> 31)).to(gl.float16)
    return masked(gl.full([CHUNK, CHUNK], unit, gl.float16, MMA_TILE), RELATION)


@gluon.jit
def _factor(weights: gl.tensor, g: Value) -> gl.tensor:
    weights = left_operand(weights, g)
    return gl.exp2(warpgroup_mma_wait(0, [wgmma_async(weights, g), weights])[0])


@gluon.jit
def _operands(q: gl.tensor, k: gl.tensor, factor: gl.tensor, HALF: gl.constexpr) -> Value:
    left, queries = to_bfloat16(k * factor), to_bfloat16(q * factor)
    return left, choose(is_later(gl.arange(0, CHUNK, ROW)[:, None], HALF), queries, left)


@gluon.jit
def _block_factor(g: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    i, t = blocks.weight_indices()
    return gl.exp2(blocks.block_sums(gl.where(to_middle(i, t, HALF), _UNIT, 0.0).to(g.dtype), g))


@gluon.jit
def _add_bounded_pairs(near: gl.tensor, q: gl.tensor, k: gl.tensor, g: gl.tensor) -> gl.tensor:
    """All four levels within 16 tokens at once, with every pair factored at their start."""
    row, t = blocks.weight_indices()
    exponent = blocks.block_sums(gl.where(t <= row, _UNIT, 0.0).to(g.dtype), g, CENTRE)
    reads, written = gl.exp2(exponent), to_bfloat16(k * gl.exp2(-exponent))
    i, j = blocks.pair_indices()
    near = gl.where(i > j, near + blocks.block_pairs(to_bfloat16(k * reads), written), near)
    return gl.where(i < j, near + blocks.block_pairs(written, to_bfloat16(q * reads)), near)


@gluon.jit
def _within_halves(tiles: Value, right_tile: Value, SETTINGS: gl.constexpr) -> Value:
    """The pairs within each half of the chunk, and the squared norms of q and k."""
    near, middle = blocks.zero_pairs(), blocks.zero_half_pairs()
    q_squares, k_squares = gl.zeros([CHUNK], gl.float32, ROW), gl.zeros([CHUNK], gl.float32, ROW)
    for part in range(2):
        q, k = tiles[0].index(part).load(MMA_TILE), tiles[1].index(part).load(MMA_TILE)
        g = blocks.load_summed(tiles[2].index(part))
        i, j = blocks.pair_indices()
        near = gl.where(i == j, near + blocks.block_pairs(k, q), near)
        q, k = to_float32(q), to_float32(k)
        q_squares, k_squares = q_squares + gl.sum(q * q, 1), k_squares + gl.sum(k * k, 1)
        if is_bounded(SETTINGS.gate, SETTINGS.lower_bound):
            near = _add_bounded_pairs(near, q, k, g)
        else:
            for level in gl.static_range(4):
                left, right = _operands(q, k, _block_factor(g, 1 << level), 1 << level)
                product = blocks.block_pairs(left, right)
                near = gl.where(in_level(i, j, 1 << level), near + product, near)
        left, right = _operands(q, k, _block_factor(g, 16), 16)
        thread_barrier()
        right_tile.store(right)
        thread_barrier()
        middle = blocks.add_half_pairs(middle, left, right_tile)
    return blocks.merged(near, middle), q_squares, k_squares


@gluon.jit
def _across_halves(
    tiles: Value, written_tiles: Value, right_tile: Value, outputs: Value, at: Place
) -> gl.tensor:
    """The pairs of the widest level. The decayed tiles replace q and k, and go to `outputs`."""
    pairs, j = gl.zeros([CHUNK, CHUNK], gl.float32, MMA_TILE), gl.arange(0, CHUNK, COLUMN)[None, :]
    for part in tl.range(2, disable_licm=True):
        results = tiles[0].index(part), tiles[1].index(part), written_tiles.index(part)
        g = tiles[2].index(part)
        factor = _factor(gl.where(j < 32, _triangle("lt", part), _triangle("ge", part)), g)
        left, right = _operands(_rows(results[0]), _rows(results[1]), factor, 32)
        thread_barrier()
        store_shared(right_tile, right)
        left = left_operand(left, right_tile)
        scoring = warpgroup_mma(left, transposed(right_tile), pairs, is_async=True)
        pairs, left = warpgroup_mma_wait(0, [scoring, left])

        factor, k = _factor(_triangle("ge", part), g), _rows(results[1])
        results[0].store(to_bfloat16(_rows(results[0]) * factor))
        results[1].store(to_bfloat16(k * factor))
        store_shared(results[2], k * _factor(_triangle("lt", part), g))
        for n in gl.static_range(3):
            tma_store_tile(outputs[n], results[n], at.batch, at.head, at.start, at.stop, 64 * part)
    return pairs


@gluon.jit(do_not_specialize=["length", "heads", "group"])
def _kda_prepare(
    q: Value,
    k: Value,
    gates: Gates,
    q_read: Value,
    k_read: Value,
    k_written: Value,
    vectors: gl.tensor,
    matrices: Value,
    scale: gl.float32,
    chunk_bounds: Value,
    length: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    SETTINGS: gl.constexpr,
) -> None:
    slot, head = gl.program_id(0) // heads, gl.program_id(0) % heads
    batch, start, stop = chunk_at(slot, chunk_bounds, length, CHUNK)
    at, vectors = Place(batch, head, start, stop), open_vectors(vectors, slot, head, heads, CHUNK)
    q_tiles, k_tiles, g_tiles = _halves(q.dtype), _halves(k.dtype), _halves(gl.float16)
    written_tiles, right_tile, barriers = _halves(k.dtype), allocate(k.dtype), make_barriers(1, 1)
    full = barriers.index(0)
    mbarrier.expect(full, 4 * k.block_type.nbytes)
    for n in gl.static_range(2):
        tma_load_tile(q, full, q_tiles.index(n), batch, head // group, start, stop, 64 * n)
        tma_load_tile(k, full, k_tiles.index(n), batch, head // group, start, stop, 64 * n)
    tokens = gl.arange(0, CHUNK, ROW)
    offsets, real = beta_at(at, tokens, length, heads)
    beta = gl.load(gates.beta + offsets, real, 0)
    _store_decay(g_tiles, vectors + TOTALS * CHUNK, gates, at, SETTINGS)
    mbarrier.wait(full, 0)

    tiles = q_tiles, k_tiles, g_tiles
    within, q_squares, k_squares = _within_halves(tiles, right_tile, SETTINGS)
    i, j = tokens[:, None] >> 4, gl.arange(0, CHUNK, COLUMN)[None, :] >> 4
    far = _across_halves(tiles, written_tiles, right_tile, (q_read, k_read, k_written), at)
    pairs = gl.where((i ^ j) & 2 == 0, blocks.repeated(within), far)
    tma.store_wait(0)
    q_tiles._keep_alive()
    k_tiles._keep_alive()
    written_tiles._keep_alive()
    thread_barrier()

    rq, rk, beta = gl.rsqrt(q_squares + 1e-6), gl.rsqrt(k_squares + 1e-6), strength(beta, SETTINGS)
    store_factors(vectors, tokens, rq, rk, beta, scale)
    write = rk * beta
    query_columns = gl.convert_layout(rq * scale, COLUMN)[None, :]
    write_columns = gl.convert_layout(write, COLUMN)[None, :]
    score_tile, inverse_tile = allocate(k.dtype), allocate(k.dtype)
    scores = (pairs * write[:, None] * query_columns).to(k.dtype)
    store_shared(transposed(score_tile), masked(scores, "le"))
    tma_store_tile(matrices, score_tile, slot, head, CHUNK, 2 * CHUNK, 0)
    inverse = invert(pairs * -rk[:, None] * write_columns, workspace())
    store_shared(inverse_tile, dither_rows(inverse, tokens, k.dtype))
    tma_store_tile(matrices, inverse_tile, slot, head, 0, 2 * CHUNK, 0)
    tma.store_wait(0)
    score_tile._keep_alive()
    inverse_tile._keep_alive()
    barriers._keep_alive()


def prepare(x: Operands) -> None:
    tiles = {"q": x.q, "k": x.k, "matrices": x.matrices}
    tiles |= {name: getattr(x.saved, name) for name in ("q_read", "k_read", "k_written")}
    launch(
        _kda_prepare,
        (x.chunks.slots * x.heads,),
        **{name: tma_descriptor(tensor, 64, 64) for name, tensor in tiles.items()},
        **x.chunk_arguments,
        num_warps=4,
        maxnreg=168,
    )
