"""The PyTorch backend. `_ops.operators` says what each function fills."""

from torch import Tensor

from eva_ops._context_parallel import Part, return_gradients
from eva_ops._problems import Aggregation, Pooling
from eva_ops._torch import attention, pooling
from eva_ops._torch.decoding import decode as decode
from eva_ops._torch.documents import find_documents as find_documents
from eva_ops._torch.nan_isolation import NanIsolation


def _write(outputs: list[Tensor], results: list[Tensor]) -> None:
    for output, result in zip(outputs, results, strict=True):
        output.copy_(result)


def pool(outputs: list[Tensor], p: Pooling, summaries: int, save: bool) -> None:
    _write(outputs, pooling.forward(p, summaries))


def pool_backward(
    outputs: list[Tensor], p: Pooling, saved: list[Tensor], d_pooled: list[Tensor]
) -> None:
    _write(outputs, pooling.backward(p, *d_pooled))


def aggregate(outputs: list[Tensor], a: Aggregation) -> None:
    isolation = NanIsolation(a)
    out, lse = attention.forward(isolation.clean_problem)
    _write(outputs, [isolation.mark(out), lse])


def aggregate_backward(
    outputs: list[Tensor], a: Aggregation, out: Tensor, lse: Tensor, d_out: Tensor
) -> None:
    _write(outputs, attention.backward(a, out, lse, d_out))


def attention_backward(
    d_parameters: list[Tensor], parts: list[Part], mu: Tensor, phi: Tensor, group: str, layout: str
) -> None:
    attended, d_read = [], []
    for part in parts:
        isolation = NanIsolation(part.a)
        out, d_out = isolation.admit(part.out), isolation.admit(part.d_out)
        dq, dk, dv, *d_pooled = attention.backward(isolation.clean_problem, out, part.lse, d_out)
        attended.append((isolation, dq, dk, dv))
        d_read.append(d_pooled)
    d_mu, d_phi = (x.zero_() for x in d_parameters)
    d_own = return_gradients(group, layout, parts, d_read)
    for part, (isolation, dq, dk, dv), d_pooled in zip(parts, attended, d_own, strict=True):
        a = part.a
        p = Pooling(a.k, a.v, mu, phi, None, a.doc_bounds, a.scale, a.window, a.chunk)
        pool_dk, pool_dv, part_mu, part_phi = pooling.backward(p, *d_pooled)
        grads = map(isolation.mark, (dq, dk + pool_dk, dv + pool_dv))
        _write([part.dq, part.dk, part.dv], list(grads))
        d_mu += part_mu
        d_phi += part_phi
