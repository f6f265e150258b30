"""The recurrent ops' one kernel: load a state, take in each token, and store the state.

A program holds some values of one head's state, as `[values, K]` in float32. The rule is a
function `ADVANCE(state, token, OPTIONS)`, which returns Sᵀq and the new state. `token` holds the
problem's inputs at one token, in float32: a vector or a scalar each, and 0 for an absent one. They
are read in place, whatever their strides and types. `pools` defines padding and faulty sequences.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import ASSERTING
from ops_common._kernels.tile import Value, sigmoid
from ops_common._linear._kernels.pools import (
    Requests,
    open_request,
    parent_of,
    request_arguments,
    resumes,
    slot_at,
    stride_of,
    strided,
)
from ops_common._linear._kernels.state_io import (
    far_apart,
    load_state,
    state_operand,
    store_state,
    values_first,
)
from ops_common._linear.pools import PoolIndices
from ops_common._linear.problem import inputs
from ops_common._runtime.configs import Config
from ops_common._runtime.sizes import block_width, cdiv


class OutputNorm(NamedTuple):
    """`rms_norm_gated` on the output. A program must then hold all of a head's values."""

    gate: Tensor
    weight: Tensor
    eps: float
    swish: bool


@triton.jit
def _open(x: Value, batch: tl.tensor, head: tl.tensor, columns: tl.tensor, width: Value) -> Value:
    """A head's addresses at token 0, the step to the next token, and a mask."""
    if len(x) == 0:
        return ()
    elif len(x) == 2:  # [H]
        return x[0] + head * stride_of(x, 0), 0
    elif len(x) == 3:  # [H, K]
        return x[0] + head * stride_of(x, 0) + columns * stride_of(x, 1), 0, columns < width
    elif len(x) == 4:  # [B, T, H]
        return x[0] + batch * stride_of(x, 0) + head * stride_of(x, 2), stride_of(x, 1)
    else:
        first = x[0] + batch * stride_of(x, 0) + head * stride_of(x, 2)
        return first + columns * stride_of(x, 3), stride_of(x, 1), columns < width


@triton.jit
def _read(x: Value, token: tl.tensor) -> tl.tensor:
    if len(x) == 0:
        return 0.0
    elif len(x) == 2:
        return tl.load(x[0] + token * x[1]).to(tl.float32)
    else:
        return tl.load(x[0] + token * x[1], mask=x[2], other=0).to(tl.float32)


@triton.jit
def decayed(state: tl.tensor, g: tl.tensor) -> tl.tensor:
    """e^g S. An e^g near 1 would round the same way at every token, so S + (e^g − 1) S is used."""
    weak = tl.abs(g) < 0.05
    change = tl.where(weak, g * (1 + g * (1 / 2 + g * (1 / 6 + g * (1 / 24 + g / 120)))), 0.0)
    return state * tl.where(weak, 1.0, tl.exp(g)) + state * change


@triton.jit
def _span(cu_seqlens: Value, sequence: tl.tensor, sequences: tl.tensor, length: tl.tensor) -> Value:
    """A packed sequence's tokens. One more sequence stands for the rows past the last offset."""
    entry = cu_seqlens[0] + sequence * stride_of(cu_seqlens, 0)
    start = tl.load(entry)
    stop = tl.load(entry + stride_of(cu_seqlens, 0), mask=sequence < sequences, other=length)
    tl.device_assert(
        (start <= stop) & ((sequence > 0) | (start == 0)),
        "cu_seqlens must start at 0, never decrease and end within the length",
    )
    start, stop = tl.maximum(start, 0), tl.maximum(stop, 0)
    return tl.minimum(start, length).to(tl.int32), tl.minimum(stop, length).to(tl.int32)


@triton.jit
def _replay(
    state: tl.tensor,
    opened: Value,
    requests: Requests,
    sequence: tl.tensor,
    start: tl.tensor,
    last: tl.tensor,
    ADVANCE: tl.constexpr,
    OPTIONS: tl.constexpr,
) -> tl.tensor:
    """The state after the node `last` of a tree, from the root's.

    The pool cannot supply it: a node's slot may be padding, or of a narrower type.
    """
    done = 0 * last - 1
    while done != last:
        node = last
        while parent_of(requests, sequence, node) != done:
            node = parent_of(requests, sequence, node)
        _, state = ADVANCE(state, [_read(x, start + node) for x in opened], OPTIONS)
        done = node
    return state


