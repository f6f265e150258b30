"""A hard chunk's matrices, by `subchunk_decay`. At each level, for the pairs of that level:

Aqk = PPᵀ      Aqb = PRᵀ      Aak = RPᵀ      Aab = RRᵀ
"""

import triton
import triton.language as tl

from dplr_ops._kernels.decay import (
    ChunkDecay,
    log_decay,
    split,
    token_sums,
    wide_operand,
    wide_ranged,
)
from dplr_ops._kernels.inverse import (
    BEYOND_FLOAT16,
    LARGEST_ENTRY,
    entry_sizes,
    invert,
    least_hard,
    overflowed,
    pack_inverse,
)
from dplr_ops._kernels.operands import Factors, Operands
from dplr_ops._kernels.subchunk_decay import (
    level_at,
    level_count,
    own_items,
    pair_levels,
    pinned_zeros,
)
from dplr_ops._kernels.triangles import lag
from ops_common._kernels.launcher import launch
from ops_common._kernels.tile import Value, exp, load_tile, open_rows, rounded_operand, store_tile
from ops_common._linear._kernels.chunks import chunk_at


@triton.jit
def _matrices(
    rows: Factors,
    scale: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    CHUNK: tl.constexpr,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
    NUMERICS: tl.constexpr,
) -> Value:
    """Aqk, Aqb, Aak, Aab, and the largest entry of a and b."""
    PRECISION: tl.constexpr = NUMERICS.precision
    Aab = tl.zeros([CHUNK, CHUNK], tl.float32)
    Aqk = wide_ranged(Aab, NUMERICS.dtype)
    mixed, largest = Aqk, tl.zeros([CHUNK], tl.float32)
    own_k, own_b = largest, largest
    for column in tl.range(0, K, COLUMNS, num_stages=1, disable_licm=True):
        w = load_tile(rows.w, start, stop, CHUNK, COLUMNS, CLEAR=False, column=column)
        q = load_tile(rows.q, start, stop, CHUNK, COLUMNS, CLEAR=False, column=column) * scale
        k = load_tile(rows.k, start, stop, CHUNK, COLUMNS, CLEAR=False, column=column)
        a = load_tile(rows.a, start, stop, CHUNK, COLUMNS, CLEAR=False, column=column)
        b = load_tile(rows.b, start, stop, CHUNK, COLUMNS, CLEAR=False, column=column)
        g = log_decay(w, stop - start, NUMERICS.decay, FLOOR=True)
        own_k += tl.sum(q * k, 1)
        own_b += tl.sum(q * b, 1)
        largest = tl.maximum(largest, tl.max(entry_sizes(a, b), 1))
        early, parts = (
            wide_ranged(q * exp(g.to(tl.float32)), NUMERICS.dtype),
            split(g, NUMERICS.dtype),
        )
        levels = pair_levels(CHUNK, start + column)
        like = pinned_zeros(levels, parts, NUMERICS.dtype)
        early, k, a, b = early + like, k + like, a + like, b + like
        for index in tl.range(1, level_count(CHUNK) + 1, num_stages=1, disable_licm=True):
            level = level_at(levels, index)
            factor = exp(token_sums(level.to_middle, parts))
            P = wide_operand((early * level.later + k * level.earlier) * factor, NUMERICS)
            R = wide_operand((a * level.later + b * level.earlier) * factor, NUMERICS)
            Aqk += level.pairs * wide_ranged(
                tl.dot(P, P.T, input_precision=PRECISION), NUMERICS.dtype
            )
            mixed += level.pairs * wide_ranged(
                tl.dot(P, R.T, input_precision=PRECISION), NUMERICS.dtype
            )
            Aab += level.pairs * tl.dot(R, R.T, input_precision=PRECISION)
    apart = lag(CHUNK)
    Aqk = tl.where(apart > 0, Aqk, tl.where(apart == 0, own_k[:, None], 0.0))
    Aqb = tl.where(apart > 0, mixed, tl.where(apart == 0, own_b[:, None], 0.0))
    Aak = tl.where(apart < 0, mixed, 0.0).to(mixed.dtype).T
    if tl.float16 == NUMERICS.dtype:
        Aqk, Aqb = rounded_operand(Aqk, PRECISION), rounded_operand(Aqb, PRECISION)
        Aak = rounded_operand(Aak, PRECISION)
    return Aqk, Aqb, Aak, Aab, tl.max(largest)


@triton.jit(do_not_specialize=["length", "heads", "items", "group", "forward", "least"])
def _dplr_levels(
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
    items: tl.tensor,
    group: tl.tensor,
    forward: tl.tensor,
    least: tl.tensor,
    CHUNK: tl.constexpr,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
    NUMERICS: tl.constexpr,
) -> None:
    first, end = own_items(decay.hard, items, group, tl.arange(0, 32), least)
    scale = tl.cast(scale, tl.float32)
    for item in tl.range(first, end, num_stages=1, disable_licm=True):
        if tl.load(decay.hard + item) >= least:
            batch, start, stop = chunk_at(item // heads, chunk_bounds, length, CHUNK)
            head = item % heads
            rows = Factors(
                open_rows(q, batch, head),
                open_rows(k, batch, head),
                open_rows(a, batch, head),
                open_rows(b, batch, head),
                open_rows(w, batch, head),
            )
            Aqk, Aqb, Aak, Aab, largest = _matrices(
                rows, scale, start, stop, CHUNK, K, COLUMNS, NUMERICS
            )
            store_tile(open_rows(qk, batch, head), start, stop, Aqk)
            store_tile(open_rows(qb, batch, head), start, stop, Aqb)
            store_tile(open_rows(ak, batch, head), start, stop, Aak)
            if forward != 0:
                inverse = invert(
                    Aab, "fp16" if tl.bfloat16 == NUMERICS.dtype else NUMERICS.precision
                )
                if tl.bfloat16 == NUMERICS.dtype and overflowed(inverse) | (
                    largest > LARGEST_ENTRY
                ):
                    inverse = invert(Aab, NUMERICS.precision)
                store_tile(
                    open_rows(inverses, batch, head),
                    start,
                    stop,
                    pack_inverse(inverse, NUMERICS.dtype),
                )


def prepare_hard(x: Operands, forward: bool) -> None:
    config = x.config("dplr.levels")
    if twin := x.twin(config, "levels"):
        twin.prepare_hard(x, forward)
        if not forward:
            return
    programs, groups = x.hard_groups
    launch(
        _dplr_levels,
        (programs,),
        **x.factors(config, config.streamed),
        **x.matrices(config),
        **x.shared() | ({"scale": 1.0} if forward else {}),
        **x.chunks.arguments,
        **groups,
        forward=int(forward),
        least=BEYOND_FLOAT16.value if twin else least_hard(not forward),
        K=x.width,
        COLUMNS=config.streamed,
        **config.options,
    )
