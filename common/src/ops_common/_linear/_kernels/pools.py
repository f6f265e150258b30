"""State pools inside a kernel: which slot a sequence reads, and whether it may run.

`_linear.pools` defines padding and faulty sequences.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ops_common._kernels.launcher import launch
from ops_common._kernels.tile import Value
from ops_common._linear.pools import PoolIndices

_LARGE = tl.constexpr(2**32)
# With up to this many sequences, each program checks for itself that no other sequence uses its
# slots. With more, a separate launch that checks once for each sequence is cheaper.
_FEW = 16
_BLOCK = tl.constexpr(_FEW)


def strided(x: Tensor | None) -> tuple[Any, ...] | None:
    """Triton compiles anew for integers that are 1, multiples of 16 or large, even in tuples.

    Strides change with the length, so each is made a large multiple of 16, for `stride_of` to undo.
    """
    return None if x is None else (x, *(16 * stride + _LARGE.value for stride in x.stride()))


@triton.jit
def stride_of(x: Value, AXIS: tl.constexpr) -> tl.tensor:
    return (x[1 + AXIS] - _LARGE) >> 4


class Requests(NamedTuple):
    """The first three are `strided`. Any may be None."""

    cu_seqlens: Value
    state_indices: Value
    num_accepted_tokens: Value
    shared: Value
    """For each sequence, whether another uses one of its slots. With None, each program checks."""


@triton.jit
def slot_at(state_indices: Value, sequence: tl.tensor, column: Value, real: tl.tensor) -> tl.tensor:
    entry = state_indices[0] + sequence * stride_of(state_indices, 0)
    if len(state_indices) == 3:
        entry += column * stride_of(state_indices, 1)
    return tl.load(entry, mask=real, other=-1)


@triton.jit
def _column(num_accepted_tokens: Value, sequence: tl.tensor, real: tl.tensor) -> Value:
    """The column of `state_indices` that a sequence starts from, not checked for range."""
    column = 0
    if num_accepted_tokens is not None:
        column = (
            tl.load(
                num_accepted_tokens[0] + sequence * stride_of(num_accepted_tokens, 0),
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
            entry = cu_seqlens[0] + others * stride_of(cu_seqlens, 0)
            real &= tl.load(entry, real, 0) < tl.load(entry + stride_of(cu_seqlens, 0), real, 0)
        if len(state_indices) == 2:
            shared |= slot_at(state_indices, others, 0, real) == slot_at(
                state_indices, sequence, 0, exists
            )
        else:
            start = tl.minimum(tl.maximum(_column(num_accepted_tokens, others, real), 0), depth - 1)
            real &= slot_at(state_indices, others, start, real) >= 0
            for column in range(depth):
                theirs = slot_at(state_indices, others, column, real)
                for own in range(depth):
                    shared |= (theirs >= 0) & (
                        theirs == slot_at(state_indices, sequence, own, exists)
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
    source = slot_at(state_indices, sequence, tl.minimum(tl.maximum(column, 0), depth - 1), real)
    faulty = source >= slots
    if len(state_indices) == 3:
        faulty |= (column < 0) | (column >= depth) | (count > depth)
        for other in range(depth):
            faulty |= slot_at(state_indices, sequence, other, real) >= slots
    return source, faulty & (source >= 0)


@triton.jit
def open_request(
    requests: Requests,
    sequence: tl.tensor,
    sequences: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    slots: tl.tensor,
    depth: tl.tensor,
) -> Value:
    """The slot that a sequence starts from, whether it runs, and its output if it does not."""
    cu_seqlens, state_indices, num_accepted_tokens, shared = requests
    source, live, filler = sequence, sequence < sequences, 0.0
    if state_indices is not None:
        # This comes first, so that its loads overlap with the load of the sequence's own slot.
        if shared is None:
            clash = _shares_a_slot(
                state_indices, num_accepted_tokens, cu_seqlens, sequence, sequences, depth, _BLOCK
            )
        else:
            clash = tl.load(shared + sequence, mask=live, other=0) != 0
        source, faulty = _request(
            state_indices, num_accepted_tokens, sequence, live, stop - start, slots, depth
        )
        faulty |= clash & (source >= 0)
        live = (source >= 0) & ~faulty & (start < stop)
        filler = tl.where(faulty, float("nan"), 0.0)
    return source, live, filler


def request_arguments(p: Any, indices: PoolIndices, sequences: int) -> dict[str, Any]:
    """What a kernel needs for `open_request`. With many sequences, this launches their check."""
    state_indices, shared = indices.state_indices, None
    operands = tuple(map(strided, (p.cu_seqlens, *indices)))
    every_token = state_indices is not None and state_indices.dim() == 2
    depth = state_indices.shape[1] if state_indices is not None and every_token else 1
    if state_indices is not None and sequences > _FEW:
        shared = state_indices.new_empty(sequences, dtype=torch.int32)
        launch(_find_shared_slots, (sequences,), shared, *operands, sequences, depth, num_warps=1)
    return {
        "requests": Requests._make((*operands, shared)),
        "sequences": sequences,
        "slots": 0 if state_indices is None else p.initial_state.shape[0],
        "depth": depth,
        "EVERY_TOKEN": every_token,
    }
