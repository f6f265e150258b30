"""`_kernels.levels` in TF32, with one product for each level.

A level has 32 tokens that read and 32 that write. So the readers' q' and a make one operand, the
writers' k and b make the other, and their product has that level's pairs of all four matrices.

The matrices have dense rows, and their 16×16 blocks above the diagonal are not written.

The levels go from the shortest blocks up. Between two levels, the later half of each block takes
the earlier half's total decay into its q' and a, and the earlier half the later's into its k and b.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from dplr_ops._kernels.float16.hopper.inverse import invert_in_place
from dplr_ops._kernels.float16.hopper.runs import (
    SUBCHUNK,
    SUBCHUNKS,
    UNSWIZZLED,
    as_run,
    load_row,
    load_runs,
    stack,
    subchunk_index,
)
from dplr_ops._kernels.float16.hopper.tf32 import (
    SM_COUNT,
    WIDE_TILE,
    coalesced,
    load_rows,
    prefetch_rows,
    product_layout,
)
from dplr_ops._kernels.hopper.decay import log_decay
from dplr_ops._kernels.inverse import HARD_CHUNK
from dplr_ops._kernels.operands import Factors, Operands
from ops_common._kernels.hopper import ROWS, pinned, store_shared, transposed
from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import pointer_operand
from ops_common._kernels.releases import thread_barrier
from ops_common._kernels.tile import Value, exp, open_rows, to_tf32
from ops_common._linear._kernels.chunks import chunk_at

# A swizzled row holds this many float32 channels.
_PART = gl.constexpr(32)


@gluon.jit
def _start_level(operands: gl.tensor, tile: Value) -> Value:
    """`operands` is `[writers or readers, row, channel]`."""
    PARTS: gl.constexpr = operands.shape[2] // _PART
    # With an address that it knows, ptxas keeps every level's descriptors and spills.
    tile = tile.index(pinned(gl.to_tensor(0)))
    parts = to_tf32(operands).reshape([2 * ROWS, PARTS, _PART]).permute([1, 0, 2])
    store_shared(tile, parts.reshape(tile.shape))
    total = gl.zeros([ROWS, ROWS], gl.float32, product_layout(ROWS, ROWS, gl.num_warps()))
    for part in gl.static_range(PARTS):
        writers, readers = (
            tile.slice(2 * part * ROWS, ROWS),
            tile.slice((2 * part + 1) * ROWS, ROWS),
        )
        total = warpgroup_mma(readers, transposed(writers), total, use_acc=part > 0, is_async=True)
    return total


@gluon.jit
def _finish_level(product: Value, targets: Value, tokens: gl.tensor, HALF: gl.constexpr) -> None:
    """Write the pairs of blocks of twice `HALF`. Rows take turns between two factors in eights."""
    product = warpgroup_mma_wait(0, [product]).reshape([4, 2, 8, 4, 2, 8])
    early, late = gl.split(product.permute([0, 2, 3, 5, 4, 1]).reshape([32, 32, 2, 2]))
    matrices = gl.split(early) + gl.split(late)
    LAYOUT: gl.constexpr = matrices[0].type.layout
    reader = gl.arange(0, 32, gl.SliceLayout(1, LAYOUT))[:, None]
    writer = gl.arange(0, 32, gl.SliceLayout(0, LAYOUT))[None, :]
    i, j = reader + (reader // HALF + 1) * HALF, writer + writer // HALF * HALF
    own = (reader // HALF == writer // HALF) & (i < tokens)
    for n in gl.static_range(len(targets)):
        gl.store(targets[n] + (i * ROWS + j), to_tf32(matrices[n]), own)


@gluon.jit
def _one_half(run: Value, HALF: gl.constexpr, LATER: gl.constexpr) -> Value:
    tokens: Value = ()
    for first in gl.static_range(LATER * HALF, SUBCHUNK, 2 * HALF):
        tokens += run[first : first + HALF]
    return tokens


@gluon.jit
def _within_subchunks(x: Factors, HALF: gl.constexpr) -> gl.tensor:
    """A level's operands."""
    writers = _one_half(x.k, HALF, False) + _one_half(x.b, HALF, False)
    rows = stack(writers + _one_half(x.q, HALF, True) + _one_half(x.a, HALF, True))
    rows = rows.reshape([SUBCHUNKS, rows.shape[1], 2, SUBCHUNK]).permute([2, 0, 3, 1])
    return rows.reshape([2, ROWS, rows.shape[3]])


