"""Checking and planning a kind of call once. A decode step takes less time than its checks do."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import torch

from ops_common._gradients import needs_gradient

_Plan = TypeVar("_Plan")
_MOST = 1024


def is_plain(tensors: Sequence[Any]) -> bool:
    """Whether a call may bypass its operator: it is not traced, faked or differentiated."""
    if torch.compiler.is_compiling():
        return False
    return type(tensors[0]) is torch.Tensor and not needs_gradient(tensors)


def layouts(tensors: Sequence[Any]) -> list[Hashable]:
    return [None if x is None else (x.shape, x.stride(), x.dtype, x.get_device()) for x in tensors]


class Memo(Generic[_Plan]):
    """`make(tensors, settings)`, remembered under the tensors' layouts and the settings.

    `make` may depend on nothing else, and what it returns must keep no tensor.
    """

    def __init__(self, make: Callable[[Sequence[Any], Sequence[Any]], _Plan]) -> None:
        self._make = make
        self._plans: dict[Hashable, _Plan] = {}

    def __call__(self, tensors: Sequence[Any], settings: Sequence[Any]) -> _Plan:
        key = None
        try:
            # With the types, since True equals 1.0 but is no scale.
            key = *layouts(tensors), *settings, *map(type, settings)
            return self._plans[key]
        except KeyError:
            pass
        except (AttributeError, TypeError):
            key = None  # a bad argument, which `make` names
        plan = self._make(tensors, settings)
        if key is not None:
            if len(self._plans) >= _MOST:
                self._plans.clear()
            self._plans[key] = plan
        return plan
