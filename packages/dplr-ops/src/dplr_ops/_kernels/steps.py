"""One chunk of a scan. With Ŝ = e^m S,

    U = T(ãŜ + Aak V)      O = q̃Ŝ + Aqk V + Aqb U      S' = e^(G_end − m) (Ŝ + k̃ᵀV + b̃ᵀU)

Backwards, m is G_end / 2, H is the gradient of S', and Ĥ = e^m H:

    Z = Tᵀ(b̃Ĥ + Aqbᵀ dO)      dV = k̃Ĥ + Aqkᵀ dO + Aakᵀ Z      dS = e^m (Ĥ + q̃ᵀdO + ãᵀZ)

That is the same step, with the matrices transposed, q swapped with k, and a with b.

The backward's q̃ and scores hold the scale. The forward applies it to O instead, which keeps the
first token's q̃ exact.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from dplr_ops._kernels.decay import (
    headroom,
    load_totals,
    log_decay,
    split,
    state_factors,
    token_sums,
    wide_operand,
)
from dplr_ops._kernels.triangles import centred_weights, masked, ones_under, without_first_token
from ops_common._kernels.tile import (
    LOG2E,
    Value,
    as_operand,
    exp,
    load_row,
    load_tile,
    open_rows,
    prefetch,
    store_tile,
    to_type,
    widened,
)
from ops_common._linear._kernels.segments import Segment
from ops_common._linear._kernels.state_io import Block


class ScanRows(NamedTuple):
    """What a program's steps share. The operands are opened at its batch row and head."""

    q: Value
    k: Value
    a: Value
    b: Value
    w: Value
    v: Value
    inverses: Value
    qk: Value
    qb: Value
    ak: Value
    w_rows: Value
    """w again, by pointer, for single rows."""
    totals: Value
    scale: tl.tensor
    segment: Segment
    block: Block
    triangle: tl.tensor
    """The causal `bit_mask`, with its diagonal, in the scan's direction."""


@triton.jit
def _chunk(x: ScanRows, step: tl.tensor, REVERSE: tl.constexpr) -> Value:
    """A step's slot and first token, and its segment's end."""
    CHUNK: tl.constexpr = x.triangle.shape[0]
    if REVERSE:
        step = tl.cdiv(x.segment.stop - x.segment.start, CHUNK) - 1 - step
    return x.segment.slot + step, x.segment.start + step * CHUNK, x.segment.stop


@triton.jit
def _keep_state(states: Value, x: ScanRows, slot: tl.tensor, state: tl.tensor) -> None:
    if states is not None:
        key = open_rows(x.totals, slot, x.block.head).width
        store_tile(open_rows(states, slot, x.block.head), 0, key, state, x.block.row)


@triton.jit
def _write(target: Value, x: ScanRows, start: tl.tensor, tile: tl.tensor) -> None:
    if target is not None:
        rows = open_rows(target, x.segment.batch, x.block.head)
        store_tile(rows, start, x.segment.stop, tile, x.block.row)


@triton.jit
def _scores(reader: tl.tensor, writer: tl.tensor, visible: tl.tensor) -> tl.tensor:
    return masked(tl.dot(reader, writer.T).to(tl.bfloat16), visible)


