"""The Triton backend: the operator as a sequence of launches."""

from typing import Any

import torch
from torch import Tensor

from dplr_ops._kernels.gradients import gradients, reads_before_writing
from dplr_ops._kernels.levels import prepare_hard
from dplr_ops._kernels.operands import Direction, Operands, Scanned
from dplr_ops._kernels.prepare import prepare
from dplr_ops._kernels.scan import map_segments, scan
from dplr_ops._kernels.step import step as step
from dplr_ops._problem import DeltaRule, Kept
from ops_common._launch import aligned, staged
from ops_common._recurrence.call import by_head, contiguous, run_steps, values_first
from ops_common._recurrence.halves import count_pieces, half_of, room_for
from ops_common._recurrence.plan import plan_scan
from ops_common._recurrence.relay import Relay


def _readable(p: DeltaRule) -> DeltaRule:
    """The problem with its tensors laid out for the kernels, which mostly copies nothing."""
    return DeltaRule._make([*map(aligned, p[:6]), contiguous(p.initial), *p[7:]])


def delta_rule(
    given: DeltaRule, out: Tensor, final: Tensor | None, tensors: list[Tensor], relay: Relay | None
) -> None:
    p, kept = _readable(given), Kept(*tensors)
    scores = [torch.empty_like(kept.inverses) for _ in range(3)]

    def way(x: Operands) -> Direction:
        return Direction(x.v, values_first(p.initial, p.v_first), kept.carried, reverse=False)

    def before(x: Operands) -> None:
        x.chunks.fill_table()
        prepare(x, forward=True)
        prepare_hard(x, forward=True)
        map_segments(x, way(x))

    def after(x: Operands) -> None:
        (o,) = by_head(*buffers)
        scan(x, way(x), o, values_first(final, p.v_first), x.forward)
        x.chunks.clear_tail(o)

    with staged(out) as buffers:
        run_steps(
            lambda half: Operands(p, kept, scores, relay, half),
            (before, after),
            (kept.carried, kept.maps, False),
            relay,
            [*p[:8], *buffers, final, *kept, *scores],
            *p[8:],
            plan_scan(p.k, p.v).split,
        )


def delta_rule_backward(
    given: DeltaRule,
    tensors: list[Tensor],
    d_out: Tensor,
    d_final: Tensor | None,
    grads: list[Any],
    relay: Relay | None,
) -> None:
    p, kept = _readable(given), Kept(*tensors)
    d_out, d_final, d_initial = aligned(d_out), contiguous(d_final), grads[6]
    d_carried, pieces = torch.empty_like(kept.carried), count_pieces(p, relay)
    # The scores are done with before dq, dk and da are written, and so borrow their memory.
    borrowed = p.k.shape[3] >= kept.inverses.shape[3]
    rooms = [] if borrowed else [room_for(kept.inverses, pieces) for _ in range(3)]
    # Z waits in db's, if no chunk's db is written before all of its Z has been read.
    in_place = p.k.shape[3] == p.v.shape[3] and reads_before_writing(p, d_out)
    d_states, z = (
        room_for(kept.states, pieces),
        None if in_place else room_for(kept.updates, pieces),
    )

    def make(half: int | None) -> Operands:
        like = half_of(kept.inverses, half)
        scores = rooms or [
            half_of(buffers[i], half).as_strided(like.shape, like.stride()) for i in (0, 1, 3)
        ]
        return Operands(p, kept, scores, relay, half)

    def way(x: Operands) -> Direction:
        given = values_first(x.own(d_final), p.v_first)
        return Direction(by_head(x.own(d_out))[0], given, d_carried, reverse=True)

    def before(x: Operands) -> None:
        if not x.fused:
            prepare(x, forward=False)
        prepare_hard(x, forward=False)
        map_segments(x, way(x))

    def after(x: Operands) -> None:
        do, dq, dk, dv, da, db, dw = by_head(*map(x.own, (d_out, *buffers)))
        backward = Scanned(d_states, db if z is None else z)
        scan(x, way(x), dv, values_first(x.own(d_initial), p.v_first), backward)
        gradients(x, do, backward, [dq, dk, da, db, dw])
        x.chunks.clear_tail(dq, dk, dv, da, db, dw)

    with staged(*grads[:6]) as buffers:
        run_steps(
            make,
            (before, after),
            (d_carried, kept.maps, True),
            relay,
            [*p[:8], d_out, d_final, d_initial, *buffers, *kept, d_states, z, d_carried, *rooms],
            *p[8:],
            plan_scan(p.k, p.v).split,
            pieces=pieces,
        )
