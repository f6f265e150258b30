"""The Triton backend: the order of the launches. `_ops.operators` says what each function fills."""

import torch
from torch import Tensor

from eva_ops._context_parallel import Part, return_gradients
from eva_ops._kernels.decode import decode as decode
from eva_ops._kernels.documents import find_documents as find_documents
from eva_ops._kernels.forward import attend
from eva_ops._kernels.grad_kv import allocate_sums, grad_kv
from eva_ops._kernels.grad_pool import grad_pool, pooling_inputs
from eva_ops._kernels.grad_q import grad_q
from eva_ops._kernels.grad_summaries import grad_summaries
from eva_ops._kernels.operands import Operands, aligned_pooling
from eva_ops._kernels.summarise import summarise
from eva_ops._layouts import join
from eva_ops._problems import Aggregation, Pooling, Saved
from ops_common._kernels.operands import aligned, staged
from ops_common._runtime.plans import opaque


def pool(outputs: list[Tensor], p: Pooling, summaries: int, save: bool) -> None:
    pooled_k, pooled_v, *rest = outputs
    saved = Saved(*rest) if save else None
    with staged(pooled_k, pooled_v) as pooled:
        if saved is None:
            summarise(aligned_pooling(p), pooled, None)
        else:
            with staged(saved.mean_k, saved.mean_v) as (mean_k, mean_v):
                summarise(aligned_pooling(p), pooled, saved._replace(mean_k=mean_k, mean_v=mean_v))


@opaque
def _finish_sums(grads: list[Tensor], parts: list[Tensor]) -> None:
    sums = join(parts, 2)
    for which, grad in enumerate(grads):
        torch.sum(sums[:, :, :, which, : grad.shape[3]], (0, 2), out=grad[0, :, 0])


def pool_backward(
    outputs: list[Tensor], p: Pooling, saved: list[Tensor], d_pooled: list[Tensor]
) -> None:
    p, (*rows, d_mu, d_phi) = aligned_pooling(p), outputs
    with staged(*rows) as (dk, dv):
        sums = grad_pool(p, pooling_inputs(p.mu, p.phi, saved, d_pooled), dk, dv)
    _finish_sums([d_mu, d_phi], [sums])


def aggregate(outputs: list[Tensor], a: Aggregation) -> None:
    out, lse = outputs
    with staged(out) as (buffer,):
        attend(Operands(a), buffer, lse)


@opaque
def _pad_summaries(output: Tensor, grad: Tensor) -> None:
    """The later summaries were not read, and so have no gradient."""
    output[:, :, : grad.shape[2]] = grad[..., : output.shape[3]]
    output[:, :, grad.shape[2] :] = 0


def aggregate_backward(
    outputs: list[Tensor], a: Aggregation, out: Tensor, lse: Tensor, d_out: Tensor
) -> None:
    x, out, d_out = Operands(a), aligned(out), aligned(d_out)
    statistics, (*rows, d_pooled_k, d_pooled_v) = lse.new_empty(*lse.shape, 2), outputs
    with staged(*rows) as (dq, dk, dv):
        grad_q(x, out, d_out, lse, dq, statistics)
        grad_kv(x, d_out, statistics, dk, dv)
    d_pooled = grad_summaries(x, d_out, statistics)
    for output, grad in zip((d_pooled_k, d_pooled_v), d_pooled, strict=True):
        _pad_summaries(output, grad)


def attention_backward(
    d_parameters: list[Tensor], parts: list[Part], mu: Tensor, phi: Tensor, group: str, layout: str
) -> None:
    """Fill dμ, dφ and each part's gradients. Between the two loops, the ranks exchange once."""
    operands, d_read, sums = [], [], []
    for part in parts:
        x, d_out = Operands(part.a), aligned(part.d_out)
        statistics = part.lse.new_empty(*part.lse.shape, 2)
        sums.append(allocate_sums(x, d_out))
        with staged(part.dq) as (dq,):
            grad_q(x, aligned(part.out), d_out, part.lse, dq, statistics)
        d_read.append(grad_summaries(x, d_out, statistics))
        operands.append((x, d_out, statistics))
    for i, d_pooled in enumerate(return_gradients(group, layout, parts, d_read)):
        pooling = pooling_inputs(mu, phi, parts[i].saved, d_pooled)
        with staged(parts[i].dk, parts[i].dv) as (dk, dv):
            grad_kv(*operands[i], dk, dv, pooling, sums[i])
    _finish_sums(d_parameters, sums)
