"""The recurrent ops' one kernel: load a state, take in each token, and store the state.

A program holds some values of one head's state, as `[values, K]` in float32. The rule is a
function `ADVANCE(state, token, OPTIONS)`, which returns Sᵀq and the new state. `token` holds the
problem's inputs at one token, in float32: a vector or a scalar each, and 0 for an absent one. They
are read in place, whatever their strides and types. `pools` defines padding and faulty sequences.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import ASSERTING
from ops_common._kernels.tile import Value
from ops_common._linear._kernels.state_io import (
    load_state,
    state_operand,
    store_state,
    values_first,
)
from ops_common._linear.pools import PoolIndices
from ops_common._linear.problem import inputs
from ops_common._runtime.configs import Config
from ops_common._runtime.sizes import block_width, cdiv

_LARGE = tl.constexpr(2**32)
# With up to this many sequences, each program checks for itself that no other sequence uses its
# slots. With more, a separate launch that checks once for each sequence is cheaper.
_FEW = 16


def _strided(x: Tensor | None) -> tuple[Any, ...] | None:
    """Triton compiles anew for integers that are 1, multiples of 16 or large, even in tuples.

    Strides change with the length, so each is made a large multiple of 16, for `_stride` to undo.
    """
    return None if x is None else (x, *(16 * stride + _LARGE.value for stride in x.stride()))


@triton.jit
def _stride(x: Value, AXIS: tl.constexpr) -> tl.tensor:
    return (x[1 + AXIS] - _LARGE) >> 4


@triton.jit
def _open(x: Value, batch: tl.tensor, head: tl.tensor, columns: tl.tensor, width: Value) -> Value:
    """A head's addresses at token 0, the step to the next token, and a mask."""
    if len(x) == 0:
        return ()
    elif len(x) == 2:  # [H]
        return x[0] + head * _stride(x, 0), 0
    elif len(x) == 4:  # [B, T, H]
        return x[0] + batch * _stride(x, 0) + head * _stride(x, 2), _stride(x, 1)
    else:
        first = x[0] + batch * _stride(x, 0) + head * _stride(x, 2)
        return first + columns * _stride(x, 3), _stride(x, 1), columns < width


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
    entry = cu_seqlens[0] + sequence * _stride(cu_seqlens, 0)
    start = tl.load(entry)
    stop = tl.load(entry + _stride(cu_seqlens, 0), mask=sequence < sequences, other=length)
    tl.device_assert(
        (start <= stop) & ((sequence > 0) | (start == 0)),
        "cu_seqlens must start at 0, never decrease and end within the length",
    )
    start, stop = tl.maximum(start, 0), tl.maximum(stop, 0)
    return tl.minimum(start, length).to(tl.int32), tl.minimum(stop, length).to(tl.int32)


@triton.jit
def _slot(state_indices: Value, sequence: tl.tensor, column: Value, real: tl.tensor) -> tl.tensor:
    entry = state_indices[0] + sequence * _stride(state_indices, 0)
    if len(state_indices) == 3:
        entry += column * _stride(state_indices, 1)
    return tl.load(entry, mask=real, other=-1)


@triton.jit
def _column(num_accepted_tokens: Value, sequence: tl.tensor, real: tl.tensor) -> Value:
    """The column of `state_indices` that a sequence starts from, not checked for range."""
    column = 0
    if num_accepted_tokens is not None:
        column = (
            tl.load(
                num_accepted_tokens[0] + sequence * _stride(num_accepted_tokens, 0),
                mask=real,
                other=1,
            )
            - 1
        )
    return column


