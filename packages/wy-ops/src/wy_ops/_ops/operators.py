"""The operators of the WY representation, under `wy_prepare` and `compat`.

Each backend has a function of the same name, which fills the outputs. The `cu_seqlens` of a
`Representation` come from `own_cu_seqlens`.
"""

from typing import Any

from torch import Tensor

from ops_common._runtime.backends import filled_by
from ops_common._runtime.custom_op import define, define_differentiable, dense_like
from ops_common._runtime.problems import gradients_of, save_problem, saved_problem, schema
from wy_ops._problems import Representation

_PROBLEM = schema(Representation)


def _allocate_rows(p: Representation, *rest: Any) -> list[Tensor]:
    return [dense_like(p.k), dense_like(p.v)]


def _allocate_represent(p: Representation, g: Tensor, matrices: int) -> list[Tensor]:
    """w, u, and that many of Aw and Au."""
    return _allocate_rows(p) + [dense_like(p.k, p.chunk) for _ in range(matrices)]


def _allocate_grads(p: Representation, g: Tensor, *rest: Tensor) -> list[Tensor]:
    """dk, dv, dβ and dG."""
    return [*_allocate_rows(p), p.beta.new_empty(g.shape), g.new_empty(g.shape)]


def _operator(name: str, extras: str, allocate: Any) -> Any:
    parameters = f"str backend, {_PROBLEM}, {extras}"
    return define(f"wy_{name}", parameters, *filled_by("wy_ops", name, Representation, allocate))


represent = _operator("represent", "Tensor g, int matrices", _allocate_represent)
recompute = _operator("recompute", "Tensor Aw, Tensor Au", _allocate_rows)
represent_backward = _operator(
    "represent_backward", "Tensor g, Tensor Aw, Tensor dw, Tensor du", _allocate_grads
)


def _save(ctx: Any, outputs: list[Tensor], *args: Any) -> list[Tensor]:
    (*problem, g), (w, u, Aw) = args, outputs
    save_problem(ctx, Representation(*problem), g, Aw)
    return [w, u]


def _gradients(ctx: Any, dw: Tensor, du: Tensor) -> list[Tensor | None]:
    p, (g, Aw) = saved_problem(ctx)
    *grads, dg = represent_backward(ctx.backend, *p, g, Aw, dw, du)
    return [*gradients_of(p, ("k", "v", "beta"), grads), dg]


_run, _allocate = filled_by("wy_ops", "represent", Representation, _allocate_represent)
# `represent` with gradients. In training it keeps one matrix, Aw.
prepare = define_differentiable(
    "wy_prepare",
    f"{_PROBLEM}, Tensor g",
    lambda backend, training, *args: _run(backend, *args, int(training)),
    lambda backend, training, *args: _allocate(backend, *args, int(training)),
    _save,
    _gradients,
)