@triton.jit
def fused_step(
    state: tl.tensor,
    x: ScanRows,
    out: Value,
    states: Value,
    updates: Value,
    step: tl.tensor,
    strict: tl.tensor,
    DECAY: tl.constexpr,
    REVERSE: tl.constexpr,
) -> tl.tensor:
    """A mild chunk in bfloat16, scores included. They stay in registers as the state is `[K, V]`.

    `strict` is `x.triangle` without its diagonal.
    """
    CHUNK: tl.constexpr = strict.shape[0]
    K: tl.constexpr = state.shape[0]
    slot, start, stop = _chunk(x, step, REVERSE)
    v = load_tile(x.v, start, stop, CHUNK, state.shape[1], CLEAR=False, column=x.block.row)
    _keep_state(states, x, slot, state)
    total = load_totals(open_rows(x.totals, slot, x.block.head), 0, K)
    g = log_decay(load_tile(x.w, start, stop, CHUNK, K, CLEAR=False), stop - start, DECAY)
    if REVERSE:
        entering, leaving = exp(0.5 * total), exp(0.5 * total)
        sums = token_sums(centred_weights(strict, start), split(g, v.dtype)) * LOG2E
    else:
        entering, leaving = state_factors(load_row(x.w_rows, start, K), total, CHUNK, DECAY)
        summed = without_first_token(x.triangle)
        sums = token_sums(ones_under(summed, start), split(g, v.dtype)) * LOG2E + headroom(CHUNK)
    state *= entering[:, None]
    rounded = state.to(tl.bfloat16)
    k = (load_tile(x.k, start, stop, CHUNK, K, CLEAR=False) * tl.exp2(-sums)).to(tl.bfloat16)
    b = (load_tile(x.b, start, stop, CHUNK, K, CLEAR=False) * tl.exp2(-sums)).to(tl.bfloat16)
    q = load_tile(x.q, start, stop, CHUNK, K, CLEAR=False) * tl.exp2(sums)
    q = (q * x.scale if REVERSE else q).to(tl.bfloat16)
    a = load_tile(x.a, start, stop, CHUNK, K, CLEAR=False)
    a = (a * tl.exp2(sums - g.to(tl.float32) * LOG2E)).to(tl.bfloat16)
    if REVERSE:
        q, k, a, b = k, q, b, a

    state = tl.dot(k.T, v, state)
    recalled = tl.dot(a, rounded)
    recalled = tl.dot(_scores(a, k, x.triangle if REVERSE else strict), v, recalled).to(tl.bfloat16)
    packed = load_tile(x.inverses, start, stop, CHUNK, CHUNK, CLEAR=False)
    u = tl.dot(masked(packed, x.triangle), recalled)
    u = tl.dot(masked(packed.T, x.triangle), recalled, u).to(tl.bfloat16)
    _write(updates, x, start, u)
    if out is not None:
        o = tl.dot(q, rounded)
        o = tl.dot(_scores(q, k, x.triangle), v, o)
        o = tl.dot(_scores(q, b, strict if REVERSE else x.triangle), u, o)
        _write(out, x, start, o if REVERSE else o * x.scale)
    return tl.dot(b.T, u, state) * leaving[:, None]


