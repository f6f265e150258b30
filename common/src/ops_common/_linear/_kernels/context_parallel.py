"""The kernels on either side of the ranks' exchange, between steps 1 and 2 of `segments`.

A rank's message is its shard's transition, as `[B, H, V + K, K]` with N above M. It gets that by
applying its segments to a zero state stacked on the identity. In both directions, the receiver
multiplies by M on the right.
"""

import triton
import triton.language as tl
from torch import Tensor

from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import pointer_operand
from ops_common._kernels.tile import Rows, Value, load_tile, open_rows, store_tile
from ops_common._linear._kernels.segments import (
    SIZES,
    Packing,
    SplitPoints,
    apply_transition,
    ranks_crossed,
    segment_at,
    transition_settings,
)
from ops_common._linear.context_parallel import ContextParallel
from ops_common._runtime.distributed import all_gather, find_group
from ops_common._runtime.plans import opaque
from ops_common._runtime.sizes import cdiv


@triton.jit
def _replace(target: Rows, row: tl.tensor, state: tl.tensor) -> None:
    tl.debug_barrier()  # other threads read these rows before and after
    store_tile(target, row, row + 16, state)
    tl.debug_barrier()


@triton.jit(do_not_specialize=[*SIZES, "height"])
def _compose(
    h_split: Value,
    transitions: Value,
    message: Value,
    height: tl.tensor,
    packing: Packing,
    length: tl.tensor,
    sequences: tl.tensor,
    span: tl.tensor,
    max_unsplit: tl.tensor,
    splits: tl.tensor,
    heads: tl.tensor,
    CHUNK: tl.constexpr,
    K: tl.constexpr,
    INNER: tl.constexpr,
    PRECISION: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    batch, head, row = tl.program_id(0) // heads, tl.program_id(0) % heads, 16 * tl.program_id(1)
    index = batch + (splits * sequences if packing.cu_seqlens is None else splits)
    end = segment_at(
        index,
        packing,
        length,
        sequences,
        span,
        max_unsplit,
        splits,
        CHUNK,
        not REVERSE,
        REVERSE,
    )
    target = open_rows(message, batch, head)
    identity = row - height + tl.arange(0, 16)[:, None] == tl.arange(0, K)[None, :]
    _replace(target, row, identity.to(tl.float32))
    if ~end.exists:
        return
    before, after = ranks_crossed(packing, end.sequence, length)
    mapped = end.later if REVERSE else end.earlier
    count = mapped + tl.where((after if REVERSE else before) > 0, 0, 1)
    for step in tl.range(count, num_stages=1):
        away = count - 1 - step
        start_point = end.start_point + (away if REVERSE else -away)
        end_point = tl.where((step if REVERSE else away) == 0, end.last_point, start_point + 1)
        state = load_tile(
            open_rows(h_split, start_point if REVERSE else end_point, head), row, height, 16, K
        )
        if away < mapped:
            matrix = open_rows(transitions, end_point, head)
            state = apply_transition(state, target, row, matrix, INNER, PRECISION, REVERSE)
        _replace(target, row, state)


@triton.jit(do_not_specialize=[*SIZES, "height", "rank"])
def _enter(
    h_split: Value,
    messages: Value,
    rank: tl.tensor,
    height: tl.tensor,
    packing: Packing,
    length: tl.tensor,
    sequences: tl.tensor,
    span: tl.tensor,
    max_unsplit: tl.tensor,
    splits: tl.tensor,
    heads: tl.tensor,
    CHUNK: tl.constexpr,
    K: tl.constexpr,
    INNER: tl.constexpr,
    PRECISION: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    batch, head, row = tl.program_id(0) // heads, tl.program_id(0) % heads, 16 * tl.program_id(1)
    index = batch + (splits * sequences if packing.cu_seqlens is None else splits)
    start = segment_at(
        index,
        packing,
        length,
        sequences,
        span,
        max_unsplit,
        splits,
        CHUNK,
        REVERSE,
        not REVERSE,
    )
    if ~start.exists:
        return
    target = open_rows(h_split, start.end_point if REVERSE else start.start_point, head)
    before, after = ranks_crossed(packing, start.sequence, length)
    count = after if REVERSE else before
    for step in tl.range(count, num_stages=1):
        other = rank + (count - step if REVERSE else step - count)
        message = open_rows(messages, other * (tl.num_programs(0) // heads) + batch, head)
        state = load_tile(message, row, height, 16, K)
        if step > 0:
            matrix = Rows(message.base + height * message.stride, message.stride, message.width)
            state = apply_transition(state, target, row, matrix, INNER, PRECISION, False)
        _replace(target, row, state)


@opaque
def _gather(group: str, own: Tensor, everyones: Tensor) -> None:
    all_gather(find_group(group), own, everyones)


def exchange(
    cp: ContextParallel, splits: SplitPoints, h_split: Tensor, transitions: Tensor, reverse: bool
) -> None:
    """Put the state from other ranks in `h_split`, where the scan enters the shard."""
    shard, batch, (_, heads, value, key) = cp.shard, cp.batch, h_split.shape
    own = h_split.new_empty(batch, heads, value + key, key)
    everyones = h_split.new_empty(shard.ranks * batch, heads, value + key, key)
    common = {
        "height": value,
        **splits.arguments(heads),
        **transition_settings(key),
        "REVERSE": reverse,
    }
    operands = map(pointer_operand, (h_split, transitions, own))
    launch(_compose, (batch * heads, cdiv(value + key, 16)), *operands, **common)
    _gather(shard.group, own, everyones)
    operands = map(pointer_operand, (h_split, everyones))
    launch(_enter, (batch * heads, cdiv(value, 16)), *operands, shard.rank, **common)
