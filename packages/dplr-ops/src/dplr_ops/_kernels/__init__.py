"""The Triton backend: the operator as a sequence of launches."""

from typing import Any

from torch import Tensor

from dplr_ops._kernels.gradients import gradients, reads_before_writing
from dplr_ops._kernels.levels import prepare_hard
from dplr_ops._kernels.operands import Direction, Operands, Scanned
from dplr_ops._kernels.prepare import prepare
from dplr_ops._kernels.scan import map_segments, scan
from dplr_ops._kernels.step import step as step
from dplr_ops._problems import DeltaRule, Saved
from ops_common._kernels.operands import aligned, staged
from ops_common._linear._kernels.call import by_head, contiguous, values_first
from ops_common._linear._kernels.chunks import fill_table
from ops_common._linear.batch_split import half_of, halves, room_for
from ops_common._linear.context_parallel import ContextParallel


def _readable(p: DeltaRule) -> DeltaRule:
    """The problem with its tensors laid out for the kernels, which mostly copies nothing."""
    tensors: dict[str, Any] = {name: aligned(x) for name, x in p.per_token.items()}
    return p._replace(**tensors, initial=contiguous(p.initial))


def delta_rule(
    given: DeltaRule,
    out: Tensor,
    final: Tensor | None,
    tensors: list[Tensor],
    cp: ContextParallel | None,
) -> None:
    p, saved = _readable(given), Saved(*tensors)
    scores = [room_for(saved.inverses, 1) for _ in range(3)]
    x = Operands(p, saved, scores, cp, None)
    way = Direction(x.v, values_first(p.initial, p.v_first), saved.carried, reverse=False)
    fill_table(p.cu_seqlens, saved.table, x.chunks.length, x.chunks.size)
    prepare(x, forward=True)
    prepare_hard(x, forward=True)
    map_segments(x, way)
    x.link_segments(saved.carried, saved.maps, reverse=False)
    with staged(out) as buffers:
        (o,) = by_head(*buffers)
        scan(x, way, o, values_first(final, p.v_first), x.forward)
        x.chunks.clear_tail(o)


def delta_rule_backward(
    given: DeltaRule,
    tensors: list[Tensor],
    d_out: Tensor,
    d_final: Tensor | None,
    grads: list[Any],
    cp: ContextParallel | None,
) -> None:
    p, saved = _readable(given), Saved(*tensors)
    *d_tokens, d_initial = grads
    d_out, d_final = aligned(d_out), contiguous(d_final)
    d_carried, pieces = room_for(saved.carried, 1), halves(p, cp)
    # The scores are done with before dq, dk and da are written, and so borrow their memory.
    borrowed = p.k.dtype == saved.inverses.dtype and p.k.shape[3] >= saved.inverses.shape[3]
    rooms = [] if borrowed else [room_for(saved.inverses, len(pieces)) for _ in range(3)]
    # Store Z in db's buffer. That is safe only when one program handles the whole chunk, reading Z
    # before it writes db.
    in_place = p.k.shape[3] == p.v.shape[3] and reads_before_writing(p, d_out)
    d_states = room_for(saved.states, len(pieces))
    z = None if in_place else room_for(saved.updates, len(pieces))

    with staged(*d_tokens) as buffers:
        for half in pieces:
            like = half_of(saved.inverses, half)
            scores = rooms or [
                half_of(buffers[i], half).as_strided(like.shape, like.stride()) for i in (0, 1, 3)
            ]
            x = Operands(p, saved, scores, cp, half)
            do, dq, dk, dv, da, db, dw = by_head(*map(x.own, (d_out, *buffers)))
            way = Direction(do, values_first(x.own(d_final), p.v_first), d_carried, reverse=True)
            backward = Scanned(d_states, db if z is None else z)
            if not x.fused:
                prepare(x, forward=False)
            prepare_hard(x, forward=False)
            map_segments(x, way)
            x.link_segments(d_carried, saved.maps, reverse=True)
            scan(x, way, dv, values_first(x.own(d_initial), p.v_first), backward)
            gradients(x, do, backward, [dq, dk, da, db, dw])
            x.chunks.clear_tail(dq, dk, dv, da, db, dw)
