"""`_kernels.prepare` for the scans that compute their own scores: T, and the chunk's kind."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma_wait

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
    wgmma_async,
)
from ops_common._kernels.launcher import launch
from ops_common._kernels.tile import LOG2E, Value, to_float32
from ops_common._linear._kernels.chunks import chunk_at
from ops_common._linear._kernels.hopper.mma_tile import COLUMN, MMA_TILE, ROW, allocate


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
    DECAY: gl.constexpr,
) -> None:
    item = gl.program_id(0)
    barriers = make_barriers(1, 1)
    head, full = item % heads, barriers.index(0)
    batch, start, stop = chunk_at(item // heads, chunk_bounds, length, CHUNK)
    w_tile, a_tile, b_tile = allocate(w.dtype), allocate(a.dtype), allocate(b.dtype)
    mbarrier.expect(full, 3 * w.block_type.nbytes)
    tma_load_tile(w, full, w_tile, batch, head, start, stop)
    tma_load_tile(a, full, a_tile, batch, head, start, stop)
    tma_load_tile(b, full, b_tile, batch, head, start, stop)
    mbarrier.wait(full, 0)

    first = gl.arange(0, CHUNK, ROW) == 0
    i, j = gl.arange(0, CHUNK, ROW)[:, None], gl.arange(0, CHUNK, COLUMN)[None, :]
    # Sums start at the second token. The first row's would be empty, so it takes the total.
    share = gl.where(j == 0, 1.0, 0.0) - gl.where(i == 0, 1.0, 0.0)
    g, sums = decay_sums(w_tile, stop - start, (share,), "ge", DECAY, w_tile)
    sums = sums[0]
    row = totals + item.to(gl.int64) * key + j + 0 * i
    gl.store(row, sums, mask=(i == 0) & (j < key))
    readers, writers = to_float32(a_tile.load(MMA_TILE)), to_float32(b_tile.load(MMA_TILE))
    half_total = largest(sums) * (32.0 / gl.maximum(stop - start, 1))
    sizes = gl.maximum(
        gl.where(first, gl.maximum(half_total, largest(g) * (MILD / MILD_FIRST)), 0.0),
        gl.maximum(largest(readers), largest(writers)) * (MILD / LARGEST_ENTRY),
    )
    sums = sums * gl.where(i == 0, 0.0, LOG2E) + headroom(CHUNK)
    left = left_operand(readers * gl.exp2(sums - g * LOG2E), b_tile)
    store_shared(b_tile, writers * gl.exp2(-sums))
    pairs, left = warpgroup_mma_wait(0, [wgmma_async(left, transposed(b_tile)), left])
    b_tile._keep_alive()

    is_hard = gl.max(sizes, 0) > MILD
    if not is_hard:
        is_hard = store_inverse(pairs, inverses, a_tile, Tokens(batch, head, start, stop))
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
        DECAY=x.p.decay,
        num_warps=4,
        maxnreg=128,
    )
