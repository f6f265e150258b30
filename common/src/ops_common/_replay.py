"""Repeating a sequence of launches without working it out again.

Choosing settings, describing operands and Triton's dispatch take most of a short call's time, and
every layer of a model gets the same answers. So a sequence is recorded under its tensors' shapes,
strides and types, and repeated with other addresses. No tensor and no value is kept.
"""

import contextvars
import copy
import functools
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ops_common._configs import overridden

_Launch = tuple[Any, tuple[int, ...], list[Any]]
_log: contextvars.ContextVar[list[_Launch] | None] = contextvars.ContextVar("log", default=None)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **named: Any) -> None:
    """`kernel[grid](*args, **named)`, in a way that `replay` can see.

    An empty grid only compiles the kernel.
    """
    # Fusion is the default, but Triton 3.9 warns unless it is asked for.
    compiled = kernel[grid](*args, **{"enable_fp_fusion": True} | named)
    # The interpreter compiles nothing, and so has nothing to repeat.
    if compiled is not None and (log := _log.get()) is not None:
        log.append((compiled, grid, [*args, *(named[n] for n in kernel.arg_names[len(args) :])]))


class _Address:
    """All that a compiled kernel's launcher asks of a tensor."""

    def __init__(self, addresses: list[int], index: int) -> None:
        self.addresses, self.index = addresses, index

    def data_ptr(self) -> int:
        return self.addresses[self.index]


class _Recording:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.addresses: list[int] = []
        self.launches: list[tuple[Callable[..., None], list[Any]]] = []

    def detached(self, x: Any) -> Any:
        """An argument with its tensors replaced by their places in `addresses`."""
        if isinstance(x, Tensor):
            return _Address(self.addresses, self.addresses.index(x.data_ptr()))
        if isinstance(x, TensorDescriptor):
            x = copy.copy(x)
            x.base = self.detached(x.base)
        return tuple(map(self.detached, x)) if isinstance(x, tuple) else x


@functools.lru_cache(maxsize=256)
def _recording(key: Hashable) -> _Recording:
    return _Recording()


def replay(run: Callable[[], None], tensors: Iterable[Tensor | None], *settings: Hashable) -> None:
    """`run()`, which may only `launch` kernels on views that start where these `tensors` do.

    What it launches must follow from the tensors' layouts and the `settings`.
    """
    if overridden():
        run()
        return
    addresses: list[int] = []
    layouts: list[Hashable] = []
    for x in tensors:
        if x is None:
            layouts.append(None)
        else:
            addresses.append(address := x.data_ptr())
            twin = addresses.index(address)
            layouts.append((x.shape, x.stride(), x.dtype, x.device, address % 16, twin))
    precision = torch.backends.cuda.matmul.fp32_precision
    recording = _recording((run.__code__, precision, *settings, *layouts))
    with recording.lock:
        recording.addresses[:] = addresses
        for repeat, args in recording.launches:
            repeat(*args)
        if recording.launches:
            return
        log: list[_Launch] = []
        token = _log.set(log)
        try:
            run()
        finally:
            _log.reset(token)
        recording.launches = [
            (compiled[(*grid, 1, 1)[:3]], [recording.detached(x) for x in args])
            for compiled, grid, args in log
            if all(grid)
        ]
