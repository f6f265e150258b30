"""The warpgroup that holds the state, as two `[64 values, K]` halves.

U = T β(V − γ KS)      S' = γ_end S + Kᵀ(ρ U)
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ops_common._kernels.hopper import (
    ROWS,
    Pipeline,
    left_operand,
    producer_acquire,
    producer_commit,
    store_shared,
    transposed,
    wgmma_async,
)
from ops_common._kernels.tile import Value, to_float32
from ops_common._linear._kernels.gated.hopper.vectors import K, last_sum, read_vector
from ops_common._linear._kernels.gated.vectors import BETA, KEY_READ, KEY_WRITE
from ops_common._linear._kernels.hopper.mma_tile import COLUMN, MMA_TILE
from ops_common._linear._kernels.hopper.state_io import first_state
from ops_common._linear._kernels.segments import Segment
from ops_common._linear._kernels.state_io import Block, StateIO


class Work(NamedTuple):
    """The chunks that a program scans."""

    batch: gl.tensor
    head: gl.tensor
    column: gl.tensor
    """Its first value."""
    slot: gl.tensor
    start: gl.tensor
    stop: gl.tensor
    count: gl.tensor


class Chunk(NamedTuple):
    """A step's operands in shared memory."""

    k: Value
    v: Value
    """U takes its place."""
    inverse: Value
    vectors: Value
    stage: gl.tensor
    """Its index in `vectors`."""


@gluon.jit
def work_of(segment: Segment, block: Block) -> Work:
    count = gl.where(segment.exists, gl.cdiv(segment.stop - segment.start, ROWS), 0)
    return Work(
        segment.batch, block.head, block.row, segment.slot, segment.start, segment.stop, count
    )


@gluon.jit
def half_of(block: Block, HALF: gl.constexpr) -> Block:
    row, identity_row = block.row + HALF * ROWS, block.identity_row + HALF * ROWS
    return Block(block.index, block.head, row, block.height, identity_row)


@gluon.jit
def first_halves(state_io: StateIO, segment: Segment, block: Block) -> Value:
    return (
        first_state(state_io, segment, half_of(block, 0), K, FIRST_PASS=False, REVERSE=False),
        first_state(state_io, segment, half_of(block, 1), K, FIRST_PASS=False, REVERSE=False),
    )


@gluon.jit
def _column(x: Chunk, WHICH: gl.constexpr) -> gl.tensor:
    return read_vector(x.vectors, x.stage, WHICH, COLUMN)[None, :]


@gluon.jit
def _residual(recalled: gl.tensor, x: Chunk, HALF: gl.constexpr) -> gl.tensor:
    """One half's β(V − γ KS)."""
    v = to_float32(transposed(x.v.slice(HALF * ROWS, ROWS, 1)).load(MMA_TILE))
    return left_operand((v - recalled * _column(x, KEY_READ)) * _column(x, BETA), x.inverse)


@gluon.jit
def _update(residual: gl.tensor, x: Chunk, HALF: gl.constexpr) -> gl.tensor:
    """Store one half's U in the place of its V, and return ρ U."""
    u = warpgroup_mma_wait(0, [wgmma_async(residual, transposed(x.inverse)), residual])[0]
    transposed(x.v.slice(HALF * ROWS, ROWS, 1)).store(u.to(x.v.dtype))
    return left_operand(u * _column(x, KEY_WRITE), x.k)


@gluon.jit
def offer(first: gl.tensor, states: Pipeline, step: Value) -> None:
    """Store the first half of a step's S."""
    producer_acquire(states, step)
    store_shared(states.slots.index(0).slice(0, ROWS), first)


@gluon.jit
def advance(state: Value, x: Chunk, states: Pipeline, updated: Value, step: gl.tensor) -> Value:
    """One chunk. S goes through `states`, and U is ready at the barrier `updated`.

    It ends by waiting for the readers of S, to `offer` the next step's. The caller offers step 0's.
    """
    tile = states.slots.index(0)
    halves = tile.slice(0, ROWS), tile.slice(ROWS, ROWS)
    recalling = wgmma_async(halves[0], transposed(x.k))
    halves[1].store(state[1].to(tile.dtype))
    producer_commit(states.full.index(0))
    total = gl.exp2(last_sum(x.vectors, x.stage))
    first, second = state[0] * total, state[1] * total
    written = _update(_residual(warpgroup_mma_wait(0, [recalling]), x, 0), x, 0)
    recalling = wgmma_async(halves[1], transposed(x.k))
    writing = warpgroup_mma(written, x.k, first, is_async=True)
    recalled, first, written = warpgroup_mma_wait(0, [recalling, writing, written])
    written = _update(_residual(recalled, x, 1), x, 1)
    writing = warpgroup_mma(written, x.k, second, is_async=True)
    producer_commit(updated)
    offer(first, states, step + 1)
    return first, warpgroup_mma_wait(0, [writing, written])[0]
