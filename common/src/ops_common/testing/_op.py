"""A registered op on one backend and device, as the tests call it."""

import contextlib
import functools
import pkgutil
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import opregistry
from ops_common._runtime import configs
from ops_common.testing._accuracy import assert_accurate, evaluate
from ops_common.testing._examples import Example, Sizes, make_example


class Op:
    sizes: Mapping[str, int] = MappingProxyType({})
    """The examples' sizes, where a test names none."""

    def __init__(self, name: str, backend: str, device: str, dtype: torch.dtype) -> None:
        """`dtype` is that of its examples, unless one asks for another."""
        spec = opregistry.spec(name)
        self.name, self.backend, self.device, self.dtype = name, backend, device, dtype
        self.function = opregistry.get(name)
        self.call = functools.partial(self.function, backend=backend)
        self.reference = pkgutil.resolve_name(spec.reference)
        self._factory = pkgutil.resolve_name(spec.example)

    def example(self, dtype: torch.dtype | None = None, seed: int = 0, **sizes: int) -> Example:
        sizes = {**self.sizes, **sizes}
        return make_example(self._factory, Sizes(**sizes), dtype or self.dtype, self.device, seed)

    def packed(self, example: Example, *offsets: int) -> Example:
        """The example with these offsets, and a different state for each sequence."""
        example = example.replace(cu_seqlens=torch.tensor(offsets, device=self.device))
        if (state := example.arguments.get("initial_state")) is None:
            return example
        states = [state[0].roll(n, 1) for n in range(len(offsets) - 1)]
        return example.replace(initial_state=torch.stack(states))

    def run(self, example: Example, **options: Any) -> dict[str, Tensor]:
        return evaluate(self.call, example, **options)

    def check(self, example: Example) -> None:
        assert_accurate(self.call, self.reference, example)


def unplanned() -> contextlib.AbstractContextManager[Any]:
    """Inside, planned functions run as they are written, with Triton's ordinary launches."""
    return mock.patch.multiple(
        "ops_common._runtime.plans.cache",
        plans={},
        _extend_and_run=lambda function, key, args: function(*args),
    )


@contextlib.contextmanager
def plain_kernels() -> Iterator[None]:
    """Inside, no op that has been loaded uses a Gluon twin."""
    with contextlib.ExitStack() as stack:
        for kernel in sorted(configs._kernels):
            stack.enter_context(configs.override_config(kernel, gluon=False))
        yield
