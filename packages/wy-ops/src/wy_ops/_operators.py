"""The operators under the public functions: what each returns, and the call to its backend.

A backend module has one function for each, of the same name, which fills the outputs. The
`cu_seqlens` that they take come from `own_offsets`.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

import wy_ops._configs  # noqa: F401 (it declares the kernels to `override_config`)
from ops_common._library import backend_operator, dense_like
from ops_common._recurrence.operator import define_recurrence
from wy_ops._problems import (
    DELTA_RULE,
    REPRESENTATION,
    DeltaRule,
    Representation,
    allocate_prepared,
)

delta_rule = define_recurrence("wy_ops", "delta_rule", DeltaRule, DELTA_RULE, allocate_prepared)


def _operator(extras: str) -> Callable[..., Any]:
    return backend_operator("wy_ops", Representation, f"{REPRESENTATION}, {extras}")


@_operator("Tensor g, int matrices")
def represent(p: Representation, g: Tensor, matrices: int) -> list[Tensor]:
    """w, u, and that many of Aw and Au."""
    return [dense_like(p.k), dense_like(p.v), *(dense_like(p.k, p.chunk) for _ in range(matrices))]


@_operator("Tensor Aw, Tensor Au")
def recompute(p: Representation, Aw: Tensor, Au: Tensor) -> list[Tensor]:
    return [dense_like(p.k), dense_like(p.v)]


@_operator("Tensor g, Tensor Aw, Tensor dw, Tensor du")
def represent_backward(p: Representation, g: Tensor, *rest: Tensor) -> list[Tensor]:
    """dk, dv, dβ and dG."""
    return [dense_like(p.k), dense_like(p.v), p.beta.new_empty(g.shape), g.new_empty(g.shape)]
