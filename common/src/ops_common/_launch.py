"""The host's side of tile access: turning tensors into the operands that `_tile` reads."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ops_common import _device

# Triton compiles one variant for integers that 16 divides and one for the rest. Keeping every
# stride and width in the first class gives vector loads, and no compilation for a new length.
ALIGNMENT = 16


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def padded(width: int) -> int:
    return cdiv(width, ALIGNMENT) * ALIGNMENT


def block_width(width: int) -> int:
    """The width of a tile that holds `width` columns."""
    return max(ALIGNMENT, 1 << (width - 1).bit_length())


def _strides(x: Tensor) -> list[int]:
    """All strides but the last. An axis of size 1 may have any, so it gets an aligned one."""
    return [s if n > 1 else ALIGNMENT for n, s in zip(x.shape[:-1], x.stride(), strict=False)]


def aligned(x: Tensor) -> Tensor:
    """`x` if its rows are contiguous and aligned, else a copy padded with zero columns."""
    width = x.shape[-1]
    if x.stride(-1) == 1 and not any(n % ALIGNMENT for n in (x.data_ptr(), width, *_strides(x))):
        return x
    copy = x.new_zeros(*x.shape[:-1], padded(width))
    copy[..., :width] = x
    return copy


def pointer_operand(x: Tensor) -> tuple[Any, ...]:
    """An aligned `[B, H, T, D]` tensor for `open_rows`. A B or H of size 1 broadcasts."""
    batch, head, row = _strides(x)
    return x, batch * (x.shape[0] > 1), head * (x.shape[1] > 1), row, x.shape[3]


def operand(x: Tensor, rows: int, descriptor: bool) -> Any:
    """An aligned `[B, H, T, D]` tensor for `open_rows`, to be read `rows` rows at a time."""
    if not descriptor:
        return pointer_operand(x)
    block = [1, 1, rows, block_width(x.shape[3])]
    return TensorDescriptor(x, list(x.shape), [*_strides(x), 1], block)


def dot_precision(dtype: torch.dtype) -> str | None:
    """The `input_precision` of `tl.dot` that matches PyTorch's float32 matmul setting."""
    if dtype != torch.float32:
        return None
    # This reflects `set_float32_matmul_precision`, whose getter raises once both APIs were used.
    relaxed = torch.backends.cuda.matmul.fp32_precision == "tf32"
    if _device.current_device().arch.startswith("gfx"):
        return "bf16x3" if relaxed else "ieee"
    return "tf32" if relaxed else "tf32x3"


@contextlib.contextmanager
def staged(*outputs: Tensor) -> Iterator[list[Tensor]]:
    """Aligned buffers to write these new, dense tensors through: mostly the tensors themselves."""
    buffers = [
        x.new_empty(*x.shape[:-1], padded(x.shape[-1])) if x.shape[-1] % ALIGNMENT else x
        for x in outputs
    ]
    yield buffers
    for x, buffer in zip(outputs, buffers, strict=True):
        if buffer is not x:
            x.copy_(buffer[..., : x.shape[-1]])
