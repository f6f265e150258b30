"""The scan over chunks, in either direction. A program holds a block of one head's value columns.

If it is `FUSED`, it computes the scores of mild chunks as it goes, and reads those of hard ones.
Each run of consecutive chunks of one kind has its own loop, so that the loads are pipelined and
nothing branches. With `out` None, it is the first pass over a split sequence.
"""

import torch
import triton
import triton.language as tl

from dplr_ops._kernels.decay import ChunkDecay
from dplr_ops._kernels.inverse import least_hard
from dplr_ops._kernels.operands import Operands
from dplr_ops._kernels.steps import ScanRows, fused_step, stored_step
from dplr_ops._kernels.triangles import bit_mask, lag, pinned_lag
from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import operand, pointer_operand
from ops_common._kernels.tile import Value, open_rows
from ops_common._linear._kernels.call import Scan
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
from ops_common._runtime.configs import Config
from ops_common._runtime.sizes import cdiv


@triton.jit
def _end_of_run(
    flags: tl.tensor,
    heads: tl.tensor,
    done: tl.tensor,
    steps: tl.tensor,
    HARD: tl.constexpr,
    REVERSE: tl.constexpr,
) -> tl.tensor:
    """The first step from `done` whose chunk is of the other kind, looking 128 ahead."""
    ahead = done + tl.arange(0, 128)
    index = steps - 1 - ahead if REVERSE else ahead
    hard = tl.load(
        flags + index * heads, mask=ahead < steps, other=(1 - HARD) * least_hard(REVERSE)
    )
    return tl.min(tl.where((hard >= least_hard(REVERSE)) == HARD, done + 128, ahead))


@triton.jit
def _stored_run(
    state: tl.tensor,
    x: ScanRows,
    out: Value,
    states: Value,
    updates: Value,
    first: Value,
    end: tl.tensor,
    STAGES: tl.constexpr,
    NUMERICS: tl.constexpr,
    REVERSE: tl.constexpr,
) -> tl.tensor:
    before = tl.where(lag(x.triangle.shape[0]) > 0, 1.0, 0.0).to(tl.bfloat16)
    for step in tl.range(first, end, num_stages=STAGES, disable_licm=True):
        state = stored_step(state, x, out, states, updates, step, before, NUMERICS, REVERSE)
    return state


@triton.jit
def _fused_runs(
    state: tl.tensor,
    x: ScanRows,
    out: Value,
    states: Value,
    updates: Value,
    done: tl.tensor,
    steps: tl.tensor,
    flags: tl.tensor,
    heads: tl.tensor,
    strict: tl.tensor,
    NUMERICS: tl.constexpr,
    REVERSE: tl.constexpr,
) -> tl.tensor:
    """The steps from `done` to `steps`, in alternating runs of mild and hard chunks."""
    # In a `while` loop, Triton would hoist invariants into registers that the mild steps need.
    for _ in tl.range(steps - done, num_stages=1, disable_licm=True):
        if done < steps:
            end, state = _end_of_run(flags, heads, done, steps, 0, REVERSE), state.T
            for step in tl.range(done, end, disable_licm=True):
                state = fused_step(
                    state, x, out, states, updates, step, strict, NUMERICS.decay, REVERSE
                )
            done, state = _end_of_run(flags, heads, end, steps, 1, REVERSE), state.T
            # With one stage, this loop leaves room for two programs on an SM.
            state = _stored_run(state, x, out, states, updates, end, done, 1, NUMERICS, REVERSE)
    return state


