"""The Triton backend: the operator as a sequence of launches."""

from typing import Any

import torch
from torch import Tensor

from dplr_ops._kernels.gradients import gradients
from dplr_ops._kernels.hard_gradients import hard_gradients
from dplr_ops._kernels.levels import prepare_hard
from dplr_ops._kernels.operands import Operands, Scanned
from dplr_ops._kernels.prepare import prepare
from dplr_ops._kernels.scan import scan
from dplr_ops._kernels.step import step as step
from dplr_ops._problem import DeltaRule, Kept
from ops_common._launch import aligned, staged
from ops_common._recurrence.call import by_head, contiguous, values_first
from ops_common._recurrence.plan import plan_scan
from ops_common._replay import replay


def _readable(p: DeltaRule) -> DeltaRule:
    """The problem with its tensors laid out for the kernels, which mostly copies nothing."""
    return DeltaRule._make([*map(aligned, p[:6]), contiguous(p.initial), *p[7:]])


def delta_rule(given: DeltaRule, out: Tensor, final: Tensor | None, tensors: list[Tensor]) -> None:
    p, kept = _readable(given), Kept(*tensors)
    scores = [torch.empty_like(kept.inverses) for _ in range(3)]

    def run() -> None:
        x, (o,) = Operands(p, kept, scores), by_head(*buffers)
        ends = values_first(p.initial, p.v_first), values_first(final, p.v_first)
        x.chunks.fill_table()
        prepare(x, forward=True)
        prepare_hard(x, forward=True)
        scan(x, x.v, o, ends, x.forward, kept.carried, reverse=False)
        x.chunks.clear_tail(o)

    with staged(out) as buffers:
        replay(run, [*p[:8], *buffers, final, *kept, *scores], *p[8:], plan_scan(p.k, p.v).split)


def delta_rule_backward(
    given: DeltaRule, tensors: list[Tensor], d_out: Tensor, d_final: Tensor | None, grads: list[Any]
) -> None:
    p, kept = _readable(given), Kept(*tensors)
    d_out, d_final, d_initial = aligned(d_out), contiguous(d_final), grads[6]
    backward = Scanned(torch.empty_like(kept.states), torch.empty_like(kept.updates))
    d_carried = torch.empty_like(kept.carried)

    def run() -> None:
        x = Operands(p, kept, [t.as_strided(like.shape, like.stride()) for t in room])
        do, dq, dk, dv, *rest = by_head(d_out, *buffers)
        ends = values_first(d_final, p.v_first), values_first(d_initial, p.v_first)
        if not x.fused:
            prepare(x, forward=False)
        prepare_hard(x, forward=False)
        scan(x, do, dv, ends, backward, d_carried, reverse=True)
        gradients(x, do, backward, [dq, dk, *rest])
        hard_gradients(x, do, backward, [dq, dk, *rest])
        x.chunks.clear_tail(dq, dk, dv, *rest)

    with staged(*grads[:6]) as buffers:
        # The scores are done with before dq, dk and da are written, and so borrow their memory.
        like = kept.inverses
        fits = p.k.shape[3] >= like.shape[3]
        room = [buffers[i] if fits else torch.empty_like(like) for i in (0, 1, 3)]
        used = [*p[:8], d_out, d_final, d_initial, *buffers, *kept, *backward, d_carried, *room]
        replay(run, used, *p[8:], plan_scan(p.k, p.v).split)
