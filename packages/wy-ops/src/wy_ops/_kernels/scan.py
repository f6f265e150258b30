"""The scan over chunks, in order. A program holds some of a head's values.

    U = T β(V − γ KS)      O = γ QS + PU      S' = γ_end S + Kᵀ(ρ U)

Everything is held transposed, so that the state stays in registers as a product's left operand.
One kernel serves three uses: the output; S and U again, for the backward; and the maps of segments.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import operand, pointer_operand
from ops_common._kernels.tile import Value, as_operand, load_tile, open_rows, store_tile, widened
from ops_common._linear._kernels.segments import SIZES, segment_at
from ops_common._linear._kernels.state_io import (
    first_state,
    is_idle,
    leave_state,
    own_block,
    state_operand,
)
from ops_common._runtime.configs import Config
from ops_common._runtime.sizes import cdiv
from wy_ops._kernels.operands import Operands, Scratch
from wy_ops._kernels.vectors import (
    BETA,
    KEY_READ,
    KEY_WRITE,
    QUERY_READ,
    load_vector,
    open_vectors,
    remembered_chunks,
    total_decay,
)


@triton.jit(do_not_specialize=[*SIZES, "group", "blocks"])
def _wy_scan(
    q: Value,
    k: Value,
    v: Value,
    vectors: tl.tensor,
    matrices: Value,
    initial: Value,
    carried: Value,
    out: Value,
    final: Value,
    states: Value,
    updates: Value,
    maps: Value,
    offsets: Value,
    bounds: Value,
    length: tl.tensor,
    sequences: tl.tensor,
    span: tl.tensor,
    uncut: tl.tensor,
    cuts: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    blocks: tl.tensor,
    height: tl.tensor,
    CHUNK: tl.constexpr,
    VALUES: tl.constexpr,
    K: tl.constexpr,
    PRECISION: tl.constexpr,
    FORGETS: tl.constexpr,
) -> None:
    MAPPING: tl.constexpr = maps is not None
    block = own_block(heads, blocks, height, VALUES)
    head, row = block.head, block.row
    segment = segment_at(
        block.index, offsets, bounds, length, sequences, span, uncut, cuts, CHUNK, MAPPING
    )
    if is_idle(segment, block) if MAPPING else ~segment.exists:
        return
    state = first_state(initial, carried, segment, block, VALUES, K, MAPPING, REVERSE=False)

    keys, values = open_rows(k, segment.batch, head // group), open_rows(v, segment.batch, head)
    skipped, steps = 0, tl.cdiv(segment.stop - segment.start, CHUNK)
    if FORGETS:
        last = open_vectors(vectors, segment.slot + steps - 1, head, heads, CHUNK)
        skipped = steps - remembered_chunks(last, -heads, steps, tl.arange(0, 128), CHUNK)
        if skipped > 0:
            state = tl.zeros_like(state)
            skipped = tl.where(block.identity_row < 0, skipped, steps)
    for step in range(skipped, steps):
        slot, start, stop = segment.slot + step, segment.start + step * CHUNK, segment.stop
        factors = open_vectors(vectors, slot, head, heads, CHUNK)
        pair = open_rows(matrices, slot, head)
        k_tile = widened(load_tile(keys, start, stop, CHUNK, K, CLEAR=False))
        v_tile = load_tile(values, start, stop, CHUNK, VALUES, CLEAR=False, column=row)
        inverse = load_tile(pair, 0, CHUNK, CHUNK, CHUNK, CLEAR=False)

        rounded = as_operand(state, k_tile.dtype, PRECISION)
        if states is not None:
            store_tile(open_rows(states, slot, head), row, height, rounded)
        recalled = tl.dot(rounded, k_tile.T, input_precision=PRECISION)
        if out is not None:
            queries = open_rows(q, segment.batch, head // group)
            q_tile = widened(load_tile(queries, start, stop, CHUNK, K, CLEAR=False))
            o = tl.dot(rounded, q_tile.T, input_precision=PRECISION)
        residual = v_tile.T - recalled * load_vector(factors, KEY_READ, CHUNK)[None, :]
        residual *= load_vector(factors, BETA, CHUNK)[None, :]
        residual = as_operand(residual, k_tile.dtype, PRECISION)
        u = tl.dot(residual, inverse.T, input_precision=PRECISION)
        rounded_u = as_operand(u, k_tile.dtype, PRECISION)

        if updates is not None:
            store_tile(open_rows(updates, slot, head), 0, CHUNK, rounded_u.T, row)
        if out is not None:
            scores = load_tile(pair, CHUNK, 2 * CHUNK, CHUNK, CHUNK, CLEAR=False)
            o *= load_vector(factors, QUERY_READ, CHUNK)[None, :]
            o = tl.dot(rounded_u, scores.T, o, input_precision=PRECISION)
            store_tile(open_rows(out, segment.batch, head), start, stop, o.to(v_tile.dtype).T, row)
        written = u * load_vector(factors, KEY_WRITE, CHUNK)[None, :]
        written = as_operand(written, k_tile.dtype, PRECISION)
        state *= total_decay(factors, CHUNK)
        state = tl.dot(written, k_tile, state, input_precision=PRECISION)

    leave_state(state, final, carried, maps, segment, block, MAPPING, REVERSE=False)


def _launch(
    x: Operands, config: Config, initial: Tensor | None, segments: int, blocks: int, **outputs: Any
) -> None:
    values = config.resident
    launch(
        _wy_scan,
        (segments * x.heads * blocks,),
        k=x.tokens(x.k, config),
        v=x.tokens(x.v, config, values),
        vectors=x.vectors,
        matrices=operand(x.matrices, x.chunks.size, config.descriptors),
        initial=state_operand(initial),
        carried=pointer_operand(x.carried),
        **dict.fromkeys(["q", "out", "final", "states", "updates", "maps"]) | outputs,
        group=x.group,
        blocks=blocks,
        height=x.value,
        VALUES=values,
        FORGETS="maps" in outputs and x.l2norm,
        **x.segment_arguments,
        **x.constants,
        **config.options,
    )


def map_segments(x: Operands, initial: Tensor | None) -> None:
    config = x.config("wy.map")
    if twin := x.twin(config, "scan"):
        twin.scan(x, x.v, initial, x.carried, False)
        return
    values = config.resident
    blocks = cdiv(x.value, values) + cdiv(x.key, values)
    _launch(x, config, initial, x.cuts.indices, blocks, maps=pointer_operand(x.maps))


def scan(x: Operands, initial: Tensor | None, out: Tensor, final: Tensor | None) -> None:
    config = x.config("wy.scan")
    if twin := x.twin(config, "scan"):
        twin.scan(x, x.v, initial, x.carried, False, out=out, wanted=final)
        return
    values = config.resident
    _launch(
        x,
        config,
        initial,
        x.segments,
        cdiv(x.value, values),
        q=x.tokens(x.q, config),
        out=x.tokens(out, config, values),
        final=state_operand(final),
    )


def rescan(x: Operands, initial: Tensor | None, scratch: Scratch) -> None:
    config = x.config("wy.rescan")
    if twin := x.twin(config, "scan"):
        twin.scan(x, x.v, initial, x.carried, False, states=scratch.states, updates=scratch.updates)
        return
    values = config.resident
    _launch(
        x,
        config,
        initial,
        x.segments,
        cdiv(x.value, values),
        states=x.states(scratch.states, config, values),
        updates=operand(scratch.updates, x.chunks.size, config.descriptors, values),
    )