@triton.jit(do_not_specialize=[*SIZES, "blocks"])
def _dplr_scan(
    q: Value,
    k: Value,
    a: Value,
    b: Value,
    w: Value,
    v: Value,
    inverses: Value,
    qk: Value,
    qb: Value,
    ak: Value,
    decay: ChunkDecay,
    scale: tl.float32,
    state_io: StateIO,
    out: Value,
    states: Value,
    updates: Value,
    packing: Packing,
    length: tl.tensor,
    sequences: tl.tensor,
    span: tl.tensor,
    max_unsplit: tl.tensor,
    splits: tl.tensor,
    heads: tl.tensor,
    blocks: tl.tensor,
    height: tl.tensor,
    CHUNK: tl.constexpr,
    VALUES: tl.constexpr,
    K: tl.constexpr,
    NUMERICS: tl.constexpr,
    FUSED: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    FIRST_PASS: tl.constexpr = out is None
    # Triton 3.6 loses a parameter's nested constexprs at a branch, so make them values first.
    state_io = StateIO(*state_io)
    block = own_block(heads, blocks, height, VALUES)
    segment = segment_at(
        block.index, packing, length, sequences, span, max_unsplit, splits, CHUNK,
        BEFORE_SPLIT=FIRST_PASS and not REVERSE, AFTER_SPLIT=FIRST_PASS and REVERSE,
    )  # fmt: skip
    if is_idle(segment, block):
        return
    state = first_state(state_io, segment, block, VALUES, K, FIRST_PASS, REVERSE)

    batch, head = segment.batch, block.head
    apart = -pinned_lag(CHUNK) if REVERSE else pinned_lag(CHUNK)
    x = ScanRows(
        open_rows(q, batch, head),
        open_rows(k, batch, head),
        open_rows(a, batch, head),
        open_rows(b, batch, head),
        open_rows(w, batch, head),
        open_rows(v, batch, head),
        open_rows(inverses, batch, head),
        open_rows(qk, batch, head),
        open_rows(qb, batch, head),
        open_rows(ak, batch, head),
        open_rows(decay.w_rows, batch, head),
        decay.totals,
        tl.cast(scale, tl.float32),
        segment,
        block,
        bit_mask(apart + 1),
    )
    for interval in tl.range(interval_count(state_io, segment, span), disable_licm=True):
        first, end = interval_steps(state_io, segment, span, interval, CHUNK)
        if FUSED:
            flags, strict = decay.hard + segment.slot * heads + head, bit_mask(apart)
            state = _fused_runs(
                state, x, out, states, updates, first, end, flags, heads, strict, NUMERICS, REVERSE
            )
        else:
            state = _stored_run(state, x, out, states, updates, first, end, None, NUMERICS, REVERSE)
        keep_checkpoint(state, state_io, block, segment.slot + end - 1)
    leave_state(state, state_io, segment, block, FIRST_PASS, REVERSE)


def _config(x: Operands, fused: bool) -> Config:
    if x.k.dtype == torch.float16:
        return x.config("dplr.float16_scan")
    stored = "dplr.wide_decay_scan" if x.w.itemsize > x.k.itemsize else "dplr.scan"
    return x.config("dplr.fused_scan" if fused else stored)


def launch_scan(x: Operands, scan: Scan) -> None:
    if twin := x.wide_twin(scan.values):
        twin.launch_scan(x, scan)
        return
    fused = x.fuses(scan.values)
    config = _config(x, fused)
    if fused and (twin := x.twin(config, "scan", scan.values)):
        twin.launch_scan(x, scan)
        return
    # When the scores are loaded, no shared memory is left to stage TMA stores.
    stores, values = config.pointers(not fused), config.resident
    blocks = cdiv(x.value, values) + (cdiv(x.key, values) if scan.finds_transitions else 0)
    launch(
        _dplr_scan,
        (x.segments(scan) * x.heads * blocks,),
        **x.factors(config),
        v=x.tokens(scan.values, config, values),
        # The float16 twins leave the blocks above the diagonal unwritten.
        **x.matrices(config.pointers(x.k.dtype == torch.float16)),
        state_io=x.state_io(scan, pointer_operand),
        out=x.tokens(scan.out, stores, values),
        states=operand(scan.states, x.width, stores.descriptors, values),
        updates=x.tokens(scan.updates, stores, values),
        **x.shared(first_w=True) | x.segment_arguments,
        blocks=blocks,
        height=x.value,
        VALUES=values,
        K=x.width,
        FUSED=fused,
        REVERSE=scan.reverse,
        **config.options,
    )
