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
    """The tensors but `shared` are `strided`. Any field may be None."""

    cu_seqlens: Value
    state_indices: Value
    num_accepted_tokens: Value
    has_initial_state: Value
    parents: Value
    pad_slot_id: Value
    """Encoded as a stride is."""
    shared: Value
    """For each sequence, whether another uses one of its slots. With None, each program checks."""


@triton.jit
def _entry(x: Value, sequence: tl.tensor, column: Value, real: tl.tensor) -> tl.tensor:
    entry = x[0] + sequence * stride_of(x, 0)
    if len(x) == 3:
        entry += column * stride_of(x, 1)
    return tl.load(entry, mask=real, other=-1)


@triton.jit
def slot_at(requests: Requests, sequence: tl.tensor, column: Value, real: tl.tensor) -> tl.tensor:
    """Negative for padding."""
    slot = _entry(requests.state_indices, sequence, column, real)
    if requests.pad_slot_id is not None:
        slot = tl.where(slot == (requests.pad_slot_id - _LARGE) >> 4, -1, slot)
    return slot


@triton.jit
def parent_of(requests: Requests, sequence: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Of a live sequence's token, or one less for a negative `token`."""
    parent = _entry(requests.parents, sequence, token, token >= 0).to(tl.int32)
    return tl.where(token < 0, token - 1, parent)


@triton.jit
def resumes(requests: Requests, sequence: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Whether a sequence starts from what its slot holds, and not from zero."""
    return live & (_entry(requests.has_initial_state, sequence, 0, live) != 0)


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
    requests: Requests,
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
        if requests.cu_seqlens is not None:
            cu_seqlens = requests.cu_seqlens
            entry = cu_seqlens[0] + others * stride_of(cu_seqlens, 0)
            real &= tl.load(entry, real, 0) < tl.load(entry + stride_of(cu_seqlens, 0), real, 0)
        if len(requests.state_indices) == 2:
            shared |= slot_at(requests, others, 0, real) == slot_at(requests, sequence, 0, exists)
        else:
            start = tl.minimum(
                tl.maximum(_column(requests.num_accepted_tokens, others, real), 0), depth - 1
            )
            real &= slot_at(requests, others, start, real) >= 0
            for column in range(depth):
                theirs = slot_at(requests, others, column, real)
                for own in range(depth):
                    shared |= (theirs >= 0) & (theirs == slot_at(requests, sequence, own, exists))
    return tl.max(shared.to(tl.int32)) > 0


@triton.jit(do_not_specialize=["sequences", "depth"])
def _find_shared_slots(
    requests: Requests,
    sequences: tl.tensor,
    depth: tl.tensor,
) -> None:
    sequence = tl.program_id(0)
    found = _shares_a_slot(requests, sequence, sequences, depth, 256)
    tl.store(requests.shared + sequence, found.to(tl.int32))


@triton.jit
def _request(
    requests: Requests,
    sequence: tl.tensor,
    real: tl.tensor,
    count: tl.tensor,
    slots: tl.tensor,
    depth: tl.tensor,
) -> Value:
    """The slot that a sequence starts from, and whether the sequence is faulty."""
    column = _column(requests.num_accepted_tokens, sequence, real)
    source = slot_at(requests, sequence, tl.minimum(tl.maximum(column, 0), depth - 1), real)
    faulty = source >= slots
    if len(requests.state_indices) == 3:
        faulty |= (column < 0) | (column >= depth) | (count > depth)
        for other in range(depth):
            faulty |= slot_at(requests, sequence, other, real) >= slots
    if requests.parents is not None:
        for token in range(tl.minimum(count, depth)):
            parent = _entry(requests.parents, sequence, token, real)
            faulty |= (parent < -1) | (parent >= token)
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
    BLOCK: tl.constexpr = _BLOCK,
) -> Value:
    """The slot that a sequence starts from, whether it runs, and its output if it does not."""
    source, live, filler = sequence, sequence < sequences, 0.0
    if requests.state_indices is not None:
        # This comes first, so that its loads overlap with the load of the sequence's own slot.
        if requests.shared is None:
            clash = _shares_a_slot(requests, sequence, sequences, depth, BLOCK)
        else:
            clash = tl.load(requests.shared + sequence, mask=live, other=0) != 0
        source, faulty = _request(requests, sequence, live, stop - start, slots, depth)
        faulty |= clash & (source >= 0)
        live = (source >= 0) & ~faulty & (start < stop)
        filler = tl.where(faulty, float("nan"), 0.0)
    return source, live, filler


def requests_operand(cu_seqlens: Tensor | None, indices: PoolIndices) -> Requests:
    pad = indices.pad_slot_id
    tensors = {name: strided(x) for name, x in indices._asdict().items() if name != "pad_slot_id"}
    encoded = None if pad is None else 16 * pad + _LARGE.value
    return Requests(strided(cu_seqlens), **tensors, pad_slot_id=encoded, shared=None)


def request_arguments(p: Any, indices: PoolIndices, sequences: int) -> dict[str, Any]:
    """What a kernel needs for `open_request`. With many sequences, this launches their check."""
    state_indices, requests = indices.state_indices, requests_operand(p.cu_seqlens, indices)
    every_token = state_indices is not None and state_indices.dim() == 2
    depth = state_indices.shape[1] if state_indices is not None and every_token else 1
    if state_indices is not None and sequences > _FEW:
        requests = requests._replace(shared=state_indices.new_empty(sequences, dtype=torch.int32))
        launch(_find_shared_slots, (sequences,), requests, sequences, depth, num_warps=1)
    return {
        "requests": requests,
        "sequences": sequences,
        "slots": 0 if state_indices is None else p.initial_state.shape[0],
        "depth": depth,
        "EVERY_TOKEN": every_token,
    }