@triton.jit
def _shares_a_slot(
    state_indices: Value,
    num_accepted_tokens: Value,
    cu_seqlens: Value,
    sequence: tl.tensor,
    sequences: tl.tensor,
    depth: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Whether another sequence, which has tokens and is not padding, names a slot of this one."""
    shared, exists = tl.zeros([BLOCK], tl.int1), sequence < sequences
    for first in range(0, sequences, BLOCK):
        others = first + tl.arange(0, BLOCK)
        real = (others < sequences) & (others != sequence)
        if cu_seqlens is not None:
            entry = cu_seqlens[0] + others * _stride(cu_seqlens, 0)
            real &= tl.load(entry, real, 0) < tl.load(entry + _stride(cu_seqlens, 0), real, 0)
        if len(state_indices) == 2:
            shared |= _slot(state_indices, others, 0, real) == _slot(
                state_indices, sequence, 0, exists
            )
        else:
            start = tl.minimum(tl.maximum(_column(num_accepted_tokens, others, real), 0), depth - 1)
            real &= _slot(state_indices, others, start, real) >= 0
            for column in range(depth):
                theirs = _slot(state_indices, others, column, real)
                for own in range(depth):
                    shared |= (theirs >= 0) & (
                        theirs == _slot(state_indices, sequence, own, exists)
                    )
    return tl.max(shared.to(tl.int32)) > 0


@triton.jit(do_not_specialize=["sequences", "depth"])
def _find_shared_slots(
    shared: tl.tensor,
    cu_seqlens: Value,
    state_indices: Value,
    num_accepted_tokens: Value,
    sequences: tl.tensor,
    depth: tl.tensor,
) -> None:
    sequence = tl.program_id(0)
    found = _shares_a_slot(
        state_indices, num_accepted_tokens, cu_seqlens, sequence, sequences, depth, 256
    )
    tl.store(shared + sequence, found.to(tl.int32))


@triton.jit
def _request(
    state_indices: Value,
    num_accepted_tokens: Value,
    sequence: tl.tensor,
    real: tl.tensor,
    count: tl.tensor,
    slots: tl.tensor,
    depth: tl.tensor,
) -> Value:
    """The slot that a sequence starts from, and whether the sequence is faulty."""
    column = _column(num_accepted_tokens, sequence, real)
    source = _slot(state_indices, sequence, tl.minimum(tl.maximum(column, 0), depth - 1), real)
    faulty = source >= slots
    if len(state_indices) == 3:
        faulty |= (column < 0) | (column >= depth) | (count > depth)
        for other in range(depth):
            faulty |= _slot(state_indices, sequence, other, real) >= slots
    return source, faulty & (source >= 0)


@triton.jit
def _far_apart(states: Value) -> Value:
    """A `state_operand` whose rows and columns may lie more than 2^31 elements apart."""
    base, per_sequence, per_head, per_row, per_column, height, width = states
    per_row, per_column = tl.cast(per_row, tl.int64), tl.cast(per_column, tl.int64)
    return base, per_sequence, per_head, per_row, per_column, height, width


@triton.jit(do_not_specialize=["length", "sequences", "heads", "group", "slots", "depth"])
def _fused_recurrent(
    tokens: Value,
    out: tl.tensor,
    h_in: Value,
    h_out: Value,
    cu_seqlens: Value,
    state_indices: Value,
    num_accepted_tokens: Value,
    shared: Value,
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
    FEW: tl.constexpr,
    EVERY_TOKEN: tl.constexpr,
    ADVANCE: tl.constexpr,
    OPTIONS: tl.constexpr,
) -> None:
    program, blocks = tl.program_id(0), tl.cdiv(VALUE, ROWS)
    row, head = program % blocks * ROWS, program // blocks % heads
    sequence = program // blocks // heads
    keys, values = tl.arange(0, K), row + tl.arange(0, ROWS)
    inside = values < VALUE

    batch, start, stop, live = sequence, 0, length, sequence < sequences
    if cu_seqlens is not None:
        batch = sequence * 0
        start, stop = _span(cu_seqlens, sequence, sequences, length)
    source, filler = sequence, 0.0
    if state_indices is not None:
        # This comes first, so that its loads overlap with the load of the sequence's own slot.
        if shared is None:
            clash = _shares_a_slot(
                state_indices, num_accepted_tokens, cu_seqlens, sequence, sequences, depth, FEW
            )
        else:
            clash = tl.load(shared + sequence, mask=live, other=0) != 0
        source, faulty = _request(
            state_indices, num_accepted_tokens, sequence, live, stop - start, slots, depth
        )
        faulty |= clash & (source >= 0)
        live = (source >= 0) & ~faulty & (start < stop)
        filler = tl.where(faulty, float("nan"), 0.0)
    out += (batch.to(tl.int64) * length * heads + head) * VALUE + values
    per_token = heads.to(tl.int64) * VALUE

    if live:
        if h_in is None:
            state = tl.zeros([ROWS, K], tl.float32)
        else:
            state = load_state(_far_apart(h_in), source, head, row, ROWS, K)
        opened: Value = (
            _open(tokens[0], batch, head // group, keys, KEY),
            _open(tokens[1], batch, head // group, keys, KEY),
            _open(tokens[2], batch, head, values, VALUE),
        )
        for other in tl.static_range(3, len(tokens)):
            opened += (_open(tokens[other], batch, head, keys, KEY),)
        for token in range(start, stop):
            read, state = ADVANCE(state, [_read(x, token) for x in opened], OPTIONS)
            tl.store(out + token * per_token, read * scale, mask=inside)
            if EVERY_TOKEN:
                target = _slot(state_indices, sequence, token - start, live)
                if target >= 0:
                    store_state(_far_apart(h_out), target, head, row, state)
        if h_out is not None and not EVERY_TOKEN:
            store_state(_far_apart(h_out), source, head, row, state)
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
) -> None:
    """Launch the kernel. `options` is a constant for `advance`."""
    (batch, length, heads, value), state_indices = p.v.shape, indices.state_indices
    key, packed = p.k.shape[3], p.cu_seqlens is not None
    sequences = p.cu_seqlens.shape[0] - 1 if packed else batch
    every_token = state_indices is not None and state_indices.dim() == 2
    states = p.initial_state, final_state if state_indices is None else p.initial_state
    requests = tuple(map(_strided, (p.cu_seqlens, *indices)))
    depth = state_indices.shape[1] if state_indices is not None and every_token else 1
    shared = None
    if state_indices is not None and sequences > _FEW:
        shared = out.new_empty(sequences, dtype=torch.int32)
        launch(_find_shared_slots, (sequences,), shared, *requests, sequences, depth, num_warps=1)
    launch(
        _fused_recurrent,
        ((sequences + packed) * heads * cdiv(value, config.resident),),
        tuple(_strided(x) or () for x in inputs(p).values()),
        out,
        *(state_operand(values_first(x, p.state_v_first)) for x in states),
        *requests,
        shared,
        p.scale,
        length=length,
        sequences=sequences,
        heads=heads,
        group=heads // max(p.k.shape[2], 1),
        slots=0 if state_indices is None else p.initial_state.shape[0],
        depth=depth,
        KEY=key,
        VALUE=value,
        K=max(block_width(key), 64),
        ROWS=config.resident,
        FEW=_FEW,
        EVERY_TOKEN=every_token,
        ADVANCE=advance,
        OPTIONS=options,
        **ASSERTING if packed else {},
        **config.options,
    )
