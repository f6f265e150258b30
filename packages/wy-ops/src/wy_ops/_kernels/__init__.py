"""The Triton backend: each operator as a sequence of launches."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ops_common._kernels.operands import aligned, staged
from ops_common._linear._kernels.call import by_head, contiguous, values_first
from ops_common._linear._kernels.chunks import Chunks, fill_table, find_chunks
from ops_common._linear.batch_split import halves
from ops_common._linear.context_parallel import ContextParallel
from ops_common._linear.split import allocate_table
from ops_common._runtime.plans import opaque
from wy_ops._kernels import representation
from wy_ops._kernels.gates import activate, grad_gates
from wy_ops._kernels.gradients import gradients
from wy_ops._kernels.operands import Operands, allocate_scratch
from wy_ops._kernels.prepare import prepare
from wy_ops._kernels.reverse_scan import reverse_map, reverse_scan
from wy_ops._kernels.scan import map_segments, rescan, scan
from wy_ops._kernels.step import step as step
from wy_ops._problems import DeltaRule, Representation, Saved


def _readable(p: DeltaRule) -> DeltaRule:
    """The problem with its tensors laid out for the kernels, which mostly copies nothing."""
    return p._replace(
        q=aligned(p.q),
        k=aligned(p.k),
        v=aligned(p.v),
        g=contiguous(p.g),
        beta=contiguous(p.beta),
        A_log=contiguous(p.A_log),
        dt_bias=contiguous(p.dt_bias),
        initial=contiguous(p.initial),
    )


def delta_rule(
    given: DeltaRule,
    out: Tensor,
    final: Tensor | None,
    tensors: list[Tensor],
    cp: ContextParallel | None,
) -> None:
    p, saved = _readable(given), Saved(*tensors)
    x = Operands(p, saved, cp, None)
    initial = values_first(p.initial, p.v_first)
    fill_table(p.cu_seqlens, saved.table, x.chunks.length, x.chunks.size)
    activate(p, x.chunks, x.vectors)
    prepare(x)
    if x.cuttable:
        map_segments(x, initial)
    x.link_segments(saved.carried, saved.maps, reverse=False)
    with staged(out) as buffers:
        (o,) = by_head(*buffers)
        scan(x, initial, o, values_first(final, p.v_first))
        x.chunks.clear_tail(o)


@opaque
def _sum_parts(parts: Tensor, d_A_log: Tensor, d_bias: Tensor | None) -> None:
    for grad, total in zip((d_A_log, d_bias), parts.sum(0).unbind(1), strict=True):
        if grad is not None:
            grad.copy_(total)


def delta_rule_backward(
    given: DeltaRule,
    tensors: list[Tensor],
    d_out: Tensor,
    d_final: Tensor | None,
    grads: list[Any],
    cp: ContextParallel | None,
) -> None:
    p, d_out, d_final = _readable(given), aligned(d_out), contiguous(d_final)
    saved, pieces = Saved(*tensors), halves(p, cp)
    scratch = allocate_scratch(p, saved, len(pieces))
    dq, dk, dv, dg, d_beta, d_A_log, d_bias, d_initial = grads
    with staged(dq, dk, dv) as buffers:
        for half in pieces:
            x = Operands(p, saved, cp, half)
            do, *dqkv = by_head(*map(x.own, (d_out, *buffers)))
            incoming = do, values_first(x.own(d_final), p.v_first)
            rescan(x, values_first(x.p.initial, p.v_first), scratch)
            if x.cuttable:
                reverse_map(x, incoming, scratch)
            x.link_segments(scratch.d_carried, saved.maps, reverse=True)
            reverse_scan(x, incoming, dqkv[2], values_first(x.own(d_initial), p.v_first), scratch)
            gradients(x, do, dqkv, scratch)
            d_gates = map(x.own, (dg, d_beta, scratch.parts))
            grad_gates(x.p, x.chunks, x.vectors, scratch.terms, *d_gates)
            x.chunks.clear_tail(*dqkv, dg, d_beta)
    if scratch.parts is not None:
        _sum_parts(scratch.parts, d_A_log, d_bias)


def _by_chunk(
    kernel: Callable[[Chunks, list[Any]], None],
    p: Representation,
    rows: Sequence[Tensor],
    others: Callable[[list[Tensor]], list[Tensor | None]],
    d_gates: Sequence[Tensor] = (),
) -> None:
    """Launch on k, v, β, `others(buffers)` and `d_gates`. The buffers stand for the `rows`."""
    table, (batch, length) = allocate_table(p.cu_seqlens, p.k, p.chunk), p.k.shape[:2]
    chunks = find_chunks(batch, length, p.chunk, table)
    fill_table(p.cu_seqlens, table, length, p.chunk)
    with staged(*rows) as buffers:
        chunks.clear_tail(*by_head(*buffers), *d_gates)
        inputs = aligned(p.k), aligned(p.v), p.beta.contiguous()
        kernel(chunks, [*inputs, *others(buffers), *d_gates])


def represent(outputs: list[Tensor], p: Representation, g: Tensor, matrices: int) -> None:
    unwanted = [None] * (2 - matrices)
    _by_chunk(representation.represent, p, outputs, lambda out: [g.contiguous(), *out, *unwanted])


def recompute(outputs: list[Tensor], p: Representation, Aw: Tensor, Au: Tensor) -> None:
    matrices = aligned(Aw), aligned(Au)
    _by_chunk(representation.represent, p, outputs, lambda out: [None, *out, *matrices])


def represent_backward(outputs: list[Tensor], p: Representation, g: Tensor, *rest: Tensor) -> None:
    inputs, rows, d_gates = (g.contiguous(), *map(aligned, rest)), outputs[:2], outputs[2:]
    _by_chunk(representation.grad_represent, p, rows, lambda out: [*inputs, *out], d_gates)
