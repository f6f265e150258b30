"""The second scan of the backward, which recomputes S and U and takes the `gradients` from them.

Several programs have a share of one key head's dq and dk: those of its value heads, and of each
head's blocks of 128 values. In a *run* of such programs, the first stores its share of a chunk and
each of the others adds to it in turn, while it is still in L2. A program waits only for the one
before it, which the GPU starts no later.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ops_common._kernels.hopper import (
    ROWS,
    Pipeline,
    allocate_tiles,
    allocate_vector,
    consumer_release,
    make_barriers,
    make_pipeline,
    producer_acquire,
    producer_commit,
    producer_load,
    slot_and_phase,
    tma_descriptor,
    tma_load_tile,
    wait_for_stage,
)
from ops_common._kernels.launcher import launch
from ops_common._kernels.ordered_sums import await_turn, pass_turn, store_or_add
from ops_common._kernels.tile import Value
from ops_common._linear._kernels import segments
from ops_common._linear._kernels.call import Scan
from ops_common._linear._kernels.gated.hopper.vectors import (
    BYTES,
    CHUNK,
    K,
    allocate_vectors,
    copy_vectors,
    vector_descriptor,
)
from ops_common._linear._kernels.segments import Packing, Segment, segment_at
from ops_common._linear._kernels.state_io import Block, StateIO, own_block, state_operand
from ops_common._runtime.plans import opaque
from ops_common._runtime.sizes import cdiv
from wy_ops._kernels.hopper.gradients import Step, for_keys, for_queries
from wy_ops._kernels.hopper.recurrence import Chunk, Work, advance, first_halves, offer, work_of
from wy_ops._kernels.operands import Operands, Scratch
from wy_ops._kernels.vectors import TERMS
from wy_ops._problems import DeltaRule

# Each addition rounds to bfloat16. So a key head with more programs has several runs, which are
# then summed in float32.
_LONGEST_RUN = 4


class Stages(NamedTuple):
    q: Value
    k: Value
    v: Value
    inverses: Value
    vectors: Value


class Pipelines(NamedTuple):
    inputs: Pipeline
    """Two `Stages`, so that the recurrence can be a chunk ahead."""
    updated: Value
    """For each stage, the barrier at which it holds U."""
    finished: Value
    """And that at which it holds dq and dk."""
    incoming: Pipeline
    d_states: Pipeline
    states: Pipeline
    pairs: Pipeline
    diagonals: Value


@gluon.jit
def _produce_inputs(p: Pipelines, sources: Value, at: Work, heads: Value, group: Value) -> None:
    q, k, v, matrices, vector_rows = sources
    to = p.inputs.slots
    for step in range(at.count):
        start, slot, stage = (
            at.start + step * CHUNK,
            at.slot + step,
            producer_acquire(p.inputs, step),
        )
        full = p.inputs.full.index(stage)
        mbarrier.expect(full, 3 * k.block_type.nbytes + matrices.block_type.nbytes + BYTES)
        tma_load_tile(k, full, to.k.index(stage), at.batch, at.head // group, start, at.stop)
        tma_load_tile(v, full, to.v.index(stage), at.batch, at.head, start, at.stop, at.column)
        tma_load_tile(matrices, full, to.inverses.index(stage), slot, at.head, 0, CHUNK)
        copy_vectors(vector_rows, full, to.vectors.index(stage), slot * heads + at.head)
        tma_load_tile(q, full, to.q.index(stage), at.batch, at.head // group, start, at.stop)


@gluon.jit
def _produce_incoming(p: Pipelines, sources: Value, at: Work, height: gl.tensor) -> None:
    d_out, z, d_states = sources
    to, full = p.incoming.slots, p.incoming.full.index(0)
    for step in range(at.count):
        start = at.start + step * CHUNK
        producer_acquire(p.incoming, step)
        mbarrier.expect(full, 2 * z.block_type.nbytes)
        tma_load_tile(d_out, full, to[0], at.batch, at.head, start, at.stop, at.column)
        tma_load_tile(z, full, to[1], at.batch, at.head, start, at.stop, at.column)
        producer_load(p.d_states, step, d_states, at.slot + step, at.head, at.column, height)


@gluon.jit
def _chunk(p: Pipelines, step: gl.tensor) -> Chunk:
    x, stage = wait_for_stage(p.inputs, step), slot_and_phase(p.inputs, step)[0]
    return Chunk(x.k.index(stage), x.v.index(stage), x.inverses.index(stage), x.vectors, stage)


@gluon.jit
def _recur(p: Pipelines, state_io: StateIO, segment: Segment, block: Block, count: Value) -> None:
    if count > 0:
        state = first_halves(state_io, segment, block)
        offer(state[0], p.states, 0)
        for step in tl.range(count, disable_licm=True):
            x = _chunk(p, step)
            state = advance(state, x, p.states, p.updated.index(x.stage), step)
            consumer_release(p.inputs, step)


@gluon.jit
def _differentiate(
    p: Pipelines, terms: Value, count: Value, scale: Value, KEYS: gl.constexpr, L2NORM: gl.constexpr
) -> None:
    first, stride = terms
    for step in tl.range(count, disable_licm=True):
        x = _chunk(p, step)
        q, own = p.inputs.slots.q.index(x.stage), first + step.to(gl.int64) * stride
        at = Step(
            x,
            q,
            p.inputs.slots.k,
            p.incoming,
            p.d_states,
            p.states,
            p.pairs,
            p.diagonals,
            own,
            step,
        )
        if KEYS:
            for_keys(at, L2NORM)
        else:
            mbarrier.wait(p.updated.index(x.stage), slot_and_phase(p.inputs, step)[1])
            for_queries(at, scale, L2NORM)
        producer_commit(p.finished.index(x.stage))


@gluon.jit
def _store(p: Pipelines, grads: Value, progress: Value, at: Work, place: Value) -> None:
    """`place` is the run's head in dq and dk, and how many programs come before and after this."""
    head, before, after = place
    tiles = p.inputs.slots
    for step in range(at.count):
        stage, phase = slot_and_phase(p.inputs, step)
        start = at.start + step * CHUNK
        mbarrier.wait(p.finished.index(stage), phase)
        if before > 0:
            await_turn(progress - 1, step + 1)
        store_or_add(grads[0], tiles.q.index(stage), before > 0, at.batch, head, start, at.stop)
        store_or_add(grads[1], tiles.v.index(stage), before > 0, at.batch, head, start, at.stop)
        tma.store_wait(0)
        consumer_release(p.inputs, step)
        if after > 0:
            pass_turn(progress, step + 1)


