"""The Triton backend: each operator as a sequence of launches."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ops_common._launch import aligned, staged
from ops_common._recurrence.call import by_head, contiguous, run_steps, values_first
from ops_common._recurrence.chunks import Chunks, find_chunks
from ops_common._recurrence.halves import count_pieces
from ops_common._recurrence.plan import plan_scan
from ops_common._recurrence.relay import Relay
from ops_common._replay import replay
from wy_ops._kernels import representation
from wy_ops._kernels.gates import activate, grad_gates
from wy_ops._kernels.gradients import gradients
from wy_ops._kernels.norms import normalise
from wy_ops._kernels.operands import Operands, allocate_copies, allocate_scratch
from wy_ops._kernels.prepare import prepare
from wy_ops._kernels.reverse_scan import reverse_map, reverse_scan
from wy_ops._kernels.scan import map_segments, rescan, scan
from wy_ops._kernels.step import step as step
from wy_ops._problems import DeltaRule, Prepared, Representation


def _readable(p: DeltaRule) -> DeltaRule:
    """The problem with its tensors laid out for the kernels, which mostly copies nothing."""
    return DeltaRule._make([*map(aligned, p[:3]), *map(contiguous, p.optional), *p[8:]])


def delta_rule(
    given: DeltaRule, out: Tensor, final: Tensor | None, kept: list[Tensor], relay: Relay | None
) -> None:
    p, prepared = _readable(given), Prepared(*kept)
    copies = allocate_copies(p)

    def before(x: Operands) -> None:
        x.chunks.fill_table()
        activate(p, x.chunks, x.vectors)
        normalise(x)
        prepare(x)
        if x.cuttable:
            map_segments(x, values_first(p.initial, p.v_first))

    def after(x: Operands) -> None:
        (o,) = by_head(*buffers)
        scan(x, values_first(p.initial, p.v_first), o, values_first(final, p.v_first))
        x.chunks.clear_tail(o)

    with staged(out) as buffers:
        run_steps(
            lambda half: Operands(p, prepared, copies, relay, half),
            (before, after),
            (prepared.carried, prepared.maps, False),
            relay,
            [*p[:9], *buffers, final, *kept, *copies],
            *p[9:],
            plan_scan(p.k, p.v).split,
        )


def delta_rule_backward(
    given: DeltaRule,
    kept: list[Tensor],
    d_out: Tensor,
    d_final: Tensor | None,
    grads: list[Any],
    relay: Relay | None,
) -> None:
    p, d_out, d_final = _readable(given), aligned(d_out), contiguous(d_final)
    prepared, pieces = Prepared(*kept), count_pieces(p, relay)
    scratch, copies = allocate_scratch(p, prepared, pieces), allocate_copies(p, pieces)
    dg, d_beta, d_A_log, d_bias, d_initial = grads[3:]
    for grad in (dg, d_beta):
        if grad is not None and p.cu_seqlens is not None:
            grad.zero_()

    def before(x: Operands) -> None:
        normalise(x)
        rescan(x, values_first(x.p.initial, p.v_first), scratch)
        if x.cuttable:
            reverse_map(x, (by_head(d_out)[0], values_first(d_final, p.v_first)), scratch)

    def after(x: Operands) -> None:
        do, *dqkv = by_head(*map(x.own, (d_out, *buffers)))
        ends = [values_first(x.own(end), p.v_first) for end in (d_final, d_initial)]
        reverse_scan(x, (do, ends[0]), dqkv[2], ends[1], scratch)
        gradients(x, do, dqkv, scratch)
        grad_gates(
            x.p, x.chunks, x.vectors, scratch.terms, *map(x.own, (dg, d_beta, scratch.parts))
        )
        x.chunks.clear_tail(*dqkv)

    with staged(*grads[:3]) as buffers:
        run_steps(
            lambda half: Operands(p, prepared, copies, relay, half),
            (before, after),
            (scratch.d_carried, prepared.maps, True),
            relay,
            [*p[:9], d_out, d_final, *buffers, *grads[3:], *prepared, *scratch, *copies],
            *p[9:],
            plan_scan(p.k, p.v).split,
            pieces=pieces,
        )
    if scratch.parts is not None:
        for grad, total in zip((d_A_log, d_bias), scratch.parts.sum(0).unbind(1), strict=True):
            if grad is not None:
                grad.copy_(total)


def _by_chunk(
    kernel: Callable[[Chunks, list[Any]], None],
    p: Representation,
    rows: Sequence[Tensor],
    others: Callable[[list[Tensor]], list[Tensor | None]],
) -> None:
    """Launch on k, v, β and `others(buffers)`, where the buffers stand for the output `rows`."""
    chunks = find_chunks(p.k.shape[0], p.k.shape[1], p.cu_seqlens, p.chunk)

    def run() -> None:
        chunks.fill_table()
        chunks.clear_tail(*by_head(*buffers))
        kernel(chunks, tensors)

    with staged(*rows) as buffers:
        tensors = [aligned(p.k), aligned(p.v), p.beta.contiguous(), *others(buffers)]
        replay(run, [*tensors, p.cu_seqlens, chunks.table], kernel, p.chunk)


def represent(outputs: list[Tensor], p: Representation, g: Tensor, matrices: int) -> None:
    unwanted = [None] * (2 - matrices)
    _by_chunk(representation.represent, p, outputs, lambda out: [g.contiguous(), *out, *unwanted])


def recompute(outputs: list[Tensor], p: Representation, Aw: Tensor, Au: Tensor) -> None:
    matrices = aligned(Aw), aligned(Au)
    _by_chunk(representation.represent, p, outputs, lambda out: [None, *out, *matrices])


def represent_backward(outputs: list[Tensor], p: Representation, g: Tensor, *rest: Tensor) -> None:
    d_gates = outputs[2:] if p.cu_seqlens is None else [x.zero_() for x in outputs[2:]]
    inputs = g.contiguous(), *map(aligned, rest)
    _by_chunk(representation.grad_represent, p, outputs[:2], lambda out: [*inputs, *out, *d_gates])
