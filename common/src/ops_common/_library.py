"""Private PyTorch operators, which `torch.compile` takes whole and does not trace into."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("seqops", "FRAGMENT")


def define(
    name: str, parameters: str, allocate: Callable[..., list[Tensor]], fill: Callable[..., None]
) -> Callable[..., list[Tensor]]:
    """An operator that returns `allocate(*args)` after `fill(outputs, *args)`.

    `allocate` doubles as the fake implementation, so traced and real strides cannot disagree.
    `fill` runs with the outputs' device current and autocast off.
    """

    def run(*args: Any) -> list[Tensor]:
        outputs = allocate(*args)
        with torch.cuda.device_of(outputs[0]), torch._C._DisableAutocast():
            fill(outputs, *args)
        return outputs

    _LIBRARY.define(f"{name}({parameters}) -> Tensor[]", tags=(torch.Tag.needs_exact_strides,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"seqops::{name}", allocate, lib=_LIBRARY)
    return getattr(torch.ops.seqops, name).default


def dense_like(x: Tensor, width: int | None = None) -> Tensor:
    """A dense tensor with its two middle axes in `x`'s order, so that transposing back is free."""
    order = (0, 2, 1, 3) if x.stride(1) < x.stride(2) else (0, 1, 2, 3)
    shape = (*x.shape[:3], x.shape[3] if width is None else width)
    return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)


def refuse_second_derivative() -> None:
    """Call first in a backward. `once_differentiable` lets a gradient penalty be silently zero."""
    if torch.is_grad_enabled():
        raise NotImplementedError("this op has no second derivative; got create_graph=True")