@gluon.jit(do_not_specialize=[*segments.SIZES, "group", "blocks", "run"])
def _wy_backward(
    q: Value,
    k: Value,
    v: Value,
    matrices: Value,
    vector_rows: Value,
    d_out: Value,
    z: Value,
    d_states: Value,
    dq: Value,
    dk: Value,
    state_io: StateIO,
    terms: gl.tensor,
    progress: gl.tensor,
    scale: gl.float32,
    packing: Packing,
    length: gl.tensor,
    sequences: gl.tensor,
    span: gl.tensor,
    max_unsplit: gl.tensor,
    splits: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    blocks: gl.tensor,
    run: gl.tensor,
    height: gl.tensor,
    CHUNK: gl.constexpr,
    L2NORM: gl.constexpr,
) -> None:
    """A run has `run` programs, and each counts the chunks that it has added in `progress`."""
    # Triton 3.6 loses a parameter's nested constexprs at a branch, so make them values first.
    state_io, program = StateIO(*state_io), gl.program_id(0)
    block = own_block(heads, blocks, height, 2 * ROWS)
    segment = segment_at(block.index, packing, length, sequences, span, max_unsplit, splits, CHUNK)
    at = work_of(segment, block)
    share, stride = program % (heads * blocks), heads * blocks * (TERMS * CHUNK)
    own_terms = terms + segment.slot.to(gl.int64) * stride + share * (TERMS * CHUNK), stride
    place = share // run, share % run, run - 1 - share % run

    stages = Stages(
        allocate_tiles(k.dtype, 2, CHUNK, K),
        allocate_tiles(k.dtype, 2, CHUNK, K),
        allocate_tiles(k.dtype, 2, CHUNK, K),
        allocate_tiles(k.dtype, 2, CHUNK, CHUNK),
        allocate_vectors(2),
    )
    incoming = (
        allocate_tiles(k.dtype, 1, CHUNK, K).index(0),
        allocate_tiles(k.dtype, 1, CHUNK, K).index(0),
    )
    p = Pipelines(
        Pipeline(stages, make_barriers(2, 1), make_barriers(2, 2)),
        make_barriers(2, 1),
        make_barriers(2, 2),
        Pipeline(incoming, make_barriers(1, 1), make_barriers(1, 2)),
        make_pipeline(d_states, 1, 2),
        Pipeline(allocate_tiles(k.dtype, 1, 2 * ROWS, K), make_barriers(1, 1), make_barriers(1, 2)),
        Pipeline(
            allocate_tiles(k.dtype, 1, CHUNK, CHUNK), make_barriers(1, 1), make_barriers(1, 1)
        ),
        (allocate_vector(CHUNK), allocate_vector(CHUNK)),
    )
    gl.warp_specialize(
        [
            (_recur, (p, state_io, segment, block, at.count)),
            (_differentiate, (p, own_terms, at.count, scale, 1, L2NORM)),
            (_differentiate, (p, own_terms, at.count, scale, 0, L2NORM)),
            (_produce_inputs, (p, (q, k, v, matrices, vector_rows), at, heads, group)),
            (_produce_incoming, (p, (d_out, z, d_states), at, height)),
            (_store, (p, (dq, dk), progress + program, at, place)),
        ],
        [4, 4, 1, 1, 1],
        [144, 136, 24, 24, 24],
    )


