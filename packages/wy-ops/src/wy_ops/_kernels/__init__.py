"""The Triton backend: each operator as a sequence of launches."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ops_common._kernels.operands import aligned, staged
from ops_common._linear._kernels.call import BackwardParts, by_head
from ops_common._linear._kernels.chunks import Chunks, fill_chunk_table, find_chunks
from ops_common._linear._kernels.gated.reverse_scan import launch_reverse_scan
from ops_common._linear._kernels.gated.scan import launch_scan
from ops_common._linear.problem import Backward, Forward
from ops_common._linear.split import allocate_chunk_table
from ops_common._runtime.plans import opaque
from wy_ops._kernels import representation
from wy_ops._kernels.gates import activate, grad_gates
from wy_ops._kernels.gradients import gradients
from wy_ops._kernels.layer_step import layer_step as layer_step
from wy_ops._kernels.operands import Operands, Scratch
from wy_ops._kernels.prepare import prepare
from wy_ops._kernels.step import step as step
from wy_ops._problems import Representation


def forward(call: Forward) -> None:
    with Operands.forward(call) as (x, scan):
        activate(x)
        if twin := x.twin(x.prepare_config, "forward"):
            x.scan_segments(twin.launch_scan, scan)
        else:
            prepare(x)
            x.scan_segments(launch_scan, scan)


@opaque
def _sum_partials(partials: Tensor, d_A_log: Tensor, d_bias: Tensor | None) -> None:
    for grad, total in zip((d_A_log, d_bias), partials.sum(0).unbind(1), strict=True):
        if grad is not None:
            grad.copy_(total)


def backward(call: Backward) -> None:
    parts = BackwardParts(Operands, call)
    scratch = Scratch(parts.p, call.saved, parts.count)
    for x, scan, grads, own in parts:
        dv = grads.v if x.matrices.dtype == x.v.dtype else scratch.wide_dv
        reverse = scan._replace(out=dv, states=scratch.d_states)
        x.scan_segments(launch_reverse_scan, reverse)
        grad_gates(x, gradients(x, reverse, grads, scratch), dv, grads, own(scratch.partials))
    if scratch.partials is not None:
        _sum_partials(scratch.partials, call.grads.A_log, call.grads.dt_bias)


def _by_chunk(
    kernel: Callable[[Chunks, list[Any]], None],
    p: Representation,
    rows: Sequence[Tensor],
    others: Callable[[list[Tensor]], list[Tensor | None]],
    d_gates: Sequence[Tensor] = (),
) -> None:
    """Launch on k, v, β, `others(buffers)` and `d_gates`. `buffers` are aligned `rows`."""
    table, (batch, length) = allocate_chunk_table(p.cu_seqlens, p.k, p.chunk), p.k.shape[:2]
    chunks = find_chunks(batch, length, p.chunk, table)
    fill_chunk_table(p.cu_seqlens, table, length, p.chunk)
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
    inputs, (dk, dv, d_beta, dg) = (g.contiguous(), *map(aligned, rest)), outputs
    _by_chunk(representation.grad_represent, p, (dk, dv), lambda out: [*inputs, *out], (d_beta, dg))
