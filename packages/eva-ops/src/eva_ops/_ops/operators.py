"""The operators under `eva_prep_kv` and `eva_agg`, with their gradients.

A backend module has a function for each name given to `filled_by`, which fills the outputs.
"""

from typing import Any

from torch import Tensor

import eva_ops._configs  # noqa: F401 (it declares the kernels to `override_config`)
from eva_ops._problems import Aggregation, Pooling
from ops_common._runtime.backends import filled_by
from ops_common._runtime.custom_op import define, define_differentiable, dense_like
from ops_common._runtime.dtypes import accumulator
from ops_common._runtime.problems import save_problem, saved_problem, schema, take


def allocate_pooled(k: Tensor, v: Tensor, summaries: int) -> list[Tensor]:
    return [x.new_empty(*k.shape[:2], summaries, x.shape[3]) for x in (k, v)]


def allocate_saved(k: Tensor, v: Tensor, summaries: int) -> list[Tensor]:
    """The fields of `Saved`."""
    shapes = [(summaries, k.shape[3]), (summaries, v.shape[3]), (summaries, 2), (k.shape[2], 2)]
    return [k.new_empty(*k.shape[:2], *shape, dtype=accumulator(k.dtype)) for shape in shapes]


def _allocate_pool(p: Pooling, summaries: int, save: bool) -> list[Tensor]:
    pooled = allocate_pooled(p.k, p.v, summaries)
    return pooled + allocate_saved(p.k, p.v, summaries) if save else pooled


def _allocate_pool_grads(p: Pooling, *rest: Any) -> list[Tensor]:
    return [dense_like(p.k), dense_like(p.v), *(x.new_empty(x.shape) for x in (p.mu, p.phi))]


_pool_backward = define(
    "eva_pool_backward",
    f"str backend, {schema(Pooling)}, Tensor[] saved, Tensor[] d_pooled",
    *filled_by("eva_ops", "pool_backward", Pooling, _allocate_pool_grads),
)


def _save_pool(ctx: Any, outputs: list[Tensor], *args: Any) -> list[Tensor]:
    pooled_k, pooled_v, *saved = outputs
    save_problem(ctx, take(Pooling, args), *saved)
    return [pooled_k, pooled_v]


def _pool_gradients(ctx: Any, *d_pooled: Tensor) -> list[Tensor]:
    p, saved = saved_problem(ctx)
    return _pool_backward(ctx.backend, *p, saved, list(d_pooled))


_run_pool, _fake_pool = filled_by("eva_ops", "pool", Pooling, _allocate_pool)
# The first `summaries` pooled keys and values. Only the Triton backend saves its work.
pool = define_differentiable(
    "eva_pool",
    f"{schema(Pooling)}, SymInt summaries",
    lambda backend, training, *args: _run_pool(backend, *args, training and backend == "triton"),
    lambda backend, training, *args: _fake_pool(backend, *args, training and backend == "triton"),
    _save_pool,
    _pool_gradients,
)


def allocate_lse(q: Tensor) -> Tensor:
    """Each query's log normaliser, in the backend's own base."""
    return q.new_empty(q.shape[:3], dtype=accumulator(q.dtype))


def _allocate_aggregate_grads(a: Aggregation, *rest: Tensor) -> list[Tensor]:
    pooled = (x.new_empty(x.shape) for x in (a.pooled_k, a.pooled_v))
    return [dense_like(a.q), dense_like(a.k), dense_like(a.v), *pooled]


_aggregate_backward = define(
    "eva_aggregate_backward",
    f"str backend, {schema(Aggregation)}, Tensor out, Tensor lse, Tensor d_out",
    *filled_by("eva_ops", "aggregate_backward", Aggregation, _allocate_aggregate_grads),
)


def _save_aggregate(ctx: Any, outputs: list[Tensor], *args: Any) -> list[Tensor]:
    out, lse = outputs
    save_problem(ctx, Aggregation(*args), out, lse)
    return [out]


def _aggregate_gradients(ctx: Any, d_out: Tensor) -> list[Tensor]:
    a, (out, lse) = saved_problem(ctx)
    return _aggregate_backward(ctx.backend, *a, out, lse, d_out)


_run_aggregate, _fake_aggregate = filled_by(
    "eva_ops",
    "aggregate",
    Aggregation,
    lambda a: [dense_like(a.q, a.v.shape[3]), allocate_lse(a.q)],
)
aggregate = define_differentiable(
    "eva_aggregate",
    schema(Aggregation),
    lambda backend, training, *args: _run_aggregate(backend, *args)[: 1 + training],
    lambda backend, training, *args: _fake_aggregate(backend, *args)[: 1 + training],
    _save_aggregate,
    _aggregate_gradients,
)
