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
from ops_common._recurrence.halves import in_halves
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
            lambda: Operands(p, kept, scores, relay),
            (before, after),
            (kept.carried, kept.maps, False),
            relay,
            [*p[:8], *buffers, final, *kept, *scores],
            *p[8:],
            plan_scan(p.k, p.v).split,
        )


@in_halves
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
    d_carried = torch.empty_like(kept.carried)

    def way() -> Direction:
        return Direction(by_head(d_out)[0], values_first(d_final, p.v_first), d_carried, True)

    def before(x: Operands) -> None:
        if not x.fused:
            prepare(x, forward=False)
        prepare_hard(x, forward=False)
        map_segments(x, way())

    def after(x: Operands) -> None:
        do, dq, dk, dv, *rest = by_head(d_out, *buffers)
        scan(x, way(), dv, values_first(d_initial, p.v_first), backward)
        gradients(x, do, backward, [dq, dk, *rest])
        x.chunks.clear_tail(dq, dk, dv, *rest)

    with staged(*grads[:6]) as buffers:
        # The scores are done with before dq, dk and da are written, and so borrow their memory.
        like = kept.inverses
        fits = p.k.shape[3] >= like.shape[3]
        room = [buffers[i] if fits else torch.empty_like(like) for i in (0, 1, 3)]
        # Z can wait in db's, if no chunk's db is written before all of its Z has been read.
        in_place = p.k.shape[3] == p.v.shape[3] and reads_before_writing(p, d_out)
        updates = by_head(buffers[4])[0] if in_place else torch.empty_like(kept.updates)
        backward = Scanned(torch.empty_like(kept.states), updates)
        run_steps(
            lambda: Operands(
                p, kept, [t.as_strided(like.shape, like.stride()) for t in room], relay
            ),
            (before, after),
            (d_carried, kept.maps, True),
            relay,
            [*p[:8], d_out, d_final, d_initial, *buffers, *kept, *backward, d_carried, *room],
            *p[8:],
            plan_scan(p.k, p.v).split,
        )
