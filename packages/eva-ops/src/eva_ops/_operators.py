"""The operators under the public functions: what each returns, and the call to its backend.

A backend module has one function for each, of the same name, which fills the outputs.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

import eva_ops._configs  # noqa: F401 (it declares the kernels to `override_config`)
from eva_ops._problems import AGGREGATION, POOLING, Aggregation, Pooling
from ops_common._dtypes import accumulator
from ops_common._library import backend_operator, dense_like


def _operator(problem: type[Pooling | Aggregation], extras: str) -> Callable[..., Any]:
    schema = POOLING if problem is Pooling else AGGREGATION
    return backend_operator("eva_ops", problem, schema + extras)


@_operator(Pooling, ", SymInt summaries, bool save")
def pool(p: Pooling, summaries: int, save: bool) -> list[Tensor]:
    """The first `summaries` pooled keys and values, and with `save` what the backward needs."""
    rows = (*p.k.shape[:2], summaries)
    outputs = [x.new_empty(*rows, x.shape[3]) for x in (p.k, p.v)]
    if save:
        # The fields of `_kernels.summarise.Saved`.
        outputs += [p.mu.new_empty(*rows, width) for width in (p.k.shape[3], p.v.shape[3], 2)]
        outputs.append(p.mu.new_empty(*p.k.shape[:3], 2))
    return outputs


@_operator(Pooling, ", Tensor[] saved, Tensor[] d_pooled")
def pool_backward(p: Pooling, saved: list[Tensor], d_pooled: list[Tensor]) -> list[Tensor]:
    return [
        dense_like(p.k),
        dense_like(p.v),
        p.mu.new_empty(p.mu.shape),
        p.phi.new_empty(p.phi.shape),
    ]


@_operator(Aggregation, "")
def aggregate(a: Aggregation) -> list[Tensor]:
    """The output, and each query's log normaliser in the backend's own base."""
    lse = a.q.new_empty(a.q.shape[:3], dtype=accumulator(a.q.dtype))
    return [dense_like(a.q, a.v.shape[3]), lse]


@_operator(Aggregation, ", Tensor out, Tensor lse, Tensor d_out")
def aggregate_backward(a: Aggregation, *rest: Tensor) -> list[Tensor]:
    return [dense_like(x) for x in a[:3]] + [x.new_empty(x.shape) for x in (a.pooled_k, a.pooled_v)]


@_operator(
    Aggregation,
    ", Tensor out, Tensor lse, Tensor d_out, Tensor mu, Tensor phi, Tensor[] saved, str group",
)
def attention_backward(
    a: Aggregation, out: Tensor, lse: Tensor, d_out: Tensor, mu: Tensor, phi: Tensor, *rest: Any
) -> list[Tensor]:
    """`aggregate_backward` and `pool_backward` in one: dq, dk, dv, dμ and dφ."""
    return [dense_like(x) for x in a[:3]] + [mu.new_empty(mu.shape), phi.new_empty(phi.shape)]
