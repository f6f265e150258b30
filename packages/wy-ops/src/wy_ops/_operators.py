"""The operators under the public functions: what each returns, and the call to its backend.

A backend module has one function for each, of the same name, which fills the outputs. The
`cu_seqlens` that they take come from `own_offsets`.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

import wy_ops._configs  # noqa: F401 (it declares the kernels to `override_config`)
from ops_common._backend import load_backend
from ops_common._dtypes import accumulator
from ops_common._library import backend_operator, define, dense_like, has_tokens
from wy_ops._problems import (
    DELTA_RULE,
    REPRESENTATION,
    DeltaRule,
    Representation,
    allocate_prepared,
    state_shape,
)

_FIELDS = len(DeltaRule._fields)


def _pass_through(target: Tensor | None, source: Tensor | None) -> None:
    if target is not None:
        target.zero_() if source is None else target.copy_(source)


def _allocate_forward(backend: str, with_final: bool, keep: bool, *args: Any) -> list[Tensor]:
    """The output, the final state, a copy of the initial one to `keep`, and `Prepared`."""
    p = DeltaRule(*args)
    outputs = [p.v.new_empty(p.v.shape)]
    if with_final:
        shape = state_shape(p.k, p.v, p.cu_seqlens, p.v_first)
        outputs.append(p.v.new_empty(shape, dtype=accumulator(p.v.dtype)))
    if keep and p.initial is not None:
        outputs.append(p.initial.new_empty(p.initial.shape))
    if backend == "triton":
        outputs += [x for x in allocate_prepared(p) if x is not None]
    return outputs


def _forward(outputs: list[Tensor], backend: str, with_final: bool, keep: bool, *args: Any) -> None:
    p = DeltaRule(*args)
    run = load_backend("wy_ops", backend, p.v).delta_rule
    out, *rest = outputs
    final = rest.pop(0) if with_final else None
    if keep and p.initial is not None:
        rest.pop(0).copy_(p.initial)
    if has_tokens(p.v, p.cu_seqlens):
        run(p, out, final, rest)
    else:
        out.zero_()
        _pass_through(final, p.initial)


delta_rule = define(
    "wy_delta_rule",
    f"str backend, bool with_final, bool keep, {DELTA_RULE}",
    _allocate_forward,
    _forward,
)


def _allocate_backward(backend: str, *args: Any) -> list[Tensor]:
    """A gradient for each float tensor that was given."""
    p = DeltaRule(*args[:_FIELDS])
    optional = [x.new_empty(x.shape) for x in p.optional if x is not None]
    return [dense_like(p.q), dense_like(p.k), dense_like(p.v), *optional]


def _backward(outputs: list[Tensor], backend: str, *args: Any) -> None:
    p = DeltaRule(*args[:_FIELDS])
    prepared, d_out, d_final = args[_FIELDS:]
    given = iter(outputs[3:])
    optional = [None if x is None else next(given) for x in p.optional]
    if has_tokens(p.v, p.cu_seqlens):
        run = load_backend("wy_ops", backend, p.v).delta_rule_backward
        run(p, prepared, d_out, d_final, outputs[:3], optional)
    else:
        for x in outputs:
            x.zero_()
        _pass_through(optional[-1], d_final)


delta_rule_backward = define(
    "wy_delta_rule_backward",
    f"str backend, {DELTA_RULE}, Tensor[] prepared, Tensor d_out, Tensor? d_final",
    _allocate_backward,
    _backward,
)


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
