"""`_kernels.prepare` for the scans that compute their own scores: T, and the chunk's kind."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from dplr_ops._kernels.decay import MILD, MILD_FIRST, headroom
from dplr_ops._kernels.hopper.decay import decay_sums
from dplr_ops._kernels.hopper.inverse import largest, store_inverse
from dplr_ops._kernels.inverse import LARGEST_ENTRY, chunk_kind
from dplr_ops._kernels.operands import Operands
from ops_common._kernels.hopper import ROWS as CHUNK
from ops_common._kernels.hopper import (
    Tokens,
    left_operand,
    make_barriers,
    store_shared,
    tma_descriptor,
    tma_load_tile,
    transposed,
)
from ops_common._kernels.launcher import launch
from ops_common._kernels.tile import LOG2E, Value, to_float32
from ops_common._linear._kernels.chunks import chunk_at
from ops_common._linear._kernels.hopper.mma_tile import COLUMN, MMA_TILE, ROW, allocate


@gluon.jit
def _decay(
    tiles: Value, totals: gl.tensor, channels: gl.tensor, tokens: gl.tensor, DECAY: gl.constexpr
) -> Value:
    """For 64 channels, write the totals and leave b̃ in its tile.

    Return ã, and for each row a size that is above `MILD` if the chunk is hard.
    """
    w, a, b = tiles
    first = gl.arange(0, CHUNK, ROW) == 0
    i, j = gl.arange(0, CHUNK, ROW)[:, None], gl.arange(0, CHUNK, COLUMN)[None, :]
    # Sums start at the second token. The first row's would be empty, so it takes the total.
    share = gl.where(j == 0, 1.0, 0.0) - gl.where(i == 0, 1.0, 0.0)
    g, sums = decay_sums(w, tokens, (share,), "ge", DECAY, w)
    sums = sums[0]
    gl.store(totals + j + 0 * i, sums, mask=(i == 0) & (j < channels))
    readers, writers = to_float32(a.load(MMA_TILE)), to_float32(b.load(MMA_TILE))
    half_total = largest(sums) * (32.0 / gl.maximum(tokens, 1))
    sizes = gl.maximum(
        gl.where(first, gl.maximum(half_total, largest(g) * (MILD / MILD_FIRST)), 0.0),
        gl.maximum(largest(readers), largest(writers)) * (MILD / LARGEST_ENTRY),
    )
    sums = sums * gl.where(i == 0, 0.0, LOG2E) + headroom(CHUNK)
    left = left_operand(readers * gl.exp2(sums - g * LOG2E), b)
    store_shared(b, writers * gl.exp2(-sums))
    return left, sizes


@gluon.jit(do_not_specialize=["length", "heads", "key"])
def _dplr_prepare(
    w: Value,
    a: Value,
    b: Value,
    inverses: Value,
    totals: gl.tensor,
    hard: gl.tensor,
    chunk_bounds: Value,
    length: gl.tensor,
    heads: gl.tensor,
    key: gl.tensor,
    HALVES: gl.constexpr,
    DECAY: gl.constexpr,
) -> None:
    item = gl.program_id(0)
    barriers, head = make_barriers(HALVES, 1), item % heads
    batch, start, stop = chunk_at(item // heads, chunk_bounds, length, CHUNK)
    tiles: Value = ()
    for half in gl.static_range(HALVES):
        own, full = (allocate(w.dtype), allocate(a.dtype), allocate(b.dtype)), barriers.index(half)
        mbarrier.expect(full, 3 * w.block_type.nbytes)
        for i in gl.static_range(3):
            tma_load_tile((w, a, b)[i], full, own[i], batch, head, start, stop, half * CHUNK)
        tiles += (own,)

    pairs = gl.zeros([CHUNK, CHUNK], gl.float32, MMA_TILE)
    sizes = gl.zeros([CHUNK], gl.float32, ROW)
    for half in gl.static_range(HALVES):
        mbarrier.wait(barriers.index(half), 0)
        row = totals + item.to(gl.int64) * key + half * CHUNK
        left, size = _decay(tiles[half], row, key - half * CHUNK, stop - start, DECAY)
        adding = warpgroup_mma(
            left, transposed(tiles[half][2]), pairs, use_acc=half > 0, is_async=True
        )
        pairs, left = warpgroup_mma_wait(0, [adding, left])
        sizes = gl.maximum(sizes, size)
        tiles[half][2]._keep_alive()

    is_hard = gl.max(sizes, 0) > MILD
    if not is_hard:
        is_hard = store_inverse(pairs, inverses, tiles[-1][1], Tokens(batch, head, start, stop))
    gl.store(hard + item, chunk_kind(is_hard, stop - start))
    barriers._keep_alive()


def prepare(x: Operands) -> None:
    launch(
        _dplr_prepare,
        (x.items,),
        *(tma_descriptor(t, 64, 64) for t in (x.w, x.a, x.b, x.saved.inverses)),
        x.saved.totals,
        x.saved.hard,
        x.chunks.chunk_bounds,
        x.chunks.length,
        x.heads,
        x.key,
        HALVES=x.width // 64,
        DECAY=x.p.decay,
        num_warps=4,
        maxnreg=128,
    )
