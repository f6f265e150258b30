"""The short causal convolution. With W taps,

    zₜ = b + Σⱼ wⱼ xₜ₋₍W₋₁₋ⱼ₎      y = act(z) + residual

    dz = dy act′(z)      dxₜ = Σⱼ wⱼ dzₜ₊₍W₋₁₋ⱼ₎      dwⱼ = Σₜ dzₜ xₜ₋₍W₋₁₋ⱼ₎

A program takes a block of channels and one chunk of one sequence. Each thread keeps the last W
inputs of its own channels in registers, so an element is loaded once and no data moves between
threads. The loop loads `UNROLL` tokens before it stores any, to keep enough loads in flight.

Only the program of a sequence's first chunk reads or writes its state, so a state can be updated
in place. Chunks are numbered as the slots of `_linear.split`, with one more sequence that stands
for the rows past the last offset.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import ASSERTING, staged
from ops_common._kernels.tile import Value, load_cu_seqlens, open_rows, sigmoid
from ops_common._linear._kernels.chunks import last_start
from ops_common._linear._kernels.pools import (
    Requests,
    open_request,
    parent_of,
    request_arguments,
    resumes,
    slot_at,
)
from ops_common._linear.pools import PoolIndices
from ops_common._modules._kernels.common import rows_operand, sum_partials
from ops_common._modules._problems import Convolution
from ops_common._runtime.sizes import cdiv, padded

# Four channels for each thread of four warps.
BLOCK, UNROLL = tl.constexpr(512), tl.constexpr(4)
_FORWARD_CHUNK = 64
# The backward also reads the W − 1 tokens after its chunk, which count towards this.
_BACKWARD_STEPS = 128


class Chunk(NamedTuple):
    batch: tl.tensor
    sequence: tl.tensor
    first: tl.tensor
    end: tl.tensor
    """With `first`, the bounds of the whole sequence."""
    start: tl.tensor
    stop: tl.tensor


@triton.jit
def _own_chunk(
    slot: tl.tensor, cu_seqlens: Value, length: tl.tensor, sequences: tl.tensor, CHUNK: tl.constexpr
) -> Chunk:
    if cu_seqlens is None:
        per_row = tl.cdiv(length, CHUNK)
        batch, first, end, start = slot // per_row, 0 * slot, length, slot % per_row * CHUNK
        sequence = batch
    else:
        load_cu_seqlens(cu_seqlens, slot, sequences, length)  # for its assertion
        batch, sequence = 0 * slot, last_start(cu_seqlens, sequences + 1, slot, CHUNK)
        first = tl.load(cu_seqlens + sequence)
        end = tl.load(cu_seqlens + sequence + 1, sequence < sequences, length)
        # Bad offsets are reported only later, so stay in bounds whatever they are.
        first = tl.minimum(tl.maximum(first, 0), length).to(tl.int32)
        end = tl.minimum(tl.maximum(end, first), length).to(tl.int32)
        start = first + tl.maximum(slot - first // CHUNK - sequence, 0) * CHUNK
    return Chunk(batch, sequence, first, end, start, tl.minimum(start + CHUNK, end))


@triton.jit
def _load(x: Value, token: tl.tensor, columns: tl.tensor, valid: tl.tensor) -> tl.tensor:
    return tl.load(x.base + token * x.stride + columns, valid & (columns < x.width), 0)


@triton.jit
def _store(x: Value, token: tl.tensor, columns: tl.tensor, valid: tl.tensor, row: Value) -> None:
    tl.store(x.base + token * x.stride + columns, row, valid & (columns < x.width))


@triton.jit
def _in_state(state: Value, index: tl.tensor, columns: tl.tensor, column: Value) -> Value:
    """The addresses of one column of a `[N, D, S]` state, and their mask."""
    base, per_index, per_channel, per_column, channels = state
    base += index.to(tl.int64) * per_index + tl.cast(column, tl.int64) * per_column
    return base + columns.to(tl.int64) * per_channel, columns < channels


@triton.jit
def _parameters(
    weight: tl.tensor, bias: Value, columns: tl.tensor, channels: tl.tensor, W: tl.constexpr
) -> Value:
    taps: Value = ()
    for j in tl.static_range(W):
        taps += (tl.load(weight + columns * W + j, columns < channels, 0).to(tl.float32),)
    b = tl.zeros([BLOCK], tl.float32)
    if bias is not None:
        b = tl.load(bias + columns, columns < channels, 0).to(tl.float32)
    return taps, b


@triton.jit
def _window_before(
    x: Value,
    h_in: Value,
    index: tl.tensor,
    at: Chunk,
    columns: tl.tensor,
    live: tl.tensor,
    W: tl.constexpr,
    S: tl.constexpr,
) -> Value:
    """The W inputs before a chunk, oldest first. A first chunk's come from a state of S columns."""
    window: Value = ()
    for j in tl.static_range(W):
        row = _load(x, at.start - W + j, columns, live & (at.start > at.first)).to(tl.float32)
        if h_in is not None and j >= W - S:
            addresses, inside = _in_state(h_in, index, columns, j - (W - S))
            row += tl.load(addresses, inside & live & (at.start == at.first), 0).to(tl.float32)
        window += (row,)
    return window


