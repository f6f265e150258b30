"""The operators under `causal_conv1d`: one with gradients, and one that updates a state pool."""

from typing import Any

from torch import Tensor

from ops_common._linear.pools import NO_GRADIENT, NO_POOL, PoolIndices, check_slots
from ops_common._modules._problems import Convolution
from ops_common._runtime.aliasing import mark_updated
from ops_common._runtime.backends import either_backend, load_backend
from ops_common._runtime.custom_op import define, define_differentiable, define_update, has_tokens
from ops_common._runtime.problems import (
    float_tensors,
    gradients_of,
    save_problem,
    saved_problem,
    schema,
    take,
)
from ops_common._runtime.varlen import host_checked

PACKAGE = "ops_common._modules"


def _parse(args: tuple[Any, ...]) -> tuple[Convolution, tuple[Any, ...]]:
    rest = iter(args)
    return take(Convolution, rest), tuple(rest)


def _allocate(backend: str, training: bool, *args: Any) -> list[Tensor]:
    """y and any final state. In training, also copies of what the caller may later edit."""
    p, (output_final_state,) = _parse(args)
    outputs, state = [p.x.new_empty(p.x.shape)], p.initial_state
    if output_final_state:
        shape = p.sequences, *p.weight.shape
        outputs.append(p.x.new_empty(shape) if state is None else state.new_empty(state.shape))
    mutable = [x for x in (state, p.cu_seqlens) if x is not None and training]
    return outputs + [p.x.new_empty(x.shape, dtype=x.dtype) for x in mutable]


@either_backend
def _forward(backend: str, training: bool, *args: Any) -> list[Tensor]:
    p, (output_final_state,) = _parse(args)
    module = load_backend(PACKAGE, backend, p.x)
    y, *rest = outputs = _allocate(backend, training, *args)
    final_state = rest.pop(0) if output_final_state else None
    for x in (p.initial_state, p.cu_seqlens) if training else ():
        if x is not None:
            rest.pop(0).copy_(x)
    if has_tokens(p.x, p.cu_seqlens):
        module.convolve(p, y, final_state, NO_POOL)
    else:
        y.zero_()
        if final_state is not None:
            final_state.zero_() if p.initial_state is None else final_state.copy_(p.initial_state)
    return outputs


def _run(backend: str, training: bool, *args: Any) -> list[Tensor]:
    p, rest = _parse(args)
    p = p._replace(cu_seqlens=host_checked(p.cu_seqlens, p.x, backend))
    return _forward(backend, training, *p, *rest)


def _allocate_grads(backend: str, *args: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in float_tensors(take(Convolution, args)).values()]


def _fill_grads(backend: str, *args: Any) -> list[Tensor]:
    (p, (dy, d_final_state)), outputs = _parse(args), _allocate_grads(backend, *args)
    grads = gradients_of(p, float_tensors(p), outputs)
    if has_tokens(p.x, p.cu_seqlens):
        load_backend(PACKAGE, backend, p.x).convolve_backward(p, dy, d_final_state, grads)
    else:
        for x in outputs:
            x.zero_()
        if grads.initial_state is not None and d_final_state is not None:
            grads.initial_state.copy_(d_final_state)
    return outputs


_backward = define(
    "conv_backward",
    f"str backend, {schema(Convolution)}, Tensor dy, Tensor? d_final_state",
    either_backend(_fill_grads),
    _allocate_grads,
)


def _save(ctx: Any, outputs: list[Tensor], *args: Any) -> list[Tensor]:
    (p, (output_final_state,)), rest = _parse(args), iter(outputs)
    results = [next(rest) for _ in range(1 + output_final_state)]
    copies = {x: next(rest) for x in ("initial_state", "cu_seqlens") if getattr(p, x) is not None}
    if p.residual is not None:
        # Only its type matters to the backward, so it is not kept.
        copies["residual"] = p.residual.new_empty(()).expand(p.residual.shape)
    save_problem(ctx, p._replace(**copies))  # type: ignore[arg-type]
    return results


def _gradients(ctx: Any, dy: Tensor, d_final_state: Tensor | None = None) -> Any:
    p, _ = saved_problem(ctx)
    return gradients_of(p, float_tensors(p), _backward(ctx.backend, *p, dy, d_final_state))


convolve = define_differentiable(
    "conv", f"{schema(Convolution)}, bool output_final_state", _run, _allocate, _save, _gradients
)


@either_backend
def _fill_with_pool(backend: str, *args: Any) -> Tensor:
    p, indices = _parse(args)
    module, y = load_backend(PACKAGE, backend, p.x), p.x.new_empty(p.x.shape)
    if has_tokens(p.x, p.cu_seqlens) and p.initial_state is not None:
        module.convolve(p, y, p.initial_state, PoolIndices(*indices))
        mark_updated(p.initial_state)
    else:
        y.zero_()
    return y


def _run_with_pool(backend: str, pool: Tensor, *args: Any) -> Tensor:
    p, rest = _parse(args)
    p = p._replace(initial_state=pool, cu_seqlens=host_checked(p.cu_seqlens, p.x, backend))
    indices = PoolIndices(*rest)
    check_slots(pool, indices, p.x, p.cu_seqlens)
    return _fill_with_pool(backend, *p, *indices)


convolve_with_pool = define_update(
    "conv_pool",
    f"str backend, Tensor(a!) pool, {schema(Convolution)}, {schema(PoolIndices)}",
    _run_with_pool,
    lambda backend, pool, x, *rest: x.new_empty(x.shape),
    NO_GRADIENT,
)
