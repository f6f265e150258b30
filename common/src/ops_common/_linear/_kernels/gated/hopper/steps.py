"""One chunk of the plain `scan` and `reverse_scan`, which have the equations."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ops_common._kernels.hopper import (
    left_operand,
    store_shared,
    tma_store_tile,
    transposed,
    wgmma_async,
)
from ops_common._kernels.releases import thread_barrier
from ops_common._kernels.tile import Value
from ops_common._linear._kernels.gated.hopper.vectors import (
    CHUNK,
    channel_totals,
    last_sum,
    read_vector,
)
from ops_common._linear._kernels.gated.vectors import (
    BETA,
    KEY_READ,
    KEY_WRITE,
    QUERY_READ,
    divisible,
)
from ops_common._linear._kernels.hopper.mma_tile import COLUMN, MMA_TILE


class Place(NamedTuple):
    batch: gl.tensor
    head: gl.tensor
    row: gl.tensor
    height: gl.tensor
    slot: gl.tensor
    start: gl.tensor
    stop: gl.tensor


@gluon.jit
def _vector(vectors: Value, stage: gl.tensor, ROW: gl.constexpr) -> gl.tensor:
    return read_vector(vectors, stage, ROW, COLUMN)[None, :]


@gluon.jit
def _written_keys(stages: Value, stage: gl.tensor, k: Value) -> Value:
    return k if stages.k_written is None else stages.k_written.index(stage)


@gluon.jit
def _decayed(state: gl.tensor, stages: Value, stage: gl.tensor) -> gl.tensor:
    if stages.k_written is None:
        return state * gl.exp2(last_sum(stages.vectors, stage))
    else:
        return (
            state
            * channel_totals(stages.vectors, stage, gl.SliceLayout(0, state.type.layout))[None, :]
        )


@gluon.jit
def _stage(tile: Value, x: gl.tensor, PENDING: gl.constexpr) -> None:
    """Fill a tile for TMA. `PENDING` later copies, of other tiles, may still run."""
    tma.store_wait(PENDING)
    thread_barrier()
    store_shared(tile, x)


@gluon.jit
def _keep_state(states: Value, tile: Value, state: gl.tensor, at: Place) -> None:
    if states is not None:
        _stage(tile, state, 1)
        tma_store_tile(states, tile, at.slot, at.head, at.row, at.height, 0)


@gluon.jit
def forward(
    state: gl.tensor,
    stages: Value,
    stage: gl.tensor,
    outputs: Value,
    staging: Value,
    at: Place,
    HALF: gl.constexpr,
) -> gl.tensor:
    out, states, updates = outputs
    k, inverse, vectors = stages.k.index(stage), stages.inverses.index(stage), stages.vectors
    rounded = left_operand(state, inverse)
    recalling = wgmma_async(rounded, transposed(k))
    if out is not None:
        reading = wgmma_async(rounded, transposed(stages.q.index(stage)))
    _keep_state(states, staging[1], state, at)
    v = transposed(stages.v.index(2 * stage + HALF)).load(MMA_TILE)
    state = _decayed(state, stages, stage)
    if out is not None:
        recalled, o, rounded = warpgroup_mma_wait(0, [recalling, reading, rounded])
    else:
        recalled, rounded = warpgroup_mma_wait(0, [recalling, rounded])

    residual = (v - recalled * _vector(vectors, stage, KEY_READ)) * _vector(vectors, stage, BETA)
    residual = left_operand(residual, inverse)
    u, residual = warpgroup_mma_wait(0, [wgmma_async(residual, transposed(inverse)), residual])
    written = left_operand(u * _vector(vectors, stage, KEY_WRITE), k)
    if out is not None:
        o, rounded_u = o * _vector(vectors, stage, QUERY_READ), left_operand(u, inverse)
        reading = warpgroup_mma(rounded_u, transposed(stages.scores.index(stage)), o, is_async=True)
    writing = warpgroup_mma(written, _written_keys(stages, stage, k), state, is_async=True)
    if out is not None:
        o, rounded_u = warpgroup_mma_wait(1, [reading, rounded_u])
        _stage(transposed(staging[0]), o, 0)
        tma_store_tile(out, staging[0], at.batch, at.head, at.start, at.stop, at.row)
    if updates is not None:
        _stage(transposed(staging[0]), u, 1)
        tma_store_tile(updates, staging[0], at.slot, at.head, 0, CHUNK, at.row)
    return warpgroup_mma_wait(0, [writing, written])[0]


@gluon.jit
def backward(
    grad: gl.tensor,
    stages: Value,
    stage: gl.tensor,
    outputs: Value,
    staging: Value,
    at: Place,
    HALF: gl.constexpr,
) -> gl.tensor:
    dv, d_states, _ = outputs
    k, inverse, vectors = stages.k.index(stage), stages.inverses.index(stage), stages.vectors
    do = transposed(stages.v.index(2 * stage + HALF))
    rounded = left_operand(grad, inverse)
    recalling = wgmma_async(rounded, transposed(_written_keys(stages, stage, k)))
    _keep_state(d_states, staging[1], grad, at)
    read = left_operand(do.load(MMA_TILE) * _vector(vectors, stage, QUERY_READ), k)
    grad = _decayed(grad, stages, stage)
    du, rounded = warpgroup_mma_wait(0, [recalling, rounded])

    du *= _vector(vectors, stage, KEY_WRITE)
    summing = warpgroup_mma(do, stages.scores.index(stage), du, is_async=True)
    reading = warpgroup_mma(read, stages.q.index(stage), grad, is_async=True)
    du = left_operand(warpgroup_mma_wait(1, [summing]), inverse)
    z, grad, du, read = warpgroup_mma_wait(0, [wgmma_async(du, inverse), reading, du, read])
    beta = _vector(vectors, stage, BETA)
    erased = left_operand(z * (-beta * _vector(vectors, stage, KEY_READ)), k)
    erasing = warpgroup_mma(erased, k, grad, is_async=True)
    if dv is not None:
        scaled = z * gl.where(divisible(beta), beta, 1.0)
        _stage(transposed(staging[0]), scaled, 1)
        tma_store_tile(dv, staging[0], at.batch, at.head, at.start, at.stop, at.row)
    return warpgroup_mma_wait(0, [erasing, erased])[0]
