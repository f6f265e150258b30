"""T for unit keys: in `forward`, and in a kernel of its own for a split sequence's first pass.

A first pass waits for its slowest head, and the shared scan takes a chunk sooner than `forward`
does. So T is computed beforehand, but only for the chunks that the pass will not skip.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma_wait

from ops_common._kernels.hopper import (
    allocate_tiles,
    make_barriers,
    pinned,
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
from ops_common._linear._kernels import segments
from ops_common._linear._kernels.gated.hopper.vectors import (
    BYTES,
    K,
    allocate_vectors,
    chunks_to_scan,
    copy_vectors,
    last_sum,
    pair_decays,
    read_vector,
    share_vector,
    vector_descriptor,
    write_vector,
)
from ops_common._linear._kernels.gated.vectors import (
    BETA,
    KEY_NORM,
    KEY_READ,
    KEY_WRITE,
    G,
    open_vectors,
)
from ops_common._linear._kernels.hopper.mma_tile import COLUMN, ROW, allocate, diagonal
from ops_common._linear._kernels.hopper.solve_tril import invert, workspace
from ops_common._linear._kernels.segments import Packing, segment_at
from ops_common._linear._kernels.solve_tril import dither_rows
from wy_ops._kernels.operands import Operands

# The programs that share a head's segment.
_STRIPES = gl.constexpr(8)


@gluon.jit
def inverse_of(k: Value, vectors: Value, stage: gl.tensor, saved: Value, scratch: Value) -> Value:
    """A chunk's T. The vectors that have rk in them go to `vectors`, and to `saved` if given.

    All of this warpgroup's TMA stores but the last have then read their tiles.
    """
    scoring = wgmma_async(k, transposed(k))
    sums, beta = read_vector(vectors, stage, G, ROW), read_vector(vectors, stage, BETA, ROW)
    gamma, rho = gl.exp2(sums), gl.exp2(last_sum(vectors, stage) - sums)
    decay = pinned(pair_decays(vectors, stage, sums))
    gram = warpgroup_mma_wait(0, [scoring])
    rk = gl.rsqrt(diagonal(gram) + 1e-6)
    share_vector(vectors, stage, KEY_NORM, rk)
    share_vector(vectors, stage, KEY_READ, gamma * rk)
    share_vector(vectors, stage, KEY_WRITE, rho * rk)
    if saved is not None:
        write_vector(saved, KEY_NORM, rk)
        write_vector(saved, KEY_READ, gamma * rk)
        write_vector(saved, KEY_WRITE, rho * rk)
        tma.store_wait(1)
    lower = gram * decay * (-beta * rk)[:, None]
    thread_barrier()
    lower *= read_vector(vectors, stage, KEY_NORM, COLUMN)[None, :]
    return dither_rows(invert(lower, scratch), gl.arange(0, 64, ROW), k.dtype)


@gluon.jit(do_not_specialize=[*segments.SIZES, "group"])
def _wy_inverses(
    k: Value,
    vector_rows: Value,
    matrices: Value,
    vectors: gl.tensor,
    packing: Packing,
    length: gl.tensor,
    sequences: gl.tensor,
    span: gl.tensor,
    max_unsplit: gl.tensor,
    splits: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    CHUNK: gl.constexpr,
) -> None:
    stripe, item = gl.program_id(0) % _STRIPES, gl.program_id(0) // _STRIPES
    segment = segment_at(
        item // heads, packing, length, sequences, span, max_unsplit, splits, CHUNK, True
    )
    if ~segment.exists:
        return
    head, chunks = item % heads, gl.cdiv(segment.stop - segment.start, CHUNK)
    count = chunks_to_scan(vectors, segment, head, heads, chunks, REVERSE=False)
    keys, gates, full = (
        allocate_tiles(k.dtype, 1, CHUNK, K),
        allocate_vectors(1),
        make_barriers(1, 1),
    )
    scratch, tile, stage = workspace(), allocate(k.dtype), gl.to_tensor(0)
    for step in tl.range(stripe, count, _STRIPES, disable_licm=True):
        slot, start = segment.slot + chunks - 1 - step, segment.start + (chunks - 1 - step) * CHUNK
        mbarrier.expect(full.index(0), k.block_type.nbytes + BYTES)
        tma_load_tile(
            k, full.index(0), keys.index(0), segment.batch, head // group, start, segment.stop
        )
        copy_vectors(vector_rows, full.index(0), gates.index(0), slot * heads + head)
        mbarrier.wait(full.index(0), step // _STRIPES & 1)
        tma.store_wait(0)
        own = open_vectors(vectors, slot, head, heads, CHUNK)
        store_shared(tile, inverse_of(keys.index(0), gates, stage, own, scratch))
        tma_store_tile(matrices, tile, slot, head, 0, 2 * CHUNK, 0)
    tma.store_wait(0)
    tile._keep_alive()
    full._keep_alive()


def invert_for_first_pass(x: Operands) -> None:
    launch(
        _wy_inverses,
        (x.splits.first_pass_segments * x.heads * _STRIPES.value,),
        tma_descriptor(x.k, 64, 128),
        vector_descriptor(x.vectors),
        tma_descriptor(x.matrices, 64, 64),
        x.vectors,
        group=x.group,
        **x.segment_arguments,
        num_warps=4,
        maxnreg=128,
    )
