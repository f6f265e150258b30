"""Helpers for kernels: masked tile access, gathers and base-2 exponentials."""

from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq
from triton.tools.ragged_tma import to_ragged_indices

# Annotates whatever is more than a tensor: an operand, a tuple, or something optional. Triton
# evaluates annotations, and refuses those of `typing`.
Value: TypeAlias = tl.core.base_value

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

LOG2E = tl.constexpr(1.4426950408889634)

# Where a running maximum starts. It is finite so that an empty softmax gives 0, not inf - inf.
LOWEST = tl.constexpr(-3.0e38)


class Rows(NamedTuple):
    """One head's `[T, D]` matrix, behind a pointer."""

    base: tl.tensor
    stride: tl.tensor
    width: tl.tensor


@triton.jit
def open_rows(operand: Value, batch: tl.tensor, head: tl.tensor) -> Value:
    """One head of an operand from `operands`, for the loads and stores below."""
    if isinstance(operand, tl.tensor_descriptor):
        return operand, batch, head
    else:
        base, batch_stride, head_stride, stride, width = operand
        base += tl.cast(batch, tl.int64) * batch_stride + tl.cast(head, tl.int64) * head_stride
        return Rows(base, tl.cast(stride, tl.int64), width)


@triton.jit
def either(condition: tl.tensor, a: Value, b: Value) -> Value:
    """The opened rows `a` if `condition`, else `b`, so that one loop can read two tensors."""
    if isinstance(a[0], tl.tensor_descriptor):
        chosen = b
        if condition:
            chosen = a
    else:
        # Triton 3.6 crashes for AMD cards on a choice between pointers, so choose a number.
        address = tl.where(condition, a.base.to(tl.int64), b.base.to(tl.int64))
        chosen = Rows(
            tl.multiple_of(address.to(a.base.dtype), 16),
            tl.where(condition, a.stride, b.stride),
            tl.where(condition, a.width, b.width),
        )
    return chosen


@triton.jit
def _addresses(rows: Rows, index: tl.tensor, column: Value, COLS: tl.constexpr) -> Value:
    cols = column + tl.arange(0, COLS)[None, :]
    return rows.base + index[:, None] * rows.stride + cols, cols < rows.width


@triton.jit
def _coordinates(rows: Value, start: tl.tensor, stop: tl.tensor, column: Value) -> Value:
    descriptor, batch, head = rows
    if len(descriptor.block_shape) == 4:
        return batch, head, start, column
    else:
        outer, inner, row = to_ragged_indices(0, stop, start)
        return outer, inner, head, row, column


@triton.jit
def gather_rows(
    rows: Rows, index: tl.tensor, valid: tl.tensor, COLS: tl.constexpr, column: Value = 0
) -> tl.tensor:
    """The rows at `index`, from `column` on; zero where not `valid` and past the width."""
    addresses, inside = _addresses(rows, index, column, COLS)
    return tl.load(addresses, mask=valid[:, None] & inside, other=0)


@triton.jit
def scatter_rows(
    rows: Rows, index: tl.tensor, valid: tl.tensor, tile: tl.tensor, column: Value = 0
) -> None:
    """The counterpart of `gather_rows`, which writes in the tensor's type."""
    addresses, inside = _addresses(rows, index, column, tile.shape[1])
    tl.store(addresses, tile.to(rows.base.dtype.element_ty), mask=valid[:, None] & inside)


@triton.jit
def load_tile(
    rows: Value,
    start: tl.tensor,
    stop: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    CLEAR: tl.constexpr = True,
    column: Value = 0,
) -> tl.tensor:
    """`ROWS` rows from `start` and `column`, zero from row `stop` on and past the width.

    Unless it is a `packed_operand`, a descriptor only clips at the tensor's end, and clearing from
    `stop` takes the tile through registers. Without `CLEAR`, those rows may hold what the tensor
    holds there.
    """
    index = start + tl.arange(0, ROWS)
    if isinstance(rows[0], tl.tensor_descriptor):
        tile = rows[0].load(_coordinates(rows, start, stop, column)).reshape(ROWS, COLS)
        if CLEAR and len(rows[0].block_shape) == 4:
            tile = tl.where((index < stop)[:, None], tile, tl.zeros_like(tile))
    else:
        tile = gather_rows(rows, index, index < stop, COLS, column)
    return tile


@triton.jit
def store_tile(
    rows: Value, start: tl.tensor, stop: tl.tensor, tile: tl.tensor, column: Value = 0
) -> None:
    """Write `tile` from row `start`, in the tensor's type, clipped at `stop` and the width.

    Unless it is a `packed_operand`, a descriptor only clips at the tensor's end.
    """
    if isinstance(rows[0], tl.tensor_descriptor):
        block = tile.to(rows[0].dtype).reshape(rows[0].block_shape)
        rows[0].store(_coordinates(rows, start, stop, column), block)
    else:
        index = start + tl.arange(0, tile.shape[0])
        scatter_rows(rows, index, index < stop, tile, column)