@triton.jit(do_not_specialize=["length", "sequences", "heads", "group", "slots", "depth"])
def _fused_recurrent(
    tokens: Value,
    out: tl.tensor,
    h_in: Value,
    h_out: Value,
    requests: Requests,
    norm: Value,
    scale: tl.float32,
    length: tl.tensor,
    sequences: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    slots: tl.tensor,
    depth: tl.tensor,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    EVERY_TOKEN: tl.constexpr,
    ADVANCE: tl.constexpr,
    OPTIONS: tl.constexpr,
    SWISH: tl.constexpr,
) -> None:
    program, blocks = tl.program_id(0), tl.cdiv(VALUE, ROWS)
    row, head = program % blocks * ROWS, program // blocks % heads
    sequence = program // blocks // heads
    keys, values = tl.arange(0, K), row + tl.arange(0, ROWS)
    inside = values < VALUE

    batch, start, stop = sequence, 0, length
    if requests.cu_seqlens is not None:
        batch = sequence * 0
        start, stop = _span(requests.cu_seqlens, sequence, sequences, length)
    source, live, filler = open_request(requests, sequence, sequences, start, stop, slots, depth)
    out += (batch.to(tl.int64) * length * heads + head) * VALUE + values
    per_token = heads.to(tl.int64) * VALUE

    if live:
        if h_in is None:
            state = tl.zeros([ROWS, K], tl.float32)
        else:
            state = load_state(far_apart(h_in), source, head, row, ROWS, K)
        if requests.has_initial_state is not None:
            state = tl.where(resumes(requests, sequence, live), state, 0.0)
        root = state
        opened: Value = (
            _open(tokens[0], batch, head // group, keys, KEY),
            _open(tokens[1], batch, head // group, keys, KEY),
            _open(tokens[2], batch, head, values, VALUE),
        )
        for other in tl.static_range(3, len(tokens)):
            opened += (_open(tokens[other], batch, head, keys, KEY),)
        for token in range(start, stop):
            if requests.parents is not None:
                parent = parent_of(requests, sequence, token - start)
                if parent != token - start - 1:
                    state = _replay(
                        root, opened, requests, sequence, start, parent, ADVANCE, OPTIONS
                    )
            read, state = ADVANCE(state, [_read(x, token) for x in opened], OPTIONS)
            read *= scale
            if norm is not None:
                gates, weight, eps = norm
                gate = _read(_open(gates, batch, head, values, VALUE), token)
                read *= tl.rsqrt(tl.sum(read * read) / VALUE + eps)
                read *= tl.load(weight + values, inside, 0).to(tl.float32) * sigmoid(gate)
                if SWISH:
                    read *= gate
            tl.store(out + token * per_token, read, mask=inside)
            if EVERY_TOKEN:
                target = slot_at(requests, sequence, token - start, live)
                if target >= 0:
                    store_state(far_apart(h_out), target, head, row, state)
        if h_out is not None and not EVERY_TOKEN:
            store_state(far_apart(h_out), source, head, row, state)
    else:
        for token in range(start, stop):
            tl.store(out + token * per_token, filler, mask=inside)


def fused_recurrent(
    p: Any,
    out: Tensor,
    final_state: Tensor | None,
    indices: PoolIndices,
    config: Config,
    advance: Any,
    options: Any,
    norm: OutputNorm | None = None,
) -> None:
    """Launch the kernel. `options` is a constant for `advance`."""
    (batch, length, heads, value), state_indices = p.v.shape, indices.state_indices
    key, packed = p.k.shape[3], p.cu_seqlens is not None
    sequences = p.cu_seqlens.shape[0] - 1 if packed else batch
    states = p.initial_state, final_state if state_indices is None else p.initial_state
    requests = request_arguments(p, indices, sequences)
    launch(
        _fused_recurrent,
        ((sequences + packed) * heads * cdiv(value, config.resident),),
        tuple(strided(x) or () for x in inputs(p).values()),
        out,
        *(state_operand(values_first(x, p.state_v_first)) for x in states),
        **requests,
        norm=norm and (strided(norm.gate), norm.weight.contiguous(), norm.eps),
        scale=p.scale,
        length=length,
        heads=heads,
        group=heads // max(p.k.shape[2], 1),
        KEY=key,
        VALUE=value,
        K=max(block_width(key), 64),
        ROWS=config.resident,
        ADVANCE=advance,
        OPTIONS=options,
        SWISH=norm and norm.swish,
        **ASSERTING if packed else {},
        **config.options,
    )
