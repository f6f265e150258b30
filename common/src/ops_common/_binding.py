"""A compiled kernel with its arguments in place, except for its tensors' addresses."""

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import triton
from torch import Tensor
from triton.runtime import driver

_STREAM = 3


def _direct(compiled: Any) -> bool:
    """Whether to call the C launcher itself, whose wrappers in Python take longer than it does.

    Their interface is private, so this is only for the release under which it has run.
    """
    known = triton.__version__.startswith("3.6.") and compiled.metadata.target.backend == "cuda"
    return known and not (compiled.run.global_scratch_size or compiled.run.profile_scratch_size)


def _encoder(x: Any, meta: dict[str, Any]) -> Callable[[int], Any]:
    """The copy engine's form of a descriptor, for any address."""
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

    encode, kind = driver.active.utils.fill_tma_descriptor, meta["elem_type"]
    layout = meta["swizzle"], meta["elem_size"], TMA_DTYPE_DEVICE_TO_HOST[kind], meta["block_size"]
    rest = *layout, x.shape, x.strides, x.padding == "nan"
    return lambda address: encode(address, *rest)


def _mover(x: Any) -> Callable[[int], Any]:
    """The descriptor itself, for any address."""
    x = copy.copy(x)
    x.base = SimpleNamespace()

    def move(address: int) -> Any:
        x.base.data_ptr = functools.partial(int, address)
        return x

    return move


class Binding:
    """It keeps no tensor. Only one thread may call it at a time."""

    def __init__(
        self, compiled: Any, grid: tuple[int, ...], values: list[Any], addresses: list[int]
    ) -> None:
        """Each tensor among the kernel's `values` must start at one of the `addresses`."""
        self._launch, options, metas = compiled.run, [], []
        if _direct(compiled):
            run = compiled.run
            self._launch = run.launch
            options = [run.launch_cooperative_grid, run.launch_pdl, None, None]
            if inspect.isfunction(run.launch):
                wrapped = inspect.getclosurevars(run.launch).nonlocals
                if all(wrapped["tensordesc_meta"]):
                    self._launch, metas = wrapped["launcher"], list(wrapped["tensordesc_meta"])
        self._pointers: list[tuple[list[Any], int, int]] = []
        self._descriptors: list[tuple[list[Any], int, int, Callable[[int], Any]]] = []
        self._tuples: list[tuple[list[Any], int, list[Any]]] = []
        # The three Nones leave out Triton's launch hooks, which cost microseconds when unused.
        self._arguments = [*(*grid, 1, 1)[:3], 0, compiled.function, *options]
        self._arguments += [compiled.packed_metadata, None, None, None]
        self._add(self._arguments, values, addresses, metas)

    def _add(
        self, target: list[Any], values: Sequence[Any], addresses: list[int], metas: list[Any]
    ) -> None:
        for x in values:
            place = target, len(target)
            target.append(None)
            if isinstance(x, Tensor):
                self._pointers.append((*place, addresses.index(x.data_ptr())))
            elif hasattr(x, "block_shape"):  # a descriptor, of Triton's or Gluon's
                if metas:
                    target += [*x.shape, *x.strides]
                make = _encoder(x, metas.pop(0)) if metas else _mover(x)
                self._descriptors.append((*place, addresses.index(x.base.data_ptr()), make))
            elif isinstance(x, tuple):
                items: list[Any] = []
                self._add(items, x, addresses, metas)
                self._tuples.append((*place, items))
            else:
                target[-1] = x

    def __call__(self, stream: int, addresses: list[int]) -> None:
        for target, i, source in self._pointers:
            target[i] = addresses[source]
        for target, i, source, make in self._descriptors:
            target[i] = make(addresses[source])
        for target, i, items in self._tuples:
            target[i] = tuple(items)
        self._arguments[_STREAM] = stream
        self._launch(*self._arguments)
