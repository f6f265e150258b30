"""Joining results that were computed outside autograd to its graph."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ops_common._dtypes import distinct
from ops_common._library import define


def needs_gradient(tensors: Iterable[Any]) -> bool:
    """What is not a tensor needs none."""
    if torch.is_grad_enabled():
        for x in tensors:
            if getattr(x, "requires_grad", False):
                return True
    return False


class _Borrowed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, twin: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


def with_gradient_of(values: Tensor, twin: Tensor) -> Tensor:
    """`values`, differentiated as `twin`, which is the same function computed in another way."""
    return _Borrowed.apply(values, twin)


def _raise(outputs: list[Tensor], grad: Tensor, inputs: list[Tensor], reason: str) -> None:
    raise NotImplementedError(reason)


# An operator, since `torch.compile` traces a backward that may never run.
_refuse = define(
    "refuse",
    "Tensor grad, Tensor[] inputs, str reason",
    lambda grad, inputs, reason: [torch.empty_like(x) for x in inputs],
    _raise,
)


class _Refused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, reason: str, values: Tensor, *inputs: Tensor) -> Tensor:
        ctx.reason = reason
        ctx.save_for_backward(*inputs)
        return values.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_refuse(grad, list(ctx.saved_tensors), ctx.reason)


def without_gradient(values: Tensor, inputs: Iterable[Tensor | None], reason: str) -> Tensor:
    """`values`, with a backward that raises rather than leave `inputs` silently untrained."""
    wanting = [x for x in inputs if needs_gradient([x])]
    return _Refused.apply(reason, values, *distinct(*wanting)) if wanting else values
