"""Asking about a tensor's values, which the host cannot do while a graph is being recorded."""

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake


def readable(x: Tensor) -> bool:
    if torch.compiler.is_compiling() or x.is_meta or is_fake(x):
        return False
    return not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def require(condition: Tensor, message: str) -> None:
    """Raise `ValueError` unless all of `condition` holds. In a graph it is an assertion."""
    if not readable(condition):
        torch._assert_async(condition.all(), message)
    elif not condition.all():
        raise ValueError(message)
