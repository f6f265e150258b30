"""`_kernels.hard_gradients` in TF32, for 64 key channels of any chunk.

The pairs `between` subchunks take tensor cores, and those within a `subchunk` do not.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from dplr_ops._kernels.decay import grad_decay
from dplr_ops._kernels.float16.hopper.between import decay_factors, outer_gradients
from dplr_ops._kernels.float16.hopper.runs import (
    SUBCHUNK,
    UNSWIZZLED,
    as_run,
    as_tile,
    load_runs,
    run_layout,
)
from dplr_ops._kernels.float16.hopper.subchunk import subchunk_gradients
from dplr_ops._kernels.float16.hopper.tf32 import (
    SM_COUNT,
    allocate_pair,
    coalesced,
    load_rows,
    places,
    prefetch_rows,
)
from dplr_ops._kernels.float16.hopper.values import Values, load_values, store_values
from dplr_ops._kernels.hopper.decay import log_decay
from dplr_ops._kernels.operands import Factors, Operands
from ops_common._kernels.hopper import ROWS, Tokens, pinned
from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import pointer_operand
from ops_common._kernels.tile import Value, exp, open_rows
from ops_common._linear._kernels.call import Scan
from ops_common._linear._kernels.chunks import chunk_at
from ops_common._runtime.sizes import cdiv

_COALESCED = gl.constexpr(coalesced(64, 8, 8))


@gluon.jit
def _decay(w: gl.tensor, tokens: gl.tensor, DECAY: gl.constexpr) -> Value:
    """The run of e^g, and the derivative of g by w."""
    g = log_decay(w.to(gl.float32), tokens, DECAY)
    slope = 1.0 if DECAY == "log" else pinned(grad_decay(1.0, w, g, DECAY))
    return as_run(exp(g)), slope


@gluon.jit
def _load_factors(tiles: Value, scale: gl.tensor, d: Value) -> Factors:
    q, k = as_run(load_runs(tiles[0]) * scale), as_run(load_runs(tiles[1]))
    return Factors(q, k, as_run(load_runs(tiles[2])), as_run(load_runs(tiles[3])), d)


@gluon.jit
def _store_tile(target: Value, x: Tokens, column: gl.tensor, tile: gl.tensor) -> None:
    rows = open_rows(target, x.batch, x.head)
    addresses, inside = places(rows, x.start, x.stop, column, ROWS, _COALESCED)
    gl.store(addresses, gl.convert_layout(tile.to(rows.base.dtype.element_ty), _COALESCED), inside)


@gluon.jit
def _own_part(
    program: gl.tensor, chunk_bounds: Value, length: gl.tensor, heads: gl.tensor, blocks: gl.tensor
) -> Value:
    """A program's slot, tokens and first channel."""
    item, column = program // blocks, program % blocks * ROWS
    batch, start, stop = chunk_at(item // heads, chunk_bounds, length, ROWS)
    return item // heads, Tokens(batch, item % heads, start, stop), column


@gluon.jit(do_not_specialize=["length", "heads", "blocks"])
def _dplr_float16_gradients(
    factors: Factors,
    rows: Value,
    states: Value,
    grads: Factors,
    scale: gl.float32,
    chunk_bounds: Value,
    length: gl.tensor,
    heads: gl.tensor,
    blocks: gl.tensor,
    TILES: gl.constexpr,
    DECAY: gl.constexpr,
) -> None:
    slot, x, column = _own_part(gl.program_id(0), chunk_bounds, length, heads, blocks)
    batch, head, start, stop = x
    if start >= stop:
        return
    loaded: Value = ()
    for i in gl.static_range(len(factors)):
        loaded += (load_rows(open_rows(factors[i], batch, head), start, stop, column, ROWS, 8),)
    values = Values(
        (
            (open_rows(rows[0], batch, head), open_rows(rows[1], batch, head)),
            (open_rows(rows[2], batch, head), open_rows(rows[3], batch, head)),
        ),
        (open_rows(states[0], slot, head), open_rows(states[1], slot, head)),
        allocate_pair(2 * ROWS, ROWS),
        allocate_pair(ROWS, ROWS),
    )
    channels = column, open_rows(factors.k, batch, head).width
    first = load_values(values, x, channels, 0, 0), load_values(values, x, channels, 0, 1)

    tiles: Value = ()
    for i in gl.static_range(4):
        tiles += (gl.allocate_shared_memory(gl.float16, [ROWS, ROWS], UNSWIZZLED, loaded[i]),)
    d, slope = _decay(gl.convert_layout(loaded[4], run_layout(SUBCHUNK, 8)), stop - start, DECAY)
    decayed, totals = decay_factors(_load_factors(tiles, scale, d))
    for side in gl.static_range(2):
        store_values(values, first[side], side)

    # One program fills an SM, so nothing else hides the loads of the one that follows it there.
    following = gl.minimum(gl.program_id(0) + SM_COUNT, gl.num_programs(0) - 1)
    next_slot, ahead, next_column = _own_part(following, chunk_bounds, length, heads, blocks)
    prefetch_rows(factors, ahead.batch, ahead.head, ahead.start, ahead.stop, next_column, ROWS)
    prefetch_rows(rows, ahead.batch, ahead.head, ahead.start, ahead.stop, 0, ROWS)
    prefetch_rows(states, next_slot, ahead.head, next_column, channels[1], 0, ROWS)

    outer, own_pairs = outer_gradients(values, x, channels, decayed, totals, TILES)
    results = subchunk_gradients(_load_factors(tiles, scale, d), outer, own_pairs)
    _store_tile(grads.q, x, column, as_tile(results.q) * scale)
    for i in gl.static_range(1, 4):
        _store_tile(grads[i], x, column, as_tile(results[i]))
    _store_tile(grads.w, x, column, as_tile(results.w) * slope)


def gradients(x: Operands, reverse: Scan, grads: Factors) -> None:
    rows: tuple[Any, ...] = reverse.values, reverse.updates, x.v, x.saved.updates
    states: tuple[Any, ...] = x.saved.states, reverse.states
    blocks = cdiv(x.key, 64)
    launch(
        _dplr_float16_gradients,
        (x.items * blocks,),
        Factors(*(pointer_operand(getattr(x, name)) for name in Factors._fields)),
        tuple(map(pointer_operand, rows)),
        tuple(map(pointer_operand, states)),
        Factors(*map(pointer_operand, grads)),
        x.p.scale,
        x.chunks.chunk_bounds,
        x.chunks.length,
        x.heads,
        blocks,
        TILES=cdiv(x.value, 64),
        DECAY=x.p.decay,
        num_warps=8,
    )
