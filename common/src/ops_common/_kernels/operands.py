"""The host's side of tile access: turning tensors into the operands that `tile` reads."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from ops_common._kernels.releases import SUPPORTED
from ops_common._runtime import gpu
from ops_common._runtime.configs import Config
from ops_common._runtime.sizes import ALIGNMENT, block_width, padded

# Launch options for a kernel with a `tl.device_assert`, which is compiled only in debug mode.
ASSERTING = {"debug": True, "sanitize_overflow": False}


class _Descriptor(TensorDescriptor):  # type: ignore[misc]
    def __post_init__(self) -> None:
        """Skip Triton's checks, which take 4 µs a descriptor. `aligned` has already met them."""


def strides(x: Tensor) -> list[int]:
    """Those of `[B, H, T, D]`. An axis of size 1 may have any stride, so it gets an aligned one."""
    batch, heads, rows, _ = x.shape
    steps = list(x.stride())
    if batch < 2:
        steps[0] = ALIGNMENT
    if heads < 2:
        steps[1] = ALIGNMENT
    if rows < 2:
        steps[2] = ALIGNMENT
    return steps


def head_step(x: Tensor) -> int | None:
    """The batch stride in units of the head stride, or None. It lets TMA index both by one axis."""
    (batch, heads), (per_batch, per_head) = x.shape[:2], strides(x)[:2]
    if batch == 1 or heads == 1:
        return 1
    whole = per_head and per_batch % per_head == 0 and batch * per_batch // per_head < 2**29
    return per_batch // per_head if whole else None


def gluon_twin(config: Config, module: str, *tensors: Tensor) -> Any:
    """The Gluon twin of `module`, or None if the config or these operands rule it out."""
    if not (config.gluon and SUPPORTED) or gpu.interpreting():
        return None
    if any(head_step(x) is None for x in tensors):
        return None
    package, _, name = module.rpartition(".")
    return importlib.import_module(f"{package}.hopper.{name}")


def aligned(x: Tensor) -> Tensor:
    """`x` if its rows are contiguous and aligned, else a copy padded with zero columns."""
    width = x.shape[3]
    batch, head, row, column = strides(x)
    if column == 1 and all(n % ALIGNMENT == 0 for n in (x.data_ptr(), width, batch, head, row)):
        return x
    copy = x.new_zeros(*x.shape[:3], padded(width))
    copy.narrow(3, 0, width).copy_(x)
    return copy


def pointer_operand(x: Tensor) -> tuple[Any, ...]:
    """An aligned `[B, H, T, D]` tensor for `open_rows`. A B or H of size 1 broadcasts."""
    batch, heads, rows, width = x.shape
    per_batch, per_head, per_row, _ = x.stride()
    return x, per_batch * (batch > 1), per_head * (heads > 1), per_row * (rows > 1), width


def operand(x: Tensor | None, rows: int, descriptor: bool, columns: int | None = None) -> Any:
    """An aligned `[B, H, T, D]` tensor for `open_rows`, in tiles of whole rows or `columns`."""
    if x is None or not descriptor:
        return None if x is None else pointer_operand(x)
    shape = list(x.shape)
    return _Descriptor(x, shape, strides(x), [1, 1, rows, columns or block_width(shape[3])])


def packed_operand(
    x: Tensor | None, rows: int, descriptor: bool, columns: int | None = None
) -> Any:
    """As `operand` for a batch of 1, but TMA itself clips each tile at its `stop`."""
    if x is None or not descriptor:
        return None if x is None else pointer_operand(x)
    heads = x.as_strided(x.shape[1:], strides(x)[1:])
    block = [1, rows, columns or block_width(x.shape[3])]
    return create_ragged_descriptor(heads, block, ragged_dim=1)


def triton_type(dtype: torch.dtype) -> Any:
    return getattr(tl, str(dtype).removeprefix("torch."))


def exact_precision() -> str:
    """The `input_precision` of `tl.dot` that keeps float32's digits."""
    return "ieee" if gpu.current_device().arch.startswith("gfx") else "tf32x3"


def dot_precision(dtype: torch.dtype) -> str | None:
    """The `input_precision` of `tl.dot` that matches PyTorch's float32 matmul setting."""
    if dtype != torch.float32:
        return None
    # This reflects `set_float32_matmul_precision`, whose getter raises once both APIs were used.
    if torch.backends.cuda.matmul.fp32_precision != "tf32":
        return exact_precision()
    return "bf16x3" if gpu.current_device().arch.startswith("gfx") else "tf32"


@contextlib.contextmanager
def staged(*outputs: Tensor) -> Iterator[list[Tensor]]:
    """Aligned buffers for these new, dense outputs. Only a misaligned one is copied afterwards."""
    buffers = [
        x.new_empty(*x.shape[:-1], padded(x.shape[-1])) if x.shape[-1] % ALIGNMENT else x
        for x in outputs
    ]
    yield buffers
    for x, buffer in zip(outputs, buffers, strict=True):
        if buffer is not x:
            x.copy_(buffer.narrow(-1, 0, x.shape[-1]))
