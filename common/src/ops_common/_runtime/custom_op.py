"""Private PyTorch operators, which `torch.compile` and `torch.export` take whole.

Each `define…` returns a function that calls the operator, or for a plain eager call goes straight
to its implementation. Gradients belong to the operator, so a traced graph has them too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ops_common._runtime.dispatch import is_plain, needs_gradient, refuse_forward_mode

Operator = Callable[..., list[Tensor]]

_LIBRARY = torch.library.Library("seqops", "FRAGMENT")


def _register(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    _LIBRARY.define(name + schema, tags=(torch.Tag.needs_exact_strides,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"seqops::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.seqops, name).default


def _below_autograd(operator: Any, args: Sequence[Any]) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*args)


def define(name: str, parameters: str, run: Operator, allocate: Operator) -> Operator:
    """An operator with no gradients.

    `allocate` is its fake implementation. `run` should use it too, so that the strides agree.
    """
    operator = _register(name, f"({parameters}) -> Tensor[]", run, allocate)

    def call(*args: Any) -> list[Tensor]:
        return run(*args) if is_plain(args) else operator(*args)

    return call


def define_differentiable(
    name: str,
    parameters: str,
    run: Operator,
    allocate: Operator,
    save: Callable[..., list[Tensor]],
    backward: Callable[..., Sequence[Tensor | None]],
) -> Operator:
    """An operator that is called as `(backend, *args)`, and gives a list of results.

    `run` and `allocate` take `(backend, training, *args)`. In training their results are followed
    by whatever else the backward needs. Autograd decides that at each call, so a graph that was
    exported without gradients can still be trained.

    `save(ctx, outputs, *args)` fills the context and returns the results among the outputs.
    `backward(ctx, *d_results)` gives the gradients of the first `args`; the rest have none.
    """
    schema = f"(str backend, bool training, {parameters}) -> Tensor[]"
    operator = _register(name, schema, run, allocate)

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, call: Operator, whole: bool, backend: str, *args: Any) -> Any:
            outputs = call(backend, True, *args)
            results = save(ctx, outputs, *args)
            ctx.backend, ctx.counts = backend, (len(results), len(args))
            if whole:
                ctx.mark_non_differentiable(*outputs[len(results) :])
            return tuple(outputs if whole else results)

        @staticmethod
        def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
            # `once_differentiable` would let a gradient penalty be silently zero.
            if torch.is_grad_enabled():
                raise NotImplementedError("this op has no second derivative; got create_graph=True")
            results, args = ctx.counts
            grads = backward(ctx, *incoming[:results])
            return None, None, None, *grads, *[None] * (args - len(grads))

    Function.__name__ = Function._backward_cls.__name__ = name

    def autograd(backend: str, training: bool, *args: Any) -> list[Tensor]:
        refuse_forward_mode(args)
        if needs_gradient(args):
            return list(Function.apply(operator, training, backend, *args))
        return _below_autograd(operator, (backend, training, *args))

    _LIBRARY.impl(name, autograd, "Autograd")

    def call(backend: str, *args: Any) -> list[Tensor]:
        if not is_plain(args):
            return operator(backend, False, *args)
        if needs_gradient(args):
            return list(Function.apply(run, False, backend, *args))
        return run(backend, False, *args)

    return call


def _raise(grad: Tensor, inputs: list[Tensor], reason: str) -> list[Tensor]:
    raise NotImplementedError(reason)


# An operator, since `torch.compile` traces a backward that may never run.
_refuse = define(
    "refuse",
    "Tensor grad, Tensor[] inputs, str reason",
    _raise,
    lambda grad, inputs, reason: [torch.empty_like(x) for x in inputs],
)


class _Refused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, reason: str, run: Callable[[], Any], *inputs: Tensor) -> Any:
        ctx.reason = reason
        ctx.save_for_backward(*inputs)
        return run()

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *others: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_refuse(grad, list(ctx.saved_tensors), ctx.reason)


def define_update(
    name: str,
    parameters: str,
    run: Callable[..., Any],
    allocate: Callable[..., Any],
    reason: str,
    results: str = "Tensor",
) -> Callable[..., Any]:
    """An operator that updates the arguments that `parameters` marks.

    Its backward raises for this `reason`, rather than leave the inputs silently untrained.
    """
    operator = _register(name, f"({parameters}) -> {results}", run, allocate)

    def autograd(*args: Any) -> Any:
        refuse_forward_mode(args)
        if wanting := [x for x in args if needs_gradient([x])]:
            return _Refused.apply(reason, lambda: _below_autograd(operator, args), *wanting)
        return _below_autograd(operator, args)

    _LIBRARY.impl(name, autograd, "Autograd")
    return operator


def has_tokens(x: Tensor, cu_seqlens: Tensor | None) -> bool:
    return 0 not in x.shape and (cu_seqlens is None or cu_seqlens.shape[0] > 1)


def dense_like(x: Tensor, width: int | None = None) -> Tensor:
    """A dense tensor with its two middle axes in `x`'s order, so that transposing back is free."""
    batch, first, second = x.shape[:3]
    width = x.shape[3] if width is None else width
    middle = (width, first * width) if x.stride(1) < x.stride(2) else (second * width, width)
    return x.new_empty_strided((batch, first, second, width), (first * second * width, *middle, 1))
