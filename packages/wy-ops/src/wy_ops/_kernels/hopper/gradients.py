"""`_kernels.gradients` in one pass, for bfloat16 and up to 128 values.

It is persistent: one program on each SM loops over *items*, which are (chunk, key head) pairs. One
consumer warpgroup sums dQ and dP over the value heads, and the other sums dK.
"""

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ops_common._kernels.hopper import (
    TILE,
    Pipeline,
    consumer_release,
    consumer_wait,
    left_operand,
    make_barriers,
    make_pipeline,
    producer_acquire,
    producer_load,
    slot_and_phase,
    store_shared,
    tma_descriptor,
    tma_store_tile,
    transposed,
)
from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import pointer_operand
from ops_common._kernels.releases import thread_barrier
from ops_common._kernels.tile import Value
from ops_common._linear._kernels.gated.hopper.vectors import (
    BYTES,
    CHUNK,
    K,
    allocate_vectors,
    copy_vectors,
    read_vector,
    vector_descriptor,
)
from ops_common._linear._kernels.gated.vectors import KEY_NORM, QUERY_NORM
from ops_common._linear._kernels.hopper.mma_tile import COLUMN, MMA_TILE, ROW
from ops_common._runtime.gpu import current_device
from wy_ops._kernels.hopper.heads import (
    WIDE,
    Head,
    Pipelines,
    Sizes,
    for_keys,
    for_queries,
    locate_item,
)
from wy_ops._kernels.operands import Operands, Scratch
from wy_ops._kernels.vectors import TERMS
from wy_ops._problems import DeltaRule


@gluon.jit
def _produce(pipelines: Pipelines, sources: Value, chunk_bounds: Value, sizes: Sizes) -> None:
    held, tokens, states, vectors = pipelines
    q, k, d_out, dv, updates, incoming, outgoing, vector_rows = sources
    done, count, group = 0, 0, sizes.group
    for item in range(gl.program_id(0), sizes.items, gl.num_programs(0)):
        slot, key_head, batch, start, stop = locate_item(item, chunk_bounds, sizes)
        if start < stop:
            producer_load(held, 2 * done, q, batch, key_head, start, stop)
            producer_load(held, 2 * done + 1, k, batch, key_head, start, stop)
            for head in range(key_head * group, key_head * group + group):
                stage = producer_acquire(vectors, count)
                full, index = vectors.full.index(stage), slot * sizes.heads + head
                mbarrier.expect(full, BYTES)
                copy_vectors(vector_rows, full, vectors.slots.index(stage), index)
                producer_load(tokens, 3 * count, d_out, batch, head, start, stop)
                producer_load(tokens, 3 * count + 1, dv, batch, head, start, stop)
                producer_load(states, 2 * count, incoming, slot, head, 0, sizes.height)
                producer_load(states, 2 * count + 1, outgoing, slot, head, 0, sizes.height)
                producer_load(tokens, 3 * count + 2, updates, slot, head, 0, CHUNK)
                count += 1
            done += 1


@gluon.jit
def _through_norm(grad: gl.tensor, tile: Value, known: Value) -> gl.tensor:
    """`known` is the rows' inverse norms, or None."""
    x = tile.load(WIDE).to(gl.float32)
    inverse = gl.rsqrt(gl.sum(x * x, 1) + 1e-6) if known is None else known
    return (grad - x * (gl.sum(grad * x, 1) * inverse * inverse)[:, None]) * inverse[:, None]


@gluon.jit
def _has_tokens(item: gl.tensor, chunk_bounds: Value, sizes: Sizes) -> gl.tensor:
    _, _, _, start, stop = locate_item(item, chunk_bounds, sizes)
    return start < stop


