"""`_kernels.prepare` for unit keys. A program takes a chunk of a key head's value heads."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma_wait

from ops_common._kernels.hopper import (
    TILE,
    make_barriers,
    store_shared,
    tma_descriptor,
    tma_load_tile,
    tma_store_tile,
    transposed,
    wgmma_async,
)
from ops_common._kernels.launcher import launch
from ops_common._kernels.releases import thread_barrier
from ops_common._kernels.tile import Value
from ops_common._linear._kernels.chunks import chunk_at
from ops_common._linear._kernels.gated.hopper.vectors import (
    BYTES,
    CHUNK,
    K,
    allocate_vectors,
    copy_vectors,
    last_sum,
    read_vector,
    vector_descriptor,
    write_vector,
)
from ops_common._linear._kernels.gated.vectors import (
    BETA,
    KEY_NORM,
    KEY_READ,
    KEY_WRITE,
    QUERY_NORM,
    QUERY_READ,
    G,
    open_vectors,
)
from ops_common._linear._kernels.hopper.mma_tile import COLUMN, ROW, allocate, diagonal, masked
from ops_common._linear._kernels.hopper.solve_tril import invert, workspace
from ops_common._linear._kernels.solve_tril import dither_rows
from wy_ops._kernels.operands import Operands


@gluon.jit
def _request_vectors(rows: Value, gates: Value, full: Value, member: Value, first: Value) -> None:
    mbarrier.expect(full.index(member & 1), BYTES)
    copy_vectors(rows, full.index(member & 1), gates.index(member & 1), first + member)


@gluon.jit
def _pairs(q: Value, k: Value, scale: gl.tensor, L2NORM: gl.constexpr) -> Value:
    """scale QKᵀ and KKᵀ, of unit rows, and then scale rq and rk."""
    scores, gram, own = warpgroup_mma_wait(
        0,
        [
            wgmma_async(q, transposed(k)),
            wgmma_async(k, transposed(k)),
            wgmma_async(q, transposed(q)),
        ],
    )
    rq, rk = gl.full([CHUNK], scale, gl.float32, ROW), gl.full([CHUNK], 1.0, gl.float32, ROW)
    if L2NORM:
        rq, rk = rq * gl.rsqrt(diagonal(own) + 1e-6), gl.rsqrt(diagonal(gram) + 1e-6)
    across = gl.convert_layout(rk, COLUMN)[None, :]
    return scores * across * rq[:, None], gram * across, rq, rk


@gluon.jit(do_not_specialize=["length", "heads", "group"])
def _wy_prepare(
    q: Value,
    k: Value,
    matrices: Value,
    vector_rows: Value,
    vectors: gl.tensor,
    scale: gl.float32,
    chunk_bounds: Value,
    length: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    L2NORM: gl.constexpr,
) -> None:
    first = gl.program_id(0) * group
    slot, key_head = first // heads, first % heads // group
    batch, start, stop = chunk_at(slot, chunk_bounds, length, CHUNK)
    tiles = gl.allocate_shared_memory(k.dtype, [2, CHUNK, K], TILE)
    gates, full = allocate_vectors(2), make_barriers(3, 1)
    mbarrier.expect(full.index(2), 2 * k.block_type.nbytes)
    tma_load_tile(q, full.index(2), tiles.index(0), batch, key_head, start, stop)
    tma_load_tile(k, full.index(2), tiles.index(1), batch, key_head, start, stop)
    _request_vectors(vector_rows, gates, full, 0, first)
    mbarrier.wait(full.index(2), 0)
    scores, gram, rq, rk = _pairs(tiles.index(0), tiles.index(1), scale, L2NORM)
    tiles._keep_alive()
    thread_barrier()

    scratch, score_tile, inverse_tile = workspace(), allocate(k.dtype), allocate(k.dtype)
    for member in range(group):
        head, stage = key_head * group + member, member & 1
        if member + 1 < group:
            _request_vectors(vector_rows, gates, full, member + 1, first)
        mbarrier.wait(full.index(stage), member >> 1 & 1)
        sums, beta = read_vector(gates, stage, G, ROW), read_vector(gates, stage, BETA, ROW)
        own = open_vectors(vectors, slot, head, heads, CHUNK)
        write_vector(own, QUERY_NORM, rq)
        write_vector(own, KEY_NORM, rk)
        write_vector(own, KEY_READ, gl.exp2(sums) * rk)
        write_vector(own, QUERY_READ, gl.exp2(sums) * rq)
        write_vector(own, KEY_WRITE, gl.exp2(last_sum(gates, stage) - sums) * rk)

        decay = gl.exp2(sums[:, None] - read_vector(gates, stage, G, COLUMN)[None, :])
        store_shared(score_tile, masked((scores * decay).to(k.dtype), "ge"))
        tma_store_tile(matrices, score_tile, slot, head, CHUNK, 2 * CHUNK, 0)
        inverse = invert(gram * decay * (-beta * rk)[:, None], scratch)
        tma.store_wait(0)
        thread_barrier()
        store_shared(inverse_tile, dither_rows(inverse, gl.arange(0, CHUNK, ROW), k.dtype))
        tma_store_tile(matrices, inverse_tile, slot, head, 0, 2 * CHUNK, 0)
    tma.store_wait(0)


def prepare(x: Operands) -> None:
    launch(
        _wy_prepare,
        (x.chunks.slots * x.k.shape[1],),
        tma_descriptor(x.q, 64, 128),
        tma_descriptor(x.k, 64, 128),
        tma_descriptor(x.matrices, 64, 64),
        vector_descriptor(x.vectors),
        x.vectors,
        x.p.scale,
        x.chunks.chunk_bounds,
        x.chunks.length,
        x.heads,
        x.group,
        L2NORM=x.l2norm,
        num_warps=4,
        maxnreg=168,
    )
