"""An op's `out` argument, which may have any strides and may even overlap the inputs.

A kernel writes to it directly in the usual case. Otherwise the op makes its own output, and then
copies that.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ops_common._runtime.aliasing import guard_aliases, is_expanded
from ops_common._runtime.checks import check_shape, check_type
from ops_common._runtime.dispatch import is_plain, needs_gradient
from ops_common._runtime.dtensor import any_dtensor
from ops_common._runtime.dtypes import autocast_type
from ops_common._runtime.sizes import ALIGNMENT


def check_out(out: Any, v: Tensor, inputs: Sequence[Any]) -> None:
    """The output is like `v`, after autocast."""
    cast = autocast_type(v)
    dtype = v.dtype if cast is None or v.dtype == torch.float64 else cast
    check_type("out", out, (f"the output's type {dtype}", (dtype,)), v.device)
    check_shape("out", out, "B, T, H, V", v.shape)
    if is_expanded(out):
        raise ValueError(f"out must have no expanded axis, got strides {list(out.stride())}")
    if any_dtensor((out, *inputs)):
        raise ValueError("out cannot be used with DTensors, got both")
    if needs_gradient([x for x in (out, *inputs) if isinstance(x, Tensor)]):
        raise ValueError(
            "out cannot be used with gradients, got a tensor that requires one; "
            "call the op under torch.no_grad()"
        )
    if not torch.compiler.is_compiling() and out.is_inference():  # noqa: SIM102
        if not torch.is_inference_mode_enabled():
            raise ValueError("out was made under inference_mode, and can be written only under it")


def is_direct(out: Tensor, inputs: Sequence[Any]) -> bool:
    """Whether a kernel can write to a checked `out` while it is still reading the inputs."""
    if not (is_plain((out, *inputs)) and out.is_contiguous() and out.data_ptr() % ALIGNMENT == 0):
        return False
    start, end = out.data_ptr(), out.data_ptr() + out.nbytes
    storages = (x.untyped_storage() for x in inputs if isinstance(x, Tensor))
    return all(end <= x.data_ptr() or x.data_ptr() + x.nbytes() <= start for x in storages)


def copy_out(out: Tensor, result: Tensor) -> Tensor:
    guard_aliases(out)
    return out.copy_(result)
