"""`_kernels.prepare` for the scans that compute their own scores: T, and the verdict."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma_wait

from dplr_ops._kernels.decay import MILD
from dplr_ops._kernels.hopper.decay import decay_sums
from dplr_ops._kernels.hopper.inverse import largest, store_inverse
from dplr_ops._kernels.inverse import LARGEST_ENTRY
from dplr_ops._kernels.operands import Operands
from ops_common._gluon import ROWS as CHUNK
from ops_common._gluon import (
    copy_in,
    left_operand,
    make_barriers,
    multiply,
    publish,
    source,
    turned,
)
from ops_common._launcher import launch
from ops_common._recurrence.chunks import chunk_at
from ops_common._recurrence.hopper.squares import COLUMN, ROW, SQUARE, allocate, constant
from ops_common._tile import LOG2E, Value


@gluon.jit(do_not_specialize=["length", "heads", "key"])
def _dplr_prepare(
    w: Value,
    a: Value,
    b: Value,
    inverses: Value,
    totals: gl.tensor,
    hard: gl.tensor,
    table: Value,
    length: gl.tensor,
    heads: gl.tensor,
    key: gl.tensor,
    DECAY: gl.constexpr,
) -> None:
    item = gl.program_id(0)
    head, full = item % heads, make_barriers(1, 1).index(0)
    batch, start, stop = chunk_at(item // heads, table, length, CHUNK)
    w_tile, a_tile, b_tile = allocate(w.dtype), allocate(a.dtype), allocate(b.dtype)
    mbarrier.expect(full, 3 * w.block_type.nbytes)
    copy_in(w, full, w_tile, batch, head, start, stop)
    copy_in(a, full, a_tile, batch, head, start, stop)
    copy_in(b, full, b_tile, batch, head, start, stop)
    mbarrier.wait(full, 0)

    g, sums = decay_sums(w_tile, stop - start, gl.to_tensor(0.5), (constant("ge", 1.0),), DECAY)
    sums = sums[0]
    i, j = gl.arange(0, CHUNK, ROW)[:, None], gl.arange(0, CHUNK, COLUMN)[None, :]
    row = totals + item.to(gl.int64) * key + j + 0 * i
    gl.store(row, 2 * sums, mask=(i == CHUNK - 1) & (j < key))
    readers, writers = a_tile.load(SQUARE).to(gl.float32), b_tile.load(SQUARE).to(gl.float32)
    sizes = gl.maximum(
        largest(sums) * (64.0 / gl.maximum(stop - start, 1)),
        gl.maximum(largest(readers), largest(writers)) * (MILD / LARGEST_ENTRY),
    )
    sums *= LOG2E
    left = left_operand(readers * gl.exp2(sums - g * LOG2E), b_tile)
    publish(b_tile, writers * gl.exp2(-sums))
    pairs, left = warpgroup_mma_wait(0, [multiply(left, turned(b_tile)), left])
    b_tile._keep_alive()

    is_hard = (gl.max(sizes, 0) > MILD) | ((start < stop) & (stop - start <= 4))
    if not is_hard:
        is_hard = store_inverse(pairs, inverses, a_tile, (batch, head, start, stop))
    gl.store(hard + item, is_hard)


def prepare(x: Operands) -> None:
    launch(
        _dplr_prepare,
        (x.items,),
        *(source(t, 64, 64) for t in (x.w, x.a, x.b, x.kept.inverses)),
        x.kept.totals,
        x.kept.hard,
        x.chunks.table,
        x.chunks.length,
        x.heads,
        x.key,
        DECAY=x.shared["DECAY"],
        num_warps=4,
        maxnreg=128,
    )