@triton.jit
def _decayed(
    rows: Value, start: tl.tensor, stop: tl.tensor, factor: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    """An operand times its factor, both as `[K, chunk]`."""
    tile = widened(load_tile(rows, start, stop, factor.shape[1], factor.shape[0], CLEAR=False))
    return as_operand(tile.T * factor, tile.dtype, PRECISION)


@triton.jit
def _stored(
    rows: Value, start: tl.tensor, stop: tl.tensor, CHUNK: tl.constexpr, REVERSE: tl.constexpr
) -> tl.tensor:
    """Through a pointer, only the 16×16 blocks on and below the diagonal are read."""
    if isinstance(rows[0], tl.tensor_descriptor):
        tile = load_tile(rows, start, stop, CHUNK, CHUNK, CLEAR=False)
    else:
        i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
        inside = (start + i < stop) & (j // 16 <= i // 16)
        tile = tl.load(rows.base + (start + i) * rows.stride + j, inside, 0)
    if not REVERSE:
        tile = tile.T
    return tile


@triton.jit
def _prefetch(x: ScanRows, start: tl.tensor, stop: tl.tensor, K: tl.constexpr) -> None:
    """Request a step's tiles together. Loads that are not pipelined would wait one by one."""
    CHUNK: tl.constexpr = x.triangle.shape[0]
    i, half = tl.arange(0, CHUNK)[:, None], tl.arange(0, 2)[None, :]
    index, sources = (
        tl.minimum(start + i, stop - 1),
        (x.q, x.k, x.a, x.b, x.inverses, x.qk, x.qb, x.ak),
    )
    for n in tl.static_range(len(sources)):
        if not isinstance(sources[n][0], tl.tensor_descriptor):
            # In a matrix, the first half of the rows has nothing in the second half of the columns.
            column = half * (K // 2) if n < 4 else half * (i & CHUNK // 2)
            prefetch(sources[n][0] + index * sources[n][1] + column)


@triton.jit
def stored_step(
    state: tl.tensor,
    x: ScanRows,
    out: Value,
    states: Value,
    updates: Value,
    step: tl.tensor,
    before: tl.tensor,
    NUMERICS: tl.constexpr,
    REVERSE: tl.constexpr,
) -> tl.tensor:
    """Any chunk, from its stored scores. Rows decay from its start or to its end, with no anchor.

    Everything is transposed, so that eight warps can share the `[V, K]` state and repeat no work.
    `before` has ones in the strict lower triangle.
    """
    PRECISION: tl.constexpr = NUMERICS.precision
    CHUNK: tl.constexpr = before.shape[0]
    K: tl.constexpr = state.shape[1]
    slot, start, stop = _chunk(x, step, REVERSE)
    w = load_tile(x.w, start, stop, CHUNK, K, CLEAR=False).T
    v = load_tile(x.v, start, stop, CHUNK, state.shape[0], CLEAR=False, column=x.block.row).T
    if tl.float16 == NUMERICS.dtype:
        _prefetch(x, start, stop, K)
    g = log_decay(w, stop - start, NUMERICS.decay, FLOOR=True, AXIS=1)
    parts, rounded, v = split(g, NUMERICS.dtype), wide_operand(state, NUMERICS), widened(v)
    _keep_state(states, x, slot, rounded.T)

    reach = token_sums(before if REVERSE else before.T, parts, ON_RIGHT=True)
    a = _decayed(x.b if REVERSE else x.a, start, stop, exp(reach), PRECISION)
    recalled = tl.dot(rounded, a, input_precision=PRECISION)
    if out is not None:
        factor = exp(reach) if REVERSE else exp(reach + g)
        q = _decayed(x.k if REVERSE else x.q, start, stop, factor, PRECISION)
        o = tl.dot(rounded, q, input_precision=PRECISION)
        o = tl.dot(v, _stored(x.qk, start, stop, CHUNK, REVERSE), o, input_precision=PRECISION)
    scores = _stored(x.qb if REVERSE else x.ak, start, stop, CHUNK, REVERSE)
    recalled = as_operand(
        tl.dot(v, scores, recalled, input_precision=PRECISION), v.dtype, PRECISION
    )
    if v.dtype == tl.bfloat16:
        packed = load_tile(x.inverses, start, stop, CHUNK, CHUNK, CLEAR=False)
        u = tl.dot(recalled, masked(packed, x.triangle).T)
        u = tl.dot(recalled, masked(packed.T, x.triangle).T, u)
    else:
        u = tl.dot(
            recalled, _stored(x.inverses, start, stop, CHUNK, REVERSE), input_precision=PRECISION
        )
    u = wide_operand(u, NUMERICS)
    _write(updates, x, start, u.T)
    if out is not None:
        scores = _stored(x.ak if REVERSE else x.qb, start, stop, CHUNK, REVERSE)
        o = tl.dot(u, scores, o, input_precision=PRECISION)
        _write(out, x, start, to_type(o if REVERSE else o * x.scale, NUMERICS.dtype).T)

    state *= exp(load_totals(open_rows(x.totals, slot, x.block.head), 0, K))[None, :]
    reach = token_sums(before.T if REVERSE else before, parts, ON_RIGHT=True)
    factor = exp(reach + g) * x.scale if REVERSE else exp(reach)
    k = _decayed(x.q if REVERSE else x.k, start, stop, factor, PRECISION)
    b = _decayed(x.a if REVERSE else x.b, start, stop, exp(reach), PRECISION)
    state = tl.dot(v, k.T, state, input_precision=PRECISION)
    return tl.dot(u, b.T, state, input_precision=PRECISION)
