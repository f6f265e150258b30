"""The scan over chunks, backwards. H is the gradient of a chunk's outgoing state.

    Z = Tᵀ(PᵀdO + ρ KH)      dV = β Z      dS = γ_end H + Qᵀ(γ dO) − Kᵀ(γ dV)

In rows where β is small it stores Z instead of dV, for the rule's gradients to finish. As in
`scan`, everything is held transposed. With `dv` None, it is the first pass over a split sequence.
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
    divisible,
    load_vector,
    open_vectors,
    row_count,
    total_decay,
)
from ops_common._linear._kernels.segments import SIZES, Packing, segment_at
from ops_common._linear._kernels.state_io import StateIO, first_state, leave_state, own_block
from ops_common._runtime.sizes import cdiv


@triton.jit(do_not_specialize=[*SIZES, "group", "blocks"])
def _wy_reverse_scan(
    q: Value,
    k: Value,
    k_written: Value,
    d_out: Value,
    vectors: tl.tensor,
    matrices: Value,
    dv: Value,
    d_states: Value,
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
    SKIP_DECAYED: tl.constexpr,
) -> None:
    FIRST_PASS: tl.constexpr = dv is None
    CHANNELS: tl.constexpr = None if k_written is None else K
    block = own_block(heads, blocks, height, VALUES)
    head, row = block.head, block.row
    segment = segment_at(
        block.index,
        packing,
        length,
        sequences,
        span,
        max_unsplit,
        splits,
        CHUNK,
        AFTER_SPLIT=FIRST_PASS,
    )
    if ~segment.exists:
        return
    grad = first_state(state_io, segment, block, VALUES, K, FIRST_PASS, REVERSE=True)

    queries = open_rows(q, segment.batch, head // group)
    keys = open_rows(k, segment.batch, head // group)
    incoming = open_rows(d_out, segment.batch, head)
    steps = tl.cdiv(segment.stop - segment.start, CHUNK)
    if SKIP_DECAYED:
        first = open_vectors(vectors, segment.slot, head, heads, CHUNK)
        needed = chunks_until_decayed(first, heads, steps, tl.arange(0, 128), CHUNK)
        grad, steps = tl.where(needed < steps, 0.0, grad), needed
    for done in range(steps):
        step = steps - 1 - done
        slot, start, stop = segment.slot + step, segment.start + step * CHUNK, segment.stop
        factors = open_vectors(vectors, slot, head, heads, CHUNK, row_count(CHUNK, CHANNELS))
        pair = open_rows(matrices, slot, head)
        q_tile = widened(load_tile(queries, start, stop, CHUNK, K, CLEAR=False))
        k_tile = widened(load_tile(keys, start, stop, CHUNK, K, CLEAR=False))
        do = load_tile(incoming, start, stop, CHUNK, VALUES, CLEAR=False, column=row).T
        do = do.to(k_tile.dtype)
        inverse = load_tile(pair, 0, CHUNK, CHUNK, CHUNK, CLEAR=False)
        scores = load_tile(pair, CHUNK, 2 * CHUNK, CHUNK, CHUNK, CLEAR=False)

        rounded = as_operand(grad, k_tile.dtype, PRECISION)
        if not FIRST_PASS:
            store_tile(open_rows(d_states, slot, head), row, height, rounded)
        written = k_tile
        if k_written is not None:
            written = load_tile(
                open_rows(k_written, segment.batch, head), start, stop, CHUNK, K, CLEAR=False
            )
        du = tl.dot(rounded, written.T, input_precision=PRECISION)
        du *= load_vector(factors, KEY_WRITE, CHUNK)[None, :]
        du = tl.dot(do, scores, du, input_precision=PRECISION)
        z = tl.dot(as_operand(du, k_tile.dtype, PRECISION), inverse, input_precision=PRECISION)
        beta = load_vector(factors, BETA, CHUNK)
        if not FIRST_PASS:
            rows = open_rows(dv, segment.batch, head)
            scaled = z * tl.where(divisible(beta), beta, 1.0)[None, :]
            store_tile(rows, start, stop, as_operand(scaled, k_tile.dtype, PRECISION).T, row)

        read = do * load_vector(factors, QUERY_READ, CHUNK)[None, :]
        read = as_operand(read, k_tile.dtype, PRECISION)
        erased = z * (-beta * load_vector(factors, KEY_READ, CHUNK))[None, :]
        erased = as_operand(erased, k_tile.dtype, PRECISION)
        grad *= total_decay(factors, CHUNK, CHANNELS)
        grad = tl.dot(read, q_tile, grad, input_precision=PRECISION)
        grad = tl.dot(erased, k_tile, grad, input_precision=PRECISION)

    leave_state(grad, state_io, segment, block, FIRST_PASS, REVERSE=True)


def launch_reverse_scan(x: GatedCall, scan: Scan) -> None:
    config = x.config(f"{x.RULE}.reverse_{'map' if scan.first_pass else 'scan'}")
    if twin := x.scan_twin(config, scan.values, *([] if scan.out is None else [scan.out])):
        twin.launch_scan(x, scan)
        return
    values = config.resident
    blocks = cdiv(x.value, values)
    launch(
        _wy_reverse_scan,
        (x.segments(scan) * x.heads * blocks,),
        q=x.tokens(x.keys.q, config),
        k=x.tokens(x.keys.k, config),
        k_written=x.tokens(x.keys.written, config),
        d_out=x.tokens(scan.values, config, values),
        matrices=operand(x.matrices, x.chunks.size, config.descriptors),
        dv=x.tokens(scan.out, config, values),
        d_states=x.states(scan.states, config, values),
        state_io=x.state_io(scan, pointer_operand),
        blocks=blocks,
        VALUES=values,
        SKIP_DECAYED=scan.first_pass and x.skips_decayed,
        **x.scan_arguments,
        **x.constants,
        **config.options,
    )