@triton.jit
def load_row(rows: Rows, index: Value, COLS: tl.constexpr) -> tl.tensor:
    """One row as a vector, zero past the width."""
    cols = tl.arange(0, COLS)
    return tl.load(rows.base + index * rows.stride + cols, mask=cols < rows.width, other=0)


@triton.jit
def load_cu_seqlens(
    cu_seqlens: tl.tensor, index: tl.tensor, sequences: tl.tensor, length: tl.tensor
) -> tl.tensor:
    """Load the caller's `cu_seqlens` at `index`, with a device assertion that they are in order."""
    offset = tl.load(cu_seqlens + index, mask=index <= sequences, other=0)
    following = tl.load(cu_seqlens + index + 1, mask=index < sequences, other=length)
    tl.device_assert(
        (offset <= following) & ((index > 0) | (offset == 0)),
        "cu_seqlens must start at 0, never decrease and end within the length",
    )
    return offset


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """e^x in two instructions. `tl.exp` takes five, to keep results below 10⁻³⁸."""
    return tl.exp2(x * LOG2E)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """In five instructions. A division would take three more, to scale its operands."""
    root = tl.rsqrt(1 + exp(-x))
    return root * root


@triton.constexpr_function
def compiled_for(capability: int) -> bool:
    """Whether the kernel may use the PTX of this NVIDIA generation."""
    return not _INTERPRETED and cuda_capability_geq(capability)


@triton.jit
def prefetch(addresses: tl.tensor) -> None:
    """Start bringing these addresses' 128-byte lines into L2. An invalid address is ignored."""
    if compiled_for(9):
        PTX: tl.constexpr = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(PTX, "=r,l", [addresses], tl.int32, is_pure=False, pack=1)


@triton.jit
def to_bfloat16(x: tl.tensor) -> tl.tensor:
    """`x.to(tl.bfloat16)` for a tile that is both multiplied and read back as float32.

    Left to itself, the compiler rounds that a second time, slowly, and keeps it in twice the room.
    """
    if x.dtype == tl.float32 and compiled_for(8):
        x = tl.inline_asm_elementwise(
            "cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [x], tl.bfloat16, is_pure=True, pack=2
        )
    return x.to(tl.bfloat16)


@triton.jit
def to_float32(x: tl.tensor) -> tl.tensor:
    """`x.to(tl.float32)`. For bfloat16, the compiler first moves each half to its own register."""
    if x.dtype == tl.bfloat16 and compiled_for(8):
        PTX: tl.constexpr = (
            "{ .reg .b32 x; mov.b32 x, $2; shl.b32 $0, x, 16; and.b32 $1, x, 0xFFFF0000; }"
        )
        x = tl.inline_asm_elementwise(PTX, "=r,=r,r", [x], tl.float32, is_pure=True, pack=2)
    return x.to(tl.float32)


@triton.jit
def to_type(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if tl.bfloat16 == DTYPE:
        x = to_bfloat16(x)
    return x.to(DTYPE)


@triton.jit
def rounded_operand(x: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if PRECISION == "fp16":
        x = x.to(tl.float16)
    elif PRECISION == "tf32":
        x = to_tf32(x)
    return x


@triton.jit
def to_tf32(x: tl.tensor) -> tl.tensor:
    """Tensor cores drop the low bits, which would double the error and give it one sign."""
    if compiled_for(9):
        x = tl.inline_asm_elementwise("cvt.rn.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    else:
        rounded = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
        x = tl.where(x == x, rounded.to(tl.float32, bitcast=True), x)
    return x


@triton.jit
def widened(x: tl.tensor) -> tl.tensor:
    """An input's tile in its `working_type`. A float16 value is exact in TF32."""
    if x.dtype == tl.float16:
        x = x.to(tl.float32)
    return x


@triton.jit
def as_operand(x: tl.tensor, WORKING: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """A float32 tile, rounded for a product in a `working_type`."""
    if tl.float32 == WORKING:
        x = rounded_operand(x, PRECISION)
    return x.to(WORKING)


@triton.jit
def add_product(total: tl.tensor, x: tl.tensor, y: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`total + x @ y` for a float32 `x`. Rows beyond float16's range are scaled down into it."""
    if y.dtype == tl.float16:
        excess = tl.maximum(tl.max(tl.abs(x), 1) * 2.0**-15, 1.0)[:, None]
        shrink = 1 / excess
        total = tl.dot((x * shrink).to(y.dtype), y, total * shrink) * excess
    else:
        total = tl.dot(x.to(y.dtype), y, total, input_precision=PRECISION)
    return total


@triton.jit
def masked_exp2(exponent: tl.tensor, keep: tl.tensor) -> tl.tensor:
    """2^exponent where `keep`, else exactly 0, even if the exponent there is NaN or huge."""
    return tl.exp2(tl.where(keep, exponent, float("-inf")))
