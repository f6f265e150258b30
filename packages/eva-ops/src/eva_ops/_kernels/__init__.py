"""The Triton backend: the order of the launches. `_operators` says what each function fills."""

from torch import Tensor

from eva_ops._exchange import return_gradients
from eva_ops._kernels.decode import Steps as Steps
from eva_ops._kernels.decode import decode as decode
from eva_ops._kernels.forward import attend
from eva_ops._kernels.grad_kv import allocate_sums, grad_kv
from eva_ops._kernels.grad_pool import grad_pool, pooling_inputs, pooling_tensors
from eva_ops._kernels.grad_q import grad_q
from eva_ops._kernels.grad_summaries import Shares, grad_summaries
from eva_ops._kernels.operands import Operands, aligned_pooling
from eva_ops._kernels.summarise import summarise
from eva_ops._problems import Aggregation, Pooling
from ops_common._launch import aligned, staged
from ops_common._replay import compile_ahead, replay


def pool(outputs: list[Tensor], given: Pooling, summaries: int, save: bool) -> None:
    p = aligned_pooling(given)
    with staged(*outputs[:4]) as rows:
        rows = rows + outputs[4:]
        replay(lambda: summarise(p, rows[:2], saved=rows[2:]), [*p[:6], *rows], *p[6:])


def pool_backward(
    outputs: list[Tensor], p: Pooling, saved: list[Tensor], d_pooled: list[Tensor]
) -> None:
    p = aligned_pooling(p)
    inputs = pooling_tensors(p.mu, p.phi, saved, d_pooled)
    with staged(*outputs[:2]) as (dk, dv):
        _finish_sums(outputs[2:], grad_pool(p, inputs, dk, dv))


def aggregate(outputs: list[Tensor], a: Aggregation) -> None:
    x, lse = Operands(a), outputs[1]
    with staged(outputs[0]) as (out,):
        x.replay(lambda: attend(x, out, lse), out, lse)


def aggregate_backward(
    outputs: list[Tensor], a: Aggregation, out: Tensor, lse: Tensor, d_out: Tensor
) -> None:
    x, out, d_out = Operands(a), aligned(out), aligned(d_out)
    statistics, shares = lse.new_empty(*lse.shape, 2), Shares(x)

    def run() -> None:
        grad_q(x, out, d_out, lse, dq, statistics)
        grad_kv(x, d_out, statistics, dk, dv)
        grad_summaries(x, d_out, statistics, shares)

    with staged(*outputs[:3]) as (dq, dk, dv):
        x.replay(run, out, d_out, lse, statistics, dq, dk, dv, *shares.wide, *shares.rounded)
    for output, grad in zip(outputs[3:], shares.totals(), strict=True):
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
    x, out, d_out = Operands(a), aligned(out), aligned(d_out)
    statistics, shares, sums = lse.new_empty(*lse.shape, 2), Shares(x), allocate_sums(x, d_out)

    def tokens(pooling: list[Tensor]) -> None:
        grad_kv(x, d_out, statistics, dk, dv, pooling_inputs(pooling), sums)

    def queries_and_summaries() -> None:
        grad_q(x, out, d_out, lse, dq, statistics)
        grad_summaries(x, d_out, statistics, shares)
        compile_ahead(lambda: tokens(pooling_tensors(mu, phi, saved, shares.first)))

    with staged(*outputs[:3]) as (dq, dk, dv):
        both = d_out, statistics
        x.replay(queries_and_summaries, *both, out, lse, dq, *shares.wide, *shares.rounded)
        d_pooled = return_gradients(group, shares.totals(), a.k.shape[2] // a.chunk)
        pooling = pooling_tensors(mu, phi, saved, d_pooled)
        x.replay(lambda: tokens(pooling), *both, dk, dv, sums, *pooling)
    _finish_sums(outputs[3:], sums)


def _finish_sums(grads: list[Tensor], sums: Tensor) -> None:
    for grad, total in zip(grads, sums.sum((0, 2)).unbind(1), strict=True):
        grad[0, :, 0] = total[:, : grad.shape[3]]
