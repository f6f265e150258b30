"""Right results under `TRITON_INTERPRET=1`.

Triton's interpreter keeps bfloat16 as 16-bit integers: it multiplies and adds those integers, and
truncates where a GPU rounds. The wrappers here go through float32 instead. It also gives a
comparison its operands' type, so that a scalar condition broadcasts to a mask of integers, which
Triton 3.9 refuses.
"""

import functools
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def _widen(x: Any) -> Any:
    if x.dtype.scalar != tl.bfloat16:
        return x
    return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrow(x: Any) -> Any:
    rounded = torch.from_numpy(x.data.astype(np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


@functools.cache
def mend_interpreter() -> None:
    builder = InterpreterBuilder
    dot, binary, cast = builder.create_dot, builder.binary_op, builder.cast_impl

    def create_dot(self: Any, a: Any, b: Any, *rest: Any) -> Any:
        return dot(self, _widen(a), _widen(b), *rest)

    def binary_op(self: Any, a: Any, b: Any, op: Any) -> Any:
        result = binary(self, _widen(a), _widen(b), op)
        if result.data.dtype == np.bool_:
            return TensorHandle(result.data, tl.int1)
        return _narrow(result) if a.dtype.scalar == tl.bfloat16 else result

    def cast_impl(self: Any, x: Any, dtype: Any) -> Any:
        return _narrow(_widen(x)) if dtype.scalar == tl.bfloat16 else cast(self, _widen(x), dtype)

    builder.create_dot, builder.binary_op, builder.cast_impl = create_dot, binary_op, cast_impl
