"""`_kernels.levels` for up to 64 channels.

The levels within 16 tokens take `mma.sync`.
Chunks whose inverse is `BEYOND_FLOAT16` are left to the plain kernel.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma_wait

from dplr_ops._kernels.hopper.decay import log_decay, store_parts
from dplr_ops._kernels.hopper.inverse import largest, store_inverse
from dplr_ops._kernels.hopper.subchunk_decay import (
    LEVELS,
    decayed_factors,
    orient,
    pair_levels,
)
from dplr_ops._kernels.inverse import BEYOND_FLOAT16, LARGEST_ENTRY, least_hard
from dplr_ops._kernels.operands import Operands
from dplr_ops._kernels.subchunk_decay import ones_where, own_items
from ops_common._kernels.hopper import ROWS as CHUNK
from ops_common._kernels.hopper import (
    Tokens,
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
from ops_common._kernels.tile import Value, exp, to_bfloat16
from ops_common._linear._kernels.chunks import chunk_at
from ops_common._linear._kernels.hopper.blocks import (
    block_diagonal,
    block_pairs,
    pair_indices,
    zero_pairs,
)
from ops_common._linear._kernels.hopper.mma_tile import MMA_TILE, allocate, constant, masked

# These levels pair the tokens of different warps.
_UPPER_LEVELS = gl.constexpr(2)


@gluon.jit
def _with_diagonal(x: gl.tensor, own: gl.tensor) -> gl.tensor:
    return masked(x, "gt") + constant("eq", 1.0) * own.to(gl.bfloat16)[:, None]


@gluon.jit
def _scores(tiles: Value, scale: gl.tensor, tokens: gl.tensor, DECAY: gl.constexpr) -> Value:
    """Leave Aqk, Aqb and Aak in the first three tiles. Return Aab, and `entry_sizes`' peak."""
    w, q, k, a, b = tiles
    low, P, R = allocate(gl.bfloat16), allocate(gl.bfloat16), allocate(gl.bfloat16)
    g, scaled = log_decay(w.load(MMA_TILE), tokens, DECAY), q.load(MMA_TILE) * scale
    own_k, own_b = gl.sum(scaled * k.load(MMA_TILE), 1), gl.sum(scaled * b.load(MMA_TILE), 1)
    size = gl.maximum(largest(a.load(MMA_TILE)), largest(b.load(MMA_TILE)))
    q.store((scaled * exp(g.to(gl.float32))).to(gl.bfloat16))
    parts, inward = store_parts(g, (w, low)), pair_levels()
    Aqk = gl.zeros([CHUNK, CHUNK], gl.bfloat16, MMA_TILE)
    mixed, Aab = Aqk, Aqk.to(gl.float16)
    for level in tl.range(1, _UPPER_LEVELS + 1, disable_licm=True):
        inward = orient(inward, level)
        p, r, _ = decayed_factors((q, k, a, b), parts, inward, level, gl.float32)
        P.store(p)
        store_shared(R, r)
        products = warpgroup_mma_wait(
            0, [wgmma_async(P, transposed(P)), wgmma_async(P, transposed(R))]
        )
        pairs = ones_where(inward, "eq", level)
        Aqk += pairs * to_bfloat16(products[0])
        mixed += pairs * to_bfloat16(products[1])
        # The same ones in float16.
        pairs = gl.inline_asm_elementwise(
            "and.b32 $0, $1, 0x3C003C00;", "=r,r", [pairs], gl.float16, True, 2
        )
        Aab += pairs * warpgroup_mma_wait(0, [wgmma_async(R, transposed(R))]).to(gl.float16)
        thread_barrier()

    i, j = pair_indices()
    PP, PR, RR = zero_pairs(), zero_pairs(), zero_pairs()
    for level in tl.range(_UPPER_LEVELS + 1, LEVELS + 1, disable_licm=True):
        inward, own = orient(inward, level), (i ^ j) >> LEVELS - level == 1
        p, r, _ = decayed_factors((q, k, a, b), parts, inward, level, gl.float32)
        PP = gl.where(own, block_pairs(p, p), PP)
        PR = gl.where(own, block_pairs(p, r), PR)
        RR = gl.where(own, block_pairs(r, r), RR)
    Aqk += block_diagonal(PP, gl.bfloat16)
    mixed += block_diagonal(PR, gl.bfloat16)
    Aab += block_diagonal(RR, gl.float16)
    thread_barrier()
    w.store(_with_diagonal(Aqk, own_k))
    q.store(_with_diagonal(mixed, own_b))
    store_shared(transposed(k), masked(mixed, "lt"))
    return Aab, gl.max(size, 0)


@gluon.jit(do_not_specialize=["length", "heads", "items", "group", "forward"])
def _dplr_levels(
    w: Value,
    q: Value,
    k: Value,
    a: Value,
    b: Value,
    qk: Value,
    qb: Value,
    ak: Value,
    inverses: Value,
    hard: gl.tensor,
    scale: gl.float32,
    chunk_bounds: Value,
    length: gl.tensor,
    heads: gl.tensor,
    forward: gl.tensor,
    items: gl.tensor,
    group: gl.tensor,
    DECAY: gl.constexpr,
) -> None:
    lanes = gl.arange(0, 32, gl.BlockedLayout([1], [32], [4], [0]))
    least = gl.where(forward != 0, least_hard(False), least_hard(True))
    first, end = own_items(hard, items, group, lanes, least)
    barriers = make_barriers(1, 1)
    sources, targets, full = (w, q, k, a, b), (qk, qb, ak), barriers.index(0)
    tiles: Value = ()
    for _ in gl.static_range(len(sources)):
        tiles += (allocate(gl.bfloat16),)
    done = 0
    for item in tl.range(first, end, disable_licm=True):
        if gl.load(hard + item) >= least:
            batch, start, stop = chunk_at(item // heads, chunk_bounds, length, CHUNK)
            head = item % heads
            mbarrier.expect(full, len(sources) * w.block_type.nbytes)
            for i in gl.static_range(len(sources)):
                tma_load_tile(sources[i], full, tiles[i], batch, head, start, stop)
            mbarrier.wait(full, done & 1)
            Aab, size = _scores(tiles, scale, stop - start, DECAY)
            for i in gl.static_range(len(targets)):
                tma_store_tile(targets[i], tiles[i], batch, head, start, stop, 0)
            if forward != 0:
                overflowed = store_inverse(
                    Aab, inverses, tiles[3], Tokens(batch, head, start, stop)
                )
                gl.store(hard + item, BEYOND_FLOAT16, overflowed | (size > LARGEST_ENTRY))
            tma.store_wait(0)
            thread_barrier()
            done += 1
    barriers._keep_alive()


def prepare_hard(x: Operands, forward: bool) -> None:
    programs, groups = x.hard_groups
    launch(
        _dplr_levels,
        (programs,),
        *(
            tma_descriptor(t, 64, 64)
            for t in (x.w, x.q, x.k, x.a, x.b, *x.scores, x.saved.inverses)
        ),
        x.saved.hard,
        1.0 if forward else x.p.scale,
        x.chunks.chunk_bounds,
        x.chunks.length,
        x.heads,
        int(forward),
        **groups,
        DECAY=x.p.decay,
        num_warps=4,
    )