@gluon.jit
def _between_subchunks(x: Factors, later: gl.tensor, factor: Value) -> gl.tensor:
    """`[subchunk, row, channel]` of a level's operands."""
    rows: Value = ()
    for first in gl.static_range(0, SUBCHUNK, 8):
        reading, writing = (
            x.q[first : first + 8] + x.a[first : first + 8],
            x.k[first : first + 8] + x.b[first : first + 8],
        )
        for i in gl.static_range(SUBCHUNK):
            rows += (gl.where(later, reading[i], writing[i]) * factor,)
    return stack(rows).permute([0, 2, 1])


@gluon.jit
def _decay_half(run: Value, totals: Value, HALF: gl.constexpr, LATER: gl.constexpr) -> Value:
    decayed: Value = ()
    for i in gl.static_range(SUBCHUNK):
        decayed += (run[i] * totals[i // HALF ^ 1] if i // HALF % 2 == LATER else run[i],)
    return decayed


@gluon.jit
def _doubled(x: Factors, HALF: gl.constexpr) -> Factors:
    """The next level's factors. `x.w` has the total decay of each `HALF` tokens."""
    totals: Value = ()
    for i in gl.static_range(0, len(x.w), 2):
        totals += (x.w[i] * x.w[i + 1],)
    q, a = _decay_half(x.q, x.w, HALF, True), _decay_half(x.a, x.w, HALF, True)
    k, b = _decay_half(x.k, x.w, HALF, False), _decay_half(x.b, x.w, HALF, False)
    return Factors(q, k, a, b, totals)


@gluon.jit
def _write_diagonals(loaded: Value, scale: gl.tensor, targets: Value, tokens: gl.tensor) -> None:
    """Clear the matrices' diagonal blocks, and write each token's scores with itself."""
    LAYOUT: gl.constexpr = coalesced(SUBCHUNK, 4, gl.num_warps())
    i = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    j = i // SUBCHUNK * SUBCHUNK + gl.arange(0, SUBCHUNK, gl.SliceLayout(0, LAYOUT))[None, :]
    for n in gl.static_range(len(targets)):
        gl.store(targets[n] + (i * ROWS + j), 0.0, i < tokens)
    thread_barrier()
    for n in gl.static_range(2):
        own = gl.sum(loaded[0].to(gl.float32) * loaded[1 + 2 * n], 1) * scale
        token = gl.arange(0, ROWS, own.type.layout)
        gl.store(targets[n] + token * (ROWS + 1), to_tf32(own), token < tokens)


@gluon.jit(do_not_specialize=["length", "heads"])
def _dplr_scores(
    factors: Factors,
    matrices: Value,
    totals: Value,
    hard: gl.tensor,
    scale: gl.float32,
    chunk_bounds: Value,
    length: gl.tensor,
    heads: gl.tensor,
    K: gl.constexpr,
    DECAY: gl.constexpr,
) -> None:
    slot, head = gl.program_id(0) // heads, gl.program_id(0) % heads
    batch, start, stop = chunk_at(slot, chunk_bounds, length, ROWS)
    loaded: Value = ()
    for i in gl.static_range(len(factors)):
        loaded += (load_rows(open_rows(factors[i], batch, head), start, stop, 0, K, 8),)
    ahead = gl.minimum(gl.program_id(0) + SM_COUNT * 128 // K, gl.num_programs(0) - 1)
    next_batch, next_start, next_stop = chunk_at(ahead // heads, chunk_bounds, length, ROWS)
    prefetch_rows(factors, next_batch, ahead % heads, next_start, next_stop, 0, K)
    tokens = stop - start
    targets: Value = ()
    for i in gl.static_range(len(matrices)):
        targets += (open_rows(matrices[i], batch, head).base + start.to(gl.int64) * ROWS,)
    _write_diagonals(loaded, scale, targets, tokens)
    # Levels take turns between two tiles. The second takes the memory of the factors' tiles.
    SHAPE: gl.constexpr = [1, 2 * ROWS * K // _PART, _PART]
    even = gl.allocate_shared_memory(gl.float32, SHAPE, WIDE_TILE)
    even._keep_alive()
    tiles: Value = ()
    for i in gl.static_range(len(factors)):
        tiles += (gl.allocate_shared_memory(loaded[i].dtype, [ROWS, K], UNSWIZZLED, loaded[i]),)
    g = log_decay(load_runs(tiles[4]), tokens, DECAY)
    sums = gl.sum(g.reshape([SUBCHUNKS, SUBCHUNK, K]), 1)
    sums = gl.allocate_shared_memory(gl.float32, [SUBCHUNKS, K], UNSWIZZLED, sums)
    x = Factors(
        as_run(load_runs(tiles[0]) * scale * exp(g)),
        as_run(load_runs(tiles[1])),
        as_run(load_runs(tiles[2])),
        as_run(load_runs(tiles[3])),
        as_run(exp(g)),
    )

    odd = gl.allocate_shared_memory(gl.float32, SHAPE, WIDE_TILE)
    for level in gl.static_range(4):
        product = _start_level(_within_subchunks(x, 1 << level), odd if level % 2 else even)
        x = _doubled(x, 1 << level)
        _finish_level(product, targets, tokens, 1 << level)
    own = subchunk_index()
    rows = _between_subchunks(x, own % 2 == 1, 1.0).reshape([2, 2, 2 * SUBCHUNK, K])
    product = _start_level(rows.permute([1, 0, 2, 3]).reshape([2, ROWS, K]), even)
    second, third = load_row(sums, 1), load_row(sums, 2)
    inner = exp(gl.where(own == 0, second, gl.where(own == 3, third, 0.0)))
    rows = _between_subchunks(x, own >= 2, inner).reshape([2, ROWS, K])
    _finish_level(product, targets, tokens, SUBCHUNK)
    product = _start_level(rows, odd)
    if totals is not None:
        total = load_row(sums, 0) + second + third + load_row(sums, 3)
        row = open_rows(totals, slot, head)
        columns = gl.arange(0, K, gl.SliceLayout(0, total.type.layout))[None, :]
        gl.store(row.base + columns, total, columns < row.width)
        gl.store(hard + gl.program_id(0), HARD_CHUNK)
    _finish_level(product, targets, tokens, 2 * SUBCHUNK)
    even._keep_alive()
    odd._keep_alive()


def matrices(x: Operands, forward: bool) -> None:
    """Write Aqk, Aqb and Aak. The backward's hold the scale.

    The forward also writes T and each chunk's total decay, and marks every chunk as hard, for a
    backward on the plain kernels.
    """
    targets = [*x.scores, x.saved.inverses] if forward else x.scores
    launch(
        _dplr_scores,
        (x.items,),
        Factors(*(pointer_operand(getattr(x, name)) for name in Factors._fields)),
        tuple(map(pointer_operand, targets)),
        pointer_operand(x.saved.totals) if forward else None,
        x.saved.hard,
        1.0 if forward else x.p.scale,
        x.chunks.chunk_bounds,
        x.chunks.length,
        x.heads,
        K=x.width,
        DECAY=x.p.decay,
        num_warps=x.width // 8,
        maxnreg=128,
    )
    if forward:
        invert_in_place(x)