@triton.jit
def _pushed(window: Value, row: tl.tensor) -> Value:
    pushed: Value = ()
    for j in tl.static_range(1, len(window)):
        pushed += (window[j],)
    pushed += (row.to(tl.float32),)
    return pushed


@triton.jit
def _weighted(window: Value, taps: Value, total: tl.tensor) -> tl.tensor:
    for j in tl.static_range(len(taps)):
        total += window[j] * taps[j]
    return total


@triton.jit
def _store_window(
    h_out: Value, index: tl.tensor, columns: tl.tensor, window: Value, S: tl.constexpr
) -> None:
    for j in tl.static_range(S):
        addresses, inside = _in_state(h_out, index, columns, j)
        tl.store(addresses, window[len(window) - S + j], inside)


@triton.jit
def _first_window(
    x: Value,
    h_in: Value,
    slot: tl.tensor,
    requests: Requests,
    at: Chunk,
    columns: tl.tensor,
    live: tl.tensor,
    W: tl.constexpr,
    S: tl.constexpr,
) -> Value:
    if requests.has_initial_state is not None:
        live &= (at.start > at.first) | resumes(requests, at.sequence, live)
    return _window_before(x, h_in, slot, at, columns, live, W, S)


@triton.jit
def _store_output(
    z: tl.tensor,
    residual: Value,
    y: Value,
    batch: tl.tensor,
    token: tl.tensor,
    columns: tl.tensor,
    valid: Value,
    SILU: tl.constexpr,
) -> None:
    if SILU:
        z *= sigmoid(z)
    if residual is not None:
        z += _load(open_rows(residual, batch, 0), token, columns, valid).to(tl.float32)
    _store(y, token, columns, valid, z)


@triton.jit
def _convolve_tree(
    x: Value,
    residual: Value,
    y: Value,
    pool: Value,
    root: Value,
    parameters: Value,
    requests: Requests,
    at: Chunk,
    columns: tl.tensor,
    S: tl.constexpr,
    SILU: tl.constexpr,
) -> None:
    """All of a sequence's tokens. From −1 down, a token's ancestors are in the window `root`."""
    W: tl.constexpr = len(root)
    tl.debug_barrier()  # every thread has read the state that this may overwrite
    for token in range(at.first, at.end):
        node = token - at.first
        window: Value = ()
        for _ in tl.static_range(W):
            row = _load(x, at.first + node, columns, node >= 0).to(tl.float32)
            for j in tl.static_range(W):
                row = tl.where(node == j - W, root[j], row)
            window, node = (row,) + window, parent_of(requests, at.sequence, node)  # noqa: RUF005
        z = _weighted(window, parameters[0], parameters[1])
        _store_output(z, residual, y, at.batch, token, columns, True, SILU)
        target = slot_at(requests, at.sequence, token - at.first, True)
        if pool is not None and target >= 0:
            _store_window(pool, target, columns, window, S)