@gluon.jit
def _consume(
    pipelines: Pipelines,
    shared: Value,
    tensors: Value,
    chunk_bounds: Value,
    sizes: Sizes,
    KEYS: gl.constexpr,
    L2NORM: gl.constexpr,
) -> None:
    held, vectors = pipelines.held, pipelines.vectors
    pair_tile, handed, finished = shared
    grads, v, dv, all_vectors, all_terms, scale = tensors
    done, count, group = 0, 0, sizes.group
    # Hoisted out of these loops, the products' descriptors would spill.
    for item in tl.range(gl.program_id(0), sizes.items, gl.num_programs(0), disable_licm=True):
        # Recompute the item's position wherever it is needed: keeping it would spill five values.
        if chunk_bounds is None or _has_tokens(item, chunk_bounds, sizes):
            q, k = consumer_wait(held, 2 * done), consumer_wait(held, 2 * done + 1)
            own = k if KEYS else q
            grad = gl.zeros([CHUNK, K], gl.float32, WIDE)
            pair_sum = gl.zeros([CHUNK, CHUNK], gl.float32, MMA_TILE)
            for member in tl.range(group, disable_licm=True):
                # A head's vectors stay until the next head starts, for the steps after this loop.
                if count > 0:
                    consumer_release(vectors, count - 1)
                consumer_wait(vectors, count)
                index = item.to(gl.int64) * group + member
                leaving = gl.where(member == 0, 2 * done - 2 + KEYS, -1)
                terms = all_terms + index * (TERMS * CHUNK)
                at = Head(vectors.slots, slot_and_phase(vectors, count)[0], terms, count, leaving)
                if KEYS:
                    grad = for_keys(
                        grad,
                        pipelines,
                        at,
                        k,
                        v,
                        dv,
                        (item, member, chunk_bounds, sizes, all_vectors),
                    )
                else:
                    grad, pair_sum = for_queries(grad, pair_sum, pipelines, at, q, k)
                count += 1

            stage = slot_and_phase(vectors, count - 1)[0]
            if KEYS:
                mbarrier.wait(handed.index(0), done & 1)
                adding = warpgroup_mma(transposed(pair_tile), q, grad, is_async=True)
                grad = warpgroup_mma_wait(0, [adding])
            else:
                rq = read_vector(vectors.slots, stage, QUERY_NORM, ROW)[:, None]
                store_shared(pair_tile, pair_sum * rq)
                mbarrier.arrive(handed.index(0))
                rk = read_vector(vectors.slots, stage, KEY_NORM, COLUMN)[None, :]
                left = left_operand(pair_sum * rk, k)
                grad = warpgroup_mma_wait(0, [warpgroup_mma(left, k, grad, is_async=True), left])[0]
            thread_barrier()
            mbarrier.arrive(finished.index(0))
            if not KEYS:
                grad *= scale
            if L2NORM:
                WIDE_ROW: gl.constexpr = gl.SliceLayout(1, WIDE)
                known = read_vector(vectors.slots, stage, KEY_NORM, WIDE_ROW) if KEYS else None
                grad = _through_norm(grad, own, known)
            # The results are stored by way of q's and k's tiles, once neither consumer reads them.
            mbarrier.wait(finished.index(0), done & 1)
            store_shared(own, grad)
            _, key_head, batch, start, stop = locate_item(item + (count >> 31), chunk_bounds, sizes)
            tma_store_tile(grads[KEYS], own, batch, key_head, start, stop, 0)
            done += 1
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["items", "length", "heads", "group"])
def _wy_gradients(
    q: Value,
    k: Value,
    d_out: Value,
    z: Value,
    updates: Value,
    states: Value,
    d_states: Value,
    vector_rows: Value,
    dq: Value,
    dk: Value,
    v: Value,
    dv: Value,
    vectors: gl.tensor,
    terms: gl.tensor,
    scale: gl.float32,
    chunk_bounds: Value,
    items: gl.tensor,
    length: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    height: gl.tensor,
    L2NORM: gl.constexpr,
) -> None:
    """`z` is a descriptor of the tensor that `dv` points to."""
    sources, grads = (q, k, d_out, z, updates, states, d_states, vector_rows), (dq, dk)
    vector_pipeline = Pipeline(allocate_vectors(4), make_barriers(4, 1), make_barriers(4, 2))
    pipelines = Pipelines(
        make_pipeline(q, 4, 1),
        make_pipeline(d_out, 5, 2),
        make_pipeline(states, 2, 2),
        vector_pipeline,
    )
    pair_tile = gl.allocate_shared_memory(gl.bfloat16, [CHUNK, CHUNK], TILE)
    shared = pair_tile, make_barriers(1, 1), make_barriers(1, 2)
    tensors, sizes = (
        (grads, v, dv, vectors, terms, scale),
        Sizes(items, length, heads, group, height),
    )
    gl.warp_specialize(
        [
            (_consume, (pipelines, shared, tensors, chunk_bounds, sizes, 1, L2NORM)),
            (_consume, (pipelines, shared, tensors, chunk_bounds, sizes, 0, L2NORM)),
            (_produce, (pipelines, sources, chunk_bounds, sizes)),
        ],
        [4, 1],
        [240, 24],
    )


def gradients(x: Operands, d_out: Tensor, grads: DeltaRule, scratch: Scratch) -> None:
    dq, dk, dv = grads.q, grads.k, grads.v
    sources = [tma_descriptor(t, 64, 128) for t in (x.q, x.k, d_out, dv, scratch.updates)]
    sources += [tma_descriptor(t, 128, 128) for t in (scratch.states, scratch.d_states)]
    items = x.chunks.slots * x.k.shape[1]
    launch(
        _wy_gradients,
        (min(items, current_device().sm_count),),
        *sources,
        vector_descriptor(x.vectors),
        tma_descriptor(dq, 64, 128),
        tma_descriptor(dk, 64, 128),
        *map(pointer_operand, (x.v, dv)),
        x.vectors,
        scratch.terms,
        x.p.scale,
        x.chunks.chunk_bounds,
        items,
        x.chunks.length,
        x.heads,
        x.group,
        x.value,
        L2NORM=x.l2norm,
        num_warps=4,
        maxnreg=168,
    )
