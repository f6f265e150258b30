"""The operators under the public functions: what each returns, and the call to its backend.

A backend module has one function for each, of the same name, which fills the outputs. The
`cu_seqlens` of a `Representation` come from `own_offsets`.
"""

from typing import Any

from torch import Tensor

import wy_ops._configs  # noqa: F401 (it declares the kernels to `override_config`)
from ops_common._linear.operator import Recurrence
from ops_common._runtime.backends import filled_by
from ops_common._runtime.custom_op import define, define_differentiable, dense_like
from wy_ops._problems import (
    DELTA_RULE,
    REPRESENTATION,
    DeltaRule,
    Representation,
    allocate_saved,
)

delta_rule = Recurrence("wy_ops", "delta_rule", DeltaRule, DELTA_RULE, allocate_saved)


def _allocate_rows(p: Representation, *rest: Any) -> list[Tensor]:
    return [dense_like(p.k), dense_like(p.v)]


def _allocate_represent(p: Representation, g: Tensor, matrices: int) -> list[Tensor]:
    """w, u, and that many of Aw and Au."""
    return _allocate_rows(p) + [dense_like(p.k, p.chunk) for _ in range(matrices)]


def _allocate_grads(p: Representation, g: Tensor, *rest: Tensor) -> list[Tensor]:
    """dk, dv, dβ and dG."""
    return [*_allocate_rows(p), p.beta.new_empty(g.shape), g.new_empty(g.shape)]


def _operator(name: str, extras: str, allocate: Any) -> Any:
    parameters = f"str backend, {REPRESENTATION}, {extras}"
    return define(f"wy_{name}", parameters, *filled_by("wy_ops", name, Representation, allocate))


represent = _operator("represent", "Tensor g, int matrices", _allocate_represent)
recompute = _operator("recompute", "Tensor Aw, Tensor Au", _allocate_rows)
represent_backward = _operator(
    "represent_backward", "Tensor g, Tensor Aw, Tensor dw, Tensor du", _allocate_grads
)


def _save(ctx: Any, outputs: list[Tensor], *args: Any) -> list[Tensor]:
    k, v, beta, offsets, ctx.chunk, g = args
    w, u, Aw = outputs
    ctx.save_for_backward(k, v, beta, offsets, g, Aw)
    return [w, u]


def _gradients(ctx: Any, dw: Tensor, du: Tensor) -> list[Tensor | None]:
    k, v, beta, offsets, g, Aw = ctx.saved_tensors
    dk, dv, d_beta, dg = represent_backward(
        ctx.backend, k, v, beta, offsets, ctx.chunk, g, Aw, dw, du
    )
    return [dk, dv, d_beta, None, None, dg]


_run, _allocate = filled_by("wy_ops", "represent", Representation, _allocate_represent)
# `represent` with gradients. In training it keeps one matrix, Aw.
prepare = define_differentiable(
    "wy_prepare",
    f"{REPRESENTATION}, Tensor g",
    lambda backend, training, *args: _run(backend, *args, int(training)),
    lambda backend, training, *args: _allocate(backend, *args, int(training)),
    _save,
    _gradients,
)
