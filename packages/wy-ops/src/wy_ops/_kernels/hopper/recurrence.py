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
def _update(recalled: gl.tensor, x: Chunk, HALF: gl.constexpr) -> gl.tensor:
    """Store one half's U, from its KS, and return ρ U."""
    tile = transposed(x.v.slice(HALF * ROWS, ROWS, 1))
    residual = to_float32(tile.load(MMA_TILE)) - recalled * _column(x, KEY_READ)
    residual = left_operand(residual * _column(x, BETA), x.inverse)
    u = warpgroup_mma_wait(0, [wgmma_async(residual, transposed(x.inverse)), residual])[0]
    tile.store(u.to(tile.dtype))
    return left_operand(u * _column(x, KEY_WRITE), x.k)


@gluon.jit
def advance(state: Value, x: Chunk, states: Pipeline, updated: Value, step: gl.tensor) -> Value:
    """One chunk. S goes through `states`, and U is ready at the barrier `updated`."""
    producer_acquire(states, step)
    tile = states.slots.index(0)
    halves = tile.slice(0, ROWS), tile.slice(ROWS, ROWS)
    halves[0].store(state[0].to(tile.dtype))
    halves[1].store(state[1].to(tile.dtype))
    producer_commit(states.full.index(0))

    recalling = wgmma_async(halves[0], transposed(x.k))
    total = gl.exp2(last_sum(x.vectors, x.stage))
    first, second = state[0] * total, state[1] * total
    written = _update(warpgroup_mma_wait(0, [recalling]), x, 0)
    recalling = wgmma_async(halves[1], transposed(x.k))
    writing = warpgroup_mma(written, x.k, first, is_async=True)
    recalled, first, written = warpgroup_mma_wait(0, [recalling, writing, written])
    written = _update(recalled, x, 1)
    writing = warpgroup_mma(written, x.k, second, is_async=True)
    producer_commit(updated)
    return first, warpgroup_mma_wait(0, [writing, written])[0]
