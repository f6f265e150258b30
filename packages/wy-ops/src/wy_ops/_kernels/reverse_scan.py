"""The scan over chunks, backwards. H is the gradient of a chunk's outgoing state.

    Z = Tᵀ(PᵀdO + ρ KH)      dV = β Z      dS = γ_end H + Qᵀ(γ dO) − Kᵀ(γ dV)

Where β is small it writes Z in place of dV, for `gradients` to finish. As in `scan`, everything is
held transposed. With no `dv` to write, it finds what a segment adds to its first state's gradient.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import operand, pointer_operand
from ops_common._kernels.tile import Value, as_operand, load_tile, open_rows, store_tile, widened
from ops_common._linear._kernels.segments import SIZES, segment_at
from ops_common._linear._kernels.state_io import first_state, leave_state, own_block, state_operand
from ops_common._runtime.configs import Config
from ops_common._runtime.sizes import cdiv
from wy_ops._kernels.operands import Operands, Scratch
from wy_ops._kernels.vectors import (
    BETA,
    KEY_READ,
    KEY_WRITE,
    QUERY_READ,
    divisible,
    load_vector,
    open_vectors,
    remembered_chunks,
    total_decay,
)

Incoming = tuple[Tensor, Tensor | None]
"""The gradients of the output and of the final state."""


@triton.jit(do_not_specialize=[*SIZES, "group", "blocks"])
def _wy_reverse_scan(
    q: Value,
    k: Value,
    d_out: Value,
    vectors: tl.tensor,
    matrices: Value,
    d_final: Value,
    d_carried: Value,
    dv: Value,
    d_states: Value,
    d_initial: Value,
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
    MAPPING: tl.constexpr = dv is None
    block = own_block(heads, blocks, height, VALUES)
    head, row = block.head, block.row
    segment = segment_at(
        block.index, offsets, bounds, length, sequences, span, uncut, cuts, CHUNK, AFTER_CUT=MAPPING
    )
    if ~segment.exists:
        return
    grad = first_state(d_final, d_carried, segment, block, VALUES, K, MAPPING, REVERSE=True)

    queries = open_rows(q, segment.batch, head // group)
    keys = open_rows(k, segment.batch, head // group)
    incoming = open_rows(d_out, segment.batch, head)
    steps = tl.cdiv(segment.stop - segment.start, CHUNK)
    if FORGETS:
        first = open_vectors(vectors, segment.slot, head, heads, CHUNK)
        remembered = remembered_chunks(first, heads, steps, tl.arange(0, 128), CHUNK)
        grad, steps = tl.where(remembered < steps, 0.0, grad), remembered
    for done in range(steps):
        step = steps - 1 - done
        slot, start, stop = segment.slot + step, segment.start + step * CHUNK, segment.stop
        factors = open_vectors(vectors, slot, head, heads, CHUNK)
        pair = open_rows(matrices, slot, head)
        q_tile = widened(load_tile(queries, start, stop, CHUNK, K, CLEAR=False))
        k_tile = widened(load_tile(keys, start, stop, CHUNK, K, CLEAR=False))
        do = widened(load_tile(incoming, start, stop, CHUNK, VALUES, CLEAR=False, column=row).T)
        inverse = load_tile(pair, 0, CHUNK, CHUNK, CHUNK, CLEAR=False)
        scores = load_tile(pair, CHUNK, 2 * CHUNK, CHUNK, CHUNK, CLEAR=False)

        rounded = as_operand(grad, k_tile.dtype, PRECISION)
        if not MAPPING:
            store_tile(open_rows(d_states, slot, head), row, height, rounded)
        du = tl.dot(rounded, k_tile.T, input_precision=PRECISION)
        du *= load_vector(factors, KEY_WRITE, CHUNK)[None, :]
        du = tl.dot(do, scores, du, input_precision=PRECISION)
        z = tl.dot(as_operand(du, k_tile.dtype, PRECISION), inverse, input_precision=PRECISION)
        beta = load_vector(factors, BETA, CHUNK)
        if not MAPPING:
            rows = open_rows(dv, segment.batch, head)
            scaled = z * tl.where(divisible(beta), beta, 1.0)[None, :]
            store_tile(rows, start, stop, as_operand(scaled, k_tile.dtype, PRECISION).T, row)

        read = do * load_vector(factors, QUERY_READ, CHUNK)[None, :]
        read = as_operand(read, k_tile.dtype, PRECISION)
        erased = z * (-beta * load_vector(factors, KEY_READ, CHUNK))[None, :]
        erased = as_operand(erased, k_tile.dtype, PRECISION)
        grad *= total_decay(factors, CHUNK)
        grad = tl.dot(read, q_tile, grad, input_precision=PRECISION)
        grad = tl.dot(erased, k_tile, grad, input_precision=PRECISION)

    leave_state(grad, d_initial, d_carried, None, segment, block, MAPPING, REVERSE=True)


def _launch(
    x: Operands, config: Config, segments: int, incoming: Incoming, scratch: Scratch, *outputs: Any
) -> None:
    values, (d_out, d_final) = config.resident, incoming
    blocks = cdiv(x.value, values)
    launch(
        _wy_reverse_scan,
        (segments * x.heads * blocks,),
        x.tokens(x.q, config),
        x.tokens(x.k, config),
        x.tokens(d_out, config, values),
        x.vectors,
        operand(x.matrices, x.chunks.size, config.descriptors),
        state_operand(d_final),
        pointer_operand(scratch.d_carried),
        *outputs,
        group=x.group,
        blocks=blocks,
        height=x.value,
        VALUES=values,
        FORGETS=outputs[0] is None and x.l2norm,
        **x.segment_arguments,
        **x.constants,
        **config.options,
    )


def reverse_map(x: Operands, incoming: Incoming, scratch: Scratch) -> None:
    config = x.config("wy.reverse_map")
    if twin := x.twin(config, "scan", incoming[0]):
        twin.scan(x, *incoming, scratch.d_carried, True)
        return
    _launch(x, config, x.cuts.indices, incoming, scratch, None, None, None)


def reverse_scan(
    x: Operands, incoming: Incoming, dv: Tensor, d_initial: Tensor | None, scratch: Scratch
) -> None:
    config = x.config("wy.reverse_scan")
    if twin := x.twin(config, "scan", incoming[0], dv):
        outputs = {"wanted": d_initial, "out": dv, "states": scratch.d_states}
        twin.scan(x, *incoming, scratch.d_carried, True, **outputs)
        return
    values = config.resident
    rows = (
        x.tokens(scratch.working_dv(dv), config, values),
        x.states(scratch.d_states, config, values),
    )
    _launch(x, config, x.segments, incoming, scratch, *rows, state_operand(d_initial))
