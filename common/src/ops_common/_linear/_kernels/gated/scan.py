"""The forward scan over chunks. A program holds a block of value columns of one head's state.

    U = T β(V − γ KS)      O = γ QS + PU      S' = γ_end S + Kᵀ(ρ U)

For KDA, γ and ρ have an entry for each key channel and come folded into `Keys`.

Everything is held transposed, so that the state stays in registers as a product's left operand.
One kernel has three uses, each with its config: `scan` writes the output, `rescan` recomputes S and
U for the backward, and `map` is the first pass over a split sequence.
"""

import triton
import triton.language as tl

from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import operand, pointer_operand
from ops_common._kernels.tile import Value, as_operand, load_tile, open_rows, store_tile, widened
from ops_common._linear._kernels.call import Scan
from ops_common._linear._kernels.gated.call import GatedCall
from ops_common._linear._kernels.gated.vectors import (
    BETA,
    KEY_READ,
    KEY_WRITE,
    QUERY_READ,
    chunks_until_decayed,
    load_vector,
    open_vectors,
    row_count,
    total_decay,
)
from ops_common._linear._kernels.segments import SIZES, Packing, segment_at
from ops_common._linear._kernels.state_io import (
    StateIO,
    first_state,
    interval_count,
    interval_steps,
    is_idle,
    keep_checkpoint,
    leave_state,
    own_block,
)
from ops_common._runtime.sizes import cdiv


@triton.jit(do_not_specialize=[*SIZES, "group", "blocks"])
def _wy_scan(
    q: Value,
    k: Value,
    k_written: Value,
    v: Value,
    vectors: tl.tensor,
    matrices: Value,
    out: Value,
    states: Value,
    updates: Value,
    state_io: StateIO,
    packing: Packing,
    length: tl.tensor,
    sequences: tl.tensor,
    span: tl.tensor,
    max_unsplit: tl.tensor,
    splits: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    blocks: tl.tensor,
    height: tl.tensor,
    CHUNK: tl.constexpr,
    VALUES: tl.constexpr,
    K: tl.constexpr,
    PRECISION: tl.constexpr,
    FIRST_PASS: tl.constexpr,
    SKIP_DECAYED: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = None if k_written is None else K
    # Triton 3.6 loses a parameter's nested constexprs at a branch, so make them values first.
    state_io = StateIO(*state_io)
    block = own_block(heads, blocks, height, VALUES)
    head, row = block.head, block.row
    segment = segment_at(
        block.index, packing, length, sequences, span, max_unsplit, splits, CHUNK, FIRST_PASS
    )
    if is_idle(segment, block) if FIRST_PASS else ~segment.exists:
        return
    state = first_state(state_io, segment, block, VALUES, K, FIRST_PASS, REVERSE=False)

    keys, values = open_rows(k, segment.batch, head // group), open_rows(v, segment.batch, head)
    skipped, steps = 0, tl.cdiv(segment.stop - segment.start, CHUNK)
    if SKIP_DECAYED:
        last = open_vectors(vectors, segment.slot + steps - 1, head, heads, CHUNK)
        skipped = steps - chunks_until_decayed(last, -heads, steps, tl.arange(0, 128), CHUNK)
        if skipped > 0:
            state = tl.zeros_like(state)
            skipped = tl.where(block.identity_row < 0, skipped, steps)
    for interval in tl.range(interval_count(state_io, segment, span), disable_licm=True):
        first, end = interval_steps(state_io, segment, span, interval, CHUNK)
        for step in range(skipped if SKIP_DECAYED else first, end):
            slot, start, stop = segment.slot + step, segment.start + step * CHUNK, segment.stop
            factors = open_vectors(vectors, slot, head, heads, CHUNK, row_count(CHUNK, CHANNELS))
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
                store_tile(
                    open_rows(out, segment.batch, head), start, stop, o.to(v_tile.dtype).T, row
                )
            written = u * load_vector(factors, KEY_WRITE, CHUNK)[None, :]
            written = as_operand(written, k_tile.dtype, PRECISION)
            state *= total_decay(factors, CHUNK, CHANNELS)
            if k_written is not None:
                rows = open_rows(k_written, segment.batch, head)
                k_tile = load_tile(rows, start, stop, CHUNK, K, CLEAR=False)
            state = tl.dot(written, k_tile, state, input_precision=PRECISION)
        keep_checkpoint(state, state_io, block, segment.slot + end - 1)

    leave_state(state, state_io, segment, block, FIRST_PASS, REVERSE=False)


def launch_scan(x: GatedCall, scan: Scan) -> None:
    use = "map" if scan.first_pass else "rescan" if scan.out is None else "scan"
    config = x.config(f"{x.RULE}.{use}")
    if twin := x.scan_twin(config):
        twin.launch_scan(x, scan)
        return
    values, chunk = config.resident, x.chunks.size
    blocks = cdiv(x.value, values) + (cdiv(x.key, values) if scan.first_pass else 0)
    launch(
        _wy_scan,
        (x.segments(scan) * x.heads * blocks,),
        q=None if scan.out is None else x.tokens(x.keys.q, config),
        k=x.tokens(x.keys.k, config),
        k_written=x.tokens(x.keys.written, config),
        v=x.tokens(x.v, config, values),
        matrices=operand(x.matrices, chunk, config.descriptors),
        out=x.tokens(scan.out, config, values),
        states=x.states(scan.states, config, values),
        updates=operand(scan.updates, chunk, config.descriptors, values),
        state_io=x.state_io(scan, pointer_operand),
        blocks=blocks,
        VALUES=values,
        FIRST_PASS=scan.first_pass,
        SKIP_DECAYED=scan.first_pass and x.skips_decayed,
        **x.scan_arguments,
        **x.constants,
        **config.options,
    )