@opaque
def _sum_runs(by_run: Tensor, grad: Tensor) -> None:
    torch.sum(by_run.unflatten(1, (grad.shape[1], -1)), 2, out=grad)


def gradients(x: Operands, reverse: Scan, grads: DeltaRule, scratch: Scratch) -> Tensor:
    """Fill dq and dk, and return the gates' terms."""
    blocks, group = cdiv(x.value, 128), int(x.group)
    run = blocks * max(n for n in range(1, _LONGEST_RUN // blocks + 1) if group % n == 0)
    dq, dk = grads.q, grads.k
    if summed := run < group * blocks:
        dq, dk = scratch.by_run(dq, x.heads * blocks // run)
    programs, terms = x.segments(reverse) * x.heads * blocks, scratch.terms(blocks)
    tiles = {
        "q": x.q,
        "k": x.k,
        "v": x.v,
        "d_out": reverse.values,
        "z": grads.v,
        "dq": dq,
        "dk": dk,
    }
    launch(
        _wy_backward,
        (programs,),
        **{name: tma_descriptor(tensor, 64, 128) for name, tensor in tiles.items()},
        matrices=tma_descriptor(x.matrices, 64, 64),
        vector_rows=vector_descriptor(x.vectors),
        d_states=tma_descriptor(reverse.states, 128, 128),
        state_io=x.state_io(x.forward_scan._replace(states=reverse.states), state_operand),
        terms=terms,
        progress=terms.new_zeros(programs, dtype=torch.int32),
        scale=x.p.scale,
        group=x.group,
        blocks=blocks,
        run=run,
        height=x.value,
        L2NORM=x.l2norm,
        **x.segment_arguments,
        num_warps=4,
        maxnreg=128,
    )
    if summed:
        _sum_runs(dq, grads.q)
        _sum_runs(dk, grads.k)
    return terms
