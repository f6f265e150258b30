"""The scan over chunks, in either direction. A program holds some of a head's values.

If it is `FUSED`, it computes the scores of mild chunks as it goes, and reads those of hard ones.
Each run of one kind has a loop of its own, so that the loads are pipelined and nothing branches.
With no `out` to write, it finds what each segment does to the state.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dplr_ops._kernels.inverse import least_hard
from dplr_ops._kernels.operands import Direction, Operands, Scanned
from dplr_ops._kernels.steps import Scan, fused_step, stored_step
from dplr_ops._kernels.triangles import bit_mask, lag, pinned_lag
from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import operand, pointer_operand
from ops_common._kernels.tile import Value, open_rows
from ops_common._linear._kernels.segments import SIZES, segment_at
from ops_common._linear._kernels.state_io import (
    first_state,
    is_idle,
    leave_state,
    own_block,
    state_operand,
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
    x: Scan,
    out: Value,
    states: Value,
    updates: Value,
    first: Value,
    end: tl.tensor,
    STAGES: tl.constexpr,
    DECAY: tl.constexpr,
    PRECISION: tl.constexpr,
    REVERSE: tl.constexpr,
) -> tl.tensor:
    before = tl.where(lag(x.triangle.shape[0]) > 0, 1.0, 0.0).to(tl.bfloat16)
    for step in tl.range(first, end, num_stages=STAGES, disable_licm=True):
        state = stored_step(state, x, out, states, updates, step, before, DECAY, PRECISION, REVERSE)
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
    w_rows: Value,
    totals: Value,
    hard: tl.tensor,
    scale: tl.float32,
    given: Value,
    carried: Value,
    maps: Value,
    out: Value,
    wanted: Value,
    states: Value,
    updates: Value,
    offsets: Value,
    bounds: Value,
    length: tl.tensor,
    sequences: tl.tensor,
    span: tl.tensor,
    uncut: tl.tensor,
    cuts: tl.tensor,
    heads: tl.tensor,
    blocks: tl.tensor,
    height: tl.tensor,
    CHUNK: tl.constexpr,
    VALUES: tl.constexpr,
    K: tl.constexpr,
    DECAY: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    FUSED: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    MAPPING: tl.constexpr = out is None
    block = own_block(heads, blocks, height, VALUES)
    segment = segment_at(
        block.index, offsets, bounds, length, sequences, span, uncut, cuts, CHUNK,
        BEFORE_CUT=MAPPING and not REVERSE, AFTER_CUT=MAPPING and REVERSE,
    )  # fmt: skip
    if is_idle(segment, block):
        return
    state = first_state(given, carried, segment, block, VALUES, K, MAPPING, REVERSE)

    batch, head = segment.batch, block.head
    apart = -pinned_lag(CHUNK) if REVERSE else pinned_lag(CHUNK)
    x = Scan(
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
        open_rows(w_rows, batch, head),
        totals,
        tl.cast(scale, tl.float32),
        segment,
        block,
        bit_mask(apart + 1),
    )
    steps = tl.cdiv(segment.stop - segment.start, CHUNK)
    if FUSED:
        flags, strict, done = hard + segment.slot * heads + head, bit_mask(apart), 0
        # Not a `while`, whose body would be hoisted into registers that the mild steps need.
        for _ in tl.range(steps, num_stages=1, disable_licm=True):
            if done < steps:
                end, state = _end_of_run(flags, heads, done, steps, 0, REVERSE), state.T
                for step in tl.range(done, end, disable_licm=True):
                    state = fused_step(state, x, out, states, updates, step, strict, DECAY, REVERSE)
                done, state = _end_of_run(flags, heads, end, steps, 1, REVERSE), state.T
                # With one stage, this loop leaves room for two programs on an SM.
                state = _stored_run(
                    state, x, out, states, updates, end, done, 1, DECAY, PRECISION, REVERSE
                )
    else:
        state = _stored_run(
            state, x, out, states, updates, 0, steps, None, DECAY, PRECISION, REVERSE
        )
    leave_state(state, wanted, carried, maps, segment, block, MAPPING, REVERSE)


def _config(x: Operands) -> Config:
    if x.k.dtype == torch.float16:
        return x.config("dplr.float16_scan")
    stored = "dplr.wide_decay_scan" if x.w.itemsize > x.k.itemsize else "dplr.scan"
    return x.config("dplr.fused_scan" if x.fused else stored)


def _launch(x: Operands, way: Direction, segments: int, identity: bool, outputs: list[Any]) -> None:
    """`outputs` are the rows to write, the chunks' states and updates, and the last state."""
    config, (out, states, updates, wanted) = _config(x), outputs
    if twin := x.twin(config, "scan", way.values):
        twin.scan(x, way, segments, identity, outputs)
        return
    # Stored scores leave no shared memory for a descriptor's stores to go through.
    stores, values = config.pointers(not x.fused), config.resident
    blocks = cdiv(x.value, values) + identity * cdiv(x.key, values)
    launch(
        _dplr_scan,
        (segments * x.heads * blocks,),
        **x.factors(config),
        v=x.tokens(way.values, config, values),
        **x.matrices(config),
        w_rows=pointer_operand(x.w),
        given=state_operand(way.given),
        carried=pointer_operand(way.carried),
        maps=pointer_operand(x.saved.maps) if identity else None,
        out=None if out is None else x.tokens(out, stores, values),
        wanted=state_operand(wanted),
        states=None if states is None else operand(states, x.width, stores.descriptors, values),
        updates=None if updates is None else x.tokens(updates, stores, values),
        **x.shared | x.segment_arguments,
        blocks=blocks,
        height=x.value,
        VALUES=values,
        K=x.width,
        FUSED=x.fused,
        REVERSE=way.reverse,
        **config.options,
    )


def map_segments(x: Operands, way: Direction) -> None:
    if x.cuttable:
        _launch(x, way, x.cuts.indices, not way.reverse, [None] * 4)


def scan(x: Operands, way: Direction, out: Tensor, wanted: Tensor | None, left: Scanned) -> None:
    """Write the output or dV, the state at the far end, and what is `left` for each chunk."""
    saved = left if left.states.numel() else (None, None)
    _launch(x, way, x.segments, False, [out, *saved, wanted])
