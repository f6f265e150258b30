"""The Triton backend: the order of the launches. `_operators` says what each function fills."""

from torch import Tensor

from eva_ops._exchange import return_gradients
from eva_ops._kernels.decode import Steps as Steps
from eva_ops._kernels.decode import decode as decode
from eva_ops._kernels.forward import attend
from eva_ops._kernels.grad_kv import grad_kv
from eva_ops._kernels.grad_pool import grad_pool, pooling_inputs
from eva_ops._kernels.grad_q import grad_q
from eva_ops._kernels.grad_summaries import grad_summaries
from eva_ops._kernels.operands import Operands, aligned_pooling
from eva_ops._kernels.summarise import summarise
from eva_ops._problems import Aggregation, Pooling
from ops_common._launch import aligned, staged


def pool(outputs: list[Tensor], p: Pooling, summaries: int, save: bool) -> None:
    with staged(*outputs[:4]) as rows:
        summarise(aligned_pooling(p), pooled=rows[:2], saved=rows[2:] + outputs[4:])


def pool_backward(
    outputs: list[Tensor], p: Pooling, saved: list[Tensor], d_pooled: list[Tensor]
) -> None:
    p = aligned_pooling(p)
    inputs = pooling_inputs(p.mu, p.phi, saved, d_pooled)
    with staged(*outputs[:2]) as (dk, dv):
        _finish_sums(outputs[2:], grad_pool(p, inputs, dk, dv))


def aggregate(outputs: list[Tensor], a: Aggregation) -> None:
    with staged(outputs[0]) as (out,):
        attend(Operands(a), out, lse=outputs[1])


def aggregate_backward(
    outputs: list[Tensor], a: Aggregation, out: Tensor, lse: Tensor, d_out: Tensor
) -> None:
    x, d_out = Operands(a), aligned(d_out)
    with staged(*outputs[:3]) as (dq, dk, dv):
        statistics = grad_q(x, aligned(out), d_out, lse, dq)
        grad_kv(x, d_out, statistics, dk, dv, pooling=None)
    for output, grad in zip(outputs[3:], grad_summaries(x, d_out, statistics), strict=True):
        output[:, :, : x.summaries] = grad[..., : output.shape[3]]
        output[:, :, x.summaries :] = 0


def attention_backward(
    outputs: list[Tensor],
    a: Aggregation,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    mu: Tensor,
    phi: Tensor,
    saved: list[Tensor],
    group: str,
) -> None:
    x, d_out = Operands(a), aligned(d_out)
    with staged(*outputs[:3]) as (dq, dk, dv):
        statistics = grad_q(x, aligned(out), d_out, lse, dq)
        d_pooled = return_gradients(
            group, grad_summaries(x, d_out, statistics), a.k.shape[2] // a.chunk
        )
        inputs = pooling_inputs(mu, phi, saved, d_pooled)
        _finish_sums(outputs[3:], grad_kv(x, d_out, statistics, dk, dv, inputs))


def _finish_sums(grads: list[Tensor], sums: Tensor) -> None:
    for grad, total in zip(grads, sums.sum((0, 2)).unbind(1), strict=True):
        grad[0, :, 0] = total[:, : grad.shape[3]]
