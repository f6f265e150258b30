"""Symbolic tensors: a view of an argument or of an allocation, while a plan is traced.

A view costs a plan nothing, since a kernel takes only its address and strides. It is made for real
only if it is returned, or given to an `opaque` function or to Triton's own launcher.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from ops_common._runtime.plans.trace import Spelled, Trace


class _Root(NamedTuple):
    """The tensor that a view is taken of."""

    trace: Trace
    name: str
    device: torch.device
    address: Any
    """An argument's, or None for an allocation, which has none until the guards have passed."""


def dense_strides(shape: Sequence[Any]) -> tuple[Any, ...]:
    strides: list[Any] = []
    for size in (1, *shape[:0:-1])[: len(shape)]:
        strides.insert(0, strides[0] * (size or 1) if strides else size)
    return tuple(strides)


def _sizes(given: tuple[Any, ...]) -> tuple[Any, ...]:
    """PyTorch takes a shape as several arguments or as one."""
    return tuple(given[0]) if len(given) == 1 and isinstance(given[0], Sequence) else given


def _view(root: Tensor, dtype: torch.dtype, shape: Any, strides: Any, offset: int) -> Tensor:
    view = root.as_strided(shape, strides, root.storage_offset() + offset)
    return view if view.dtype == dtype else view.view(dtype)


class SymbolicTensor(Spelled):
    """It has the part of `Tensor`'s interface that planned functions use."""

    def __init__(
        self, root: _Root, dtype: torch.dtype, shape: Any, strides: Any, offset: Any = None
    ) -> None:
        """`offset` is in elements from the root's start, and None for the root itself."""
        self._root, self._offset, self._strides = root, offset, tuple(strides)
        self.shape, self.dtype, self.device = tuple(shape), dtype, root.device
        self.itemsize = dtype.itemsize
        self.is_cuda, self.is_cpu = self.device.type == "cuda", self.device.type == "cpu"

    @classmethod
    def argument(cls, trace: Trace, name: str, x: Tensor) -> "SymbolicTensor":
        shape = trace.arithmetic.unpack(f"{name}.shape", x.shape)
        strides = trace.arithmetic.unpack(f"{name}.stride()", x.stride())
        address = trace.arithmetic.assign(f"{name}.data_ptr()", x.data_ptr())
        return cls(_Root(trace, name, x.device, address), x.dtype, shape, strides)

    @property
    def code(self) -> str:
        if self._offset is None:
            return self._root.name
        layout = self.dtype, self.shape, self._strides, self._offset
        return self._root.trace.call(_view, Spelled(self._root.name), *layout)

    @property
    def address(self) -> Any:
        """What a kernel is given."""
        trace, name, _, start = self._root
        if start is not None:
            return self.data_ptr()
        start = trace.variable(f"{name}.data_ptr()")
        return Spelled(f"{start} + {trace.code(self.data_ptr())}".removesuffix(" + 0"))

    def data_ptr(self) -> Any:
        """Use it only for its alignment. Allocations are aligned, and count as starting at 0."""
        start, offset = (0 if x is None else x for x in (self._root.address, self._offset))
        return start + offset * self.itemsize

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> Any:
        return math.prod(self.shape)

    def stride(self, axis: int | None = None) -> Any:
        return self._strides if axis is None else self._strides[axis]

    def _allocate(self, dtype: Any, shape: Any, strides: Any) -> "SymbolicTensor":
        trace, dtype = self._root.trace, dtype or self.dtype
        name, layout = f"t{len(trace.effects)}", (tuple(shape), tuple(strides))
        if self.is_cuda and not torch.are_deterministic_algorithms_enabled():
            # Inductor's allocation takes a third of the time, but never fills a tensor with NaN.
            empty = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
            call = trace.call(empty, *layout, dtype)
        else:
            call = trace.call(torch.empty_strided, *layout, dtype=dtype, device=self.device)
        trace.effects.append(f"{name} = {call}")
        return SymbolicTensor(_Root(trace, name, self.device, None), dtype, shape, strides)

    def new_empty(self, *shape: Any, dtype: Any = None) -> "SymbolicTensor":
        return self._allocate(dtype, _sizes(shape), dense_strides(_sizes(shape)))

    def new_zeros(self, *shape: Any, dtype: Any = None) -> "SymbolicTensor":
        return self.new_empty(*shape, dtype=dtype).zero_()

    def new_empty_strided(self, shape: Any, strides: Any) -> "SymbolicTensor":
        return self._allocate(None, shape, strides)

    def _viewed(self, shape: Any, strides: Any, dtype: Any = None, skip: Any = 0) -> Any:
        offset = skip if self._offset is None else self._offset + skip
        return SymbolicTensor(self._root, dtype or self.dtype, shape, strides, offset)

    def as_strided(self, shape: Any, strides: Any) -> "SymbolicTensor":
        return self._viewed(shape, strides)

    def permute(self, *order: int) -> "SymbolicTensor":
        return self._viewed([self.shape[i] for i in order], [self._strides[i] for i in order])

    def transpose(self, a: int, b: int) -> "SymbolicTensor":
        order = list(range(self.dim()))
        order[a], order[b] = order[b], order[a]
        return self.permute(*order)

    @property
    def mT(self) -> "SymbolicTensor":
        return self.transpose(-2, -1)

    def narrow(self, axis: int, start: Any, length: Any) -> "SymbolicTensor":
        shape = list(self.shape)
        shape[axis] = length
        return self._viewed(shape, self._strides, skip=start * self._strides[axis])

    def view(self, dtype: torch.dtype) -> "SymbolicTensor":
        """For a type of the same size."""
        return self._viewed(self.shape, self._strides, dtype)

    def contiguous(self) -> "SymbolicTensor":
        axes = zip(self._strides, dense_strides(self.shape), self.shape, strict=True)
        if all(stride == dense or size == 1 for stride, dense, size in axes):
            return self
        return self.new_empty(self.shape).copy_(self)

    def reshape(self, *shape: Any) -> "SymbolicTensor":
        return self.contiguous().as_strided(shape, dense_strides(shape))

    def copy_(self, source: "SymbolicTensor") -> "SymbolicTensor":
        self._root.trace.effects.append(f"{self.code}.copy_({source.code})")
        return self

    def zero_(self) -> "SymbolicTensor":
        self._root.trace.effects.append(f"{self.code}.zero_()")
        return self

    def __bool__(self) -> NoReturn:
        raise TypeError("a planned function cannot read a tensor's values")


def is_tensor(x: Any) -> bool:
    return isinstance(x, (Tensor, SymbolicTensor))
