"""A mild chunk's matrices, which need no state, and each chunk's `chunk_kind`.

    Aqk, Aqb = lower(q̃k̃ᵀ), lower(q̃b̃ᵀ)      Aak = strict(ãk̃ᵀ)      T = (I − strict(ãb̃ᵀ))⁻¹

A chunk is hard if its decay is too strong to anchor. For bfloat16 the inverse is taken in
float16, so a chunk is also hard if that overflows, or if a or b is so large that what underflows
could matter. What is written for a hard chunk is meaningless, and `levels` replaces it.
"""

import triton
import triton.language as tl

from dplr_ops._kernels.decay import (
    MILD,
    MILD_FIRST,
    ChunkDecay,
    headroom,
    log_decay,
    split,
    token_sums,
    wide_operand,
)
from dplr_ops._kernels.inverse import (
    LARGEST_ENTRY,
    chunk_kind,
    entry_sizes,
    invert,
    overflowed,
    pack_inverse,
)
from dplr_ops._kernels.operands import Operands
from dplr_ops._kernels.triangles import after_first_token, lag, ones_under
from ops_common._kernels.launcher import launch
from ops_common._kernels.tile import (
    LOG2E,
    Value,
    gather_rows,
    load_tile,
    open_rows,
    rounded_operand,
    store_tile,
)
from ops_common._linear._kernels.chunks import chunk_at


@triton.jit(do_not_specialize=["length", "heads"])
def _dplr_prepare(
    q: Value,
    k: Value,
    a: Value,
    b: Value,
    w: Value,
    inverses: Value,
    qk: Value,
    qb: Value,
    ak: Value,
    decay: ChunkDecay,
    scale: tl.float32,
    chunk_bounds: Value,
    length: tl.tensor,
    heads: tl.tensor,
    CHUNK: tl.constexpr,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
    INVERT: tl.constexpr,
    SCORE: tl.constexpr,
    NUMERICS: tl.constexpr,
) -> None:
    PRECISION: tl.constexpr = NUMERICS.precision
    HALF: tl.constexpr = tl.bfloat16 == NUMERICS.dtype
    slot, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    batch, start, stop = chunk_at(slot, chunk_bounds, length, CHUNK)
    q, k, a = open_rows(q, batch, head), open_rows(k, batch, head), open_rows(a, batch, head)
    b, w, totals = (
        open_rows(b, batch, head),
        open_rows(w, batch, head),
        open_rows(decay.totals, slot, head),
    )
    Aqk, Aqb = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, CHUNK], tl.float32)
    Aak, Aab, largest = Aqk, Aqb, tl.zeros([CHUNK], tl.float32)
    summed = after_first_token(CHUNK)
    for column in range(0, K, COLUMNS):
        w_tile = load_tile(w, start, stop, CHUNK, COLUMNS, CLEAR=False, column=column)
        a_tile = load_tile(a, start, stop, CHUNK, COLUMNS, CLEAR=False, column=column)
        b_tile = load_tile(b, start, stop, CHUNK, COLUMNS, CLEAR=False, column=column)
        if SCORE:
            k_tile = load_tile(k, start, stop, CHUNK, COLUMNS, CLEAR=False, column=column)
            q_tile = load_tile(q, start, stop, CHUNK, COLUMNS, CLEAR=False, column=column)
        g = log_decay(w_tile, stop - start, NUMERICS.decay)
        sums = token_sums(ones_under(summed, start + column), split(g, NUMERICS.dtype))
        if INVERT:
            columns = column + tl.arange(0, COLUMNS)
            tl.store(totals.base + columns, tl.sum(g.to(tl.float32), 0), columns < totals.width)
            sizes = tl.abs(sums) * (32.0 / tl.maximum(stop - start, 1))
            if HALF:
                sizes = tl.maximum(sizes, entry_sizes(a_tile, b_tile) * (MILD / LARGEST_ENTRY))
            largest = tl.maximum(largest, tl.max(sizes, 1))
        sums = sums * LOG2E + headroom(CHUNK)
        a_tile = wide_operand(a_tile * tl.exp2(sums - g.to(tl.float32) * LOG2E), NUMERICS)
        b_tile = wide_operand(b_tile * tl.exp2(-sums), NUMERICS)
        if INVERT:
            Aab = tl.dot(a_tile, b_tile.T, Aab, input_precision=PRECISION)
        if SCORE:
            k_tile = wide_operand(k_tile * tl.exp2(-sums), NUMERICS)
            q_tile = wide_operand(q_tile * tl.exp2(sums), NUMERICS)
            Aak = tl.dot(a_tile, k_tile.T, Aak, input_precision=PRECISION)
            Aqk = tl.dot(q_tile, k_tile.T, Aqk, input_precision=PRECISION)
            Aqb = tl.dot(q_tile, b_tile.T, Aqb, input_precision=PRECISION)

    if INVERT:
        first = tl.zeros([1], tl.int32) + start
        first = gather_rows(open_rows(decay.w_rows, batch, head), first, first < stop, K)
    if SCORE:
        apart = lag(CHUNK)
        if not INVERT:
            Aqk, Aqb = Aqk * tl.cast(scale, tl.float32), Aqb * tl.cast(scale, tl.float32)
        Aqk, Aqb = tl.where(apart >= 0, Aqk, 0.0), tl.where(apart >= 0, Aqb, 0.0)
        Aak = tl.where(apart > 0, Aak, 0.0)
        if tl.float16 == NUMERICS.dtype:
            Aqk, Aqb = rounded_operand(Aqk, PRECISION), rounded_operand(Aqb, PRECISION)
            Aak = rounded_operand(Aak, PRECISION)
        store_tile(open_rows(qk, batch, head), start, stop, Aqk)
        store_tile(open_rows(qb, batch, head), start, stop, Aqb)
        store_tile(open_rows(ak, batch, head), start, stop, Aak)
    if INVERT:
        first = log_decay(first, stop - start, NUMERICS.decay).to(tl.float32)
        is_hard = (tl.max(largest) > MILD) | (tl.max(tl.abs(first)) > MILD_FIRST)
        if not is_hard:
            inverse = invert(Aab, "fp16" if HALF else PRECISION)
            store_tile(
                open_rows(inverses, batch, head), start, stop, pack_inverse(inverse, NUMERICS.dtype)
            )
            is_hard = overflowed(inverse)
        tl.store(decay.hard + tl.program_id(0), chunk_kind(is_hard, stop - start))


def prepare(x: Operands, forward: bool, fused: bool) -> None:
    """The backward has T and the kinds, and needs the scores times the scale.

    A `fused` scan needs no scores.
    """
    config = x.config("dplr.invert" if fused else "dplr.prepare")
    if twin := x.twin(config, "prepare"):
        twin.prepare(x)
        return
    launch(
        _dplr_prepare,
        (x.items,),
        **x.factors(config.pointers(config.stages == 1), config.streamed),
        **x.matrices(config.pointers(x.saved.inverses.itemsize == 4)),
        **x.shared(first_w=True),
        **x.chunks.arguments,
        K=x.width,
        COLUMNS=config.streamed,
        INVERT=forward,
        SCORE=not fused,
        **config.options,
    )