@triton.jit(do_not_specialize=["cu_seqlens", "length", "sequences", "slots", "depth"])
def _convolve(
    x: Value,
    weight: tl.tensor,
    bias: Value,
    residual: Value,
    y: Value,
    h_in: Value,
    h_out: Value,
    cu_seqlens: Value,
    requests: Requests,
    length: tl.tensor,
    sequences: tl.tensor,
    slots: tl.tensor,
    depth: tl.tensor,
    channels: tl.tensor,
    W: tl.constexpr,
    S: tl.constexpr,
    SILU: tl.constexpr,
    CHUNK: tl.constexpr,
    EVERY_TOKEN: tl.constexpr,
) -> None:
    blocks = tl.cdiv(channels, BLOCK)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    at = _own_chunk(tl.program_id(0) // blocks, cu_seqlens, length, sequences, CHUNK)
    source, live, filler = open_request(
        requests, at.sequence, sequences, at.first, at.end, slots, depth
    )
    x, y = open_rows(x, at.batch, 0), open_rows(y, at.batch, 0)
    if not live:
        for token in range(at.start, at.stop):
            _store(y, token, columns, True, filler)
    elif requests.parents is not None:
        if at.start == at.first:
            root = _first_window(x, h_in, source, requests, at, columns, live, W, S)
            parameters = _parameters(weight, bias, columns, channels, W)
            _convolve_tree(x, residual, y, h_out, root, parameters, requests, at, columns, S, SILU)
    elif (at.start < at.stop) | (at.start == at.first):
        taps, b = _parameters(weight, bias, columns, channels, W)
        window = _first_window(x, h_in, source, requests, at, columns, live, W, S)
        if h_out is not None and at.start == at.first:
            tl.debug_barrier()  # every thread has read the state that this may overwrite
            kept = window
            begin = at.first if EVERY_TOKEN else tl.maximum(at.first, at.end - W)
            for token in range(begin, at.end):
                kept = _pushed(kept, _load(x, token, columns, True))
                if EVERY_TOKEN:
                    target = slot_at(requests, at.sequence, token - at.first, live)
                    if target >= 0:
                        _store_window(h_out, target, columns, kept, S)
            if not EVERY_TOKEN:
                _store_window(h_out, source, columns, kept, S)

        for start in range(at.start, at.stop, UNROLL):
            rows: Value = ()
            for i in tl.static_range(UNROLL):
                rows += (_load(x, start + i, columns, start + i < at.stop),)
            for i in tl.static_range(UNROLL):
                window = _pushed(window, rows[i])
                z, valid = _weighted(window, taps, b), start + i < at.stop
                _store_output(z, residual, y, at.batch, start + i, columns, valid, SILU)


@triton.jit
def _from_final_state(
    dh_out: Value, at: Chunk, token: tl.tensor, columns: tl.tensor, live: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """The gradient that an input gets by being in the final state."""
    addresses, inside = _in_state(dh_out, at.sequence, columns, token - (at.end - S))
    held = live & (token >= at.end - S) & (token < at.end)
    return tl.load(addresses, inside & held, 0).to(tl.float32)


@triton.jit
def _load_pairs(
    x: Value, dy: Value, start: tl.tensor, stop: tl.tensor, columns: tl.tensor
) -> Value:
    rows: Value = ()
    for i in tl.static_range(UNROLL):
        valid = start + i < stop
        rows += (_load(x, start + i, columns, valid), _load(dy, start + i, columns, valid))
    return rows


@triton.jit(do_not_specialize=["cu_seqlens", "length", "sequences"])
def _grad_convolve(
    x: Value,
    weight: tl.tensor,
    bias: Value,
    h_in: Value,
    dy: Value,
    dh_out: Value,
    dx: Value,
    d_residual: Value,
    dh_in: Value,
    partials: tl.tensor,
    cu_seqlens: Value,
    length: tl.tensor,
    sequences: tl.tensor,
    channels: tl.tensor,
    W: tl.constexpr,
    S: tl.constexpr,
    SILU: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """The step at token t finds dzₜ, which completes the gradient of the input at t − (W − 1)."""
    blocks = tl.cdiv(channels, BLOCK)
    slot, columns = (
        tl.program_id(0) // blocks,
        tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK),
    )
    at = _own_chunk(slot, cu_seqlens, length, sequences, CHUNK)
    live, opens = at.sequence < sequences, at.start == at.first
    x, dy, dx = open_rows(x, at.batch, 0), open_rows(dy, at.batch, 0), open_rows(dx, at.batch, 0)
    taps, b = _parameters(weight, bias, columns, channels, W)
    window = _window_before(x, h_in, at.sequence, at, columns, live & (at.start < at.stop), W, S)
    zero = tl.zeros([BLOCK], tl.float32)
    flipped: Value = ()
    for j in tl.static_range(W):
        flipped += (taps[W - 1 - j],)
    dzs, dw, db = (zero,) * W, (zero,) * W, zero
    if dh_in is not None and S == W:
        # No output reads the oldest input.
        oldest = zero
        if dh_out is not None:
            oldest = _from_final_state(dh_out, at, at.first - W, columns, live, S)
        addresses, inside = _in_state(dh_in, at.sequence, columns, 0)
        tl.store(addresses, oldest, inside & live & opens)

    last = tl.where((at.start < at.stop) | opens, at.stop + (W - 1), at.start)
    readable = tl.where(live, tl.minimum(last, at.end), 0)
    # Few warps fit in an SM, so each loads the next tokens while it computes.
    ahead = _load_pairs(x, dy, at.start, readable, columns)
    for start in range(at.start, last, UNROLL):
        rows, ahead = ahead, _load_pairs(x, dy, start + UNROLL, readable, columns)
        for i in tl.static_range(UNROLL):
            token, dz = start + i, rows[2 * i + 1].to(tl.float32)
            window = _pushed(window, rows[2 * i])
            if d_residual is not None:
                _store(open_rows(d_residual, at.batch, 0), token, columns, token < at.stop, dz)
            if SILU:
                z = _weighted(window, taps, b)
                up = sigmoid(z)
                dz *= up * (1 + z * (1 - up))
            dzs, own = _pushed(dzs, dz), tl.where(token < at.stop, dz, 0.0)
            sums: Value = ()
            for j in tl.static_range(W):
                sums += (dw[j] + own * window[j],)
            dw = sums
            if bias is not None:
                db += own

            done, grad = token - (W - 1), _weighted(dzs, flipped, zero)
            if dh_out is not None:
                grad += _from_final_state(dh_out, at, done, columns, live, S)
            _store(dx, done, columns, (done >= at.start) & (done < at.stop), grad)
            if dh_in is not None:
                addresses, inside = _in_state(dh_in, at.sequence, columns, done - at.first + S)
                tl.store(addresses, grad, inside & live & opens & (done < at.first))

    partials += slot.to(tl.int64) * (W + 1) * dx.width + columns
    for j in tl.static_range(W + 1):
        tl.store(partials + j * dx.width, db if j == W else dw[j], columns < dx.width)


def _state(x: Tensor | None) -> tuple[Any, ...] | None:
    """With W = 1, a state may have no columns."""
    return None if x is None or x.shape[2] == 0 else (x, *x.stride(), x.shape[1])


def _slots(p: Convolution, chunk: int) -> int:
    batch, length, _ = p.x.shape
    return (
        batch * cdiv(length, chunk) if p.cu_seqlens is None else length // chunk + p.sequences + 1
    )


def _launch(kernel: Any, p: Convolution, chunk: int, **others: Any) -> None:
    (_, length, channels), width = p.x.shape, int(p.weight.shape[1])
    arguments = {
        "x": rows_operand(p.x),
        "weight": p.weight.contiguous(),
        "bias": None if p.bias is None else p.bias.contiguous(),
        "h_in": _state(p.initial_state),
        "cu_seqlens": None if p.cu_seqlens is None else p.cu_seqlens.contiguous(),
        "length": length,
        "sequences": p.sequences,
        "channels": channels,
        "W": width,
        "S": width if p.initial_state is None else int(p.initial_state.shape[2]),
        "SILU": p.silu,
        "CHUNK": chunk,
    }
    grid = (_slots(p, chunk) * cdiv(channels, BLOCK.value),)
    options = {} if p.cu_seqlens is None else ASSERTING
    launch(kernel, grid, **arguments | others | options, num_warps=4)


def convolve(p: Convolution, y: Tensor, final_state: Tensor | None, indices: PoolIndices) -> None:
    """`final_state` may be the initial one. With a pool, it is."""
    requests = request_arguments(p, indices, p.sequences)
    with staged(y) as (buffer,):
        tensors = {"residual": rows_operand(p.residual), "y": rows_operand(buffer)}
        _launch(_convolve, p, _FORWARD_CHUNK, **tensors, h_out=_state(final_state), **requests)


def convolve_backward(
    p: Convolution, dy: Tensor, d_final_state: Tensor | None, grads: Convolution
) -> None:
    width = int(p.weight.shape[1])
    chunk = _BACKWARD_STEPS - (width - 1)
    shape = _slots(p, chunk), width + 1, padded(p.x.shape[2])
    partials = dy.new_empty(shape, dtype=torch.float32)
    with staged(*(x for x in (grads.x, grads.residual) if x is not None)) as (dx, *d_residual):
        _launch(
            _grad_convolve,
            p,
            chunk,
            dy=rows_operand(dy),
            dh_out=_state(d_final_state),
            dx=rows_operand(dx),
            d_residual=rows_operand(d_residual[0] if d_residual else None),
            dh_in=_state(grads.initial_state),
            partials=partials,
        )
    sum_partials(partials, grads.weight, grads.bias)
