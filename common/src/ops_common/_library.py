"""Private PyTorch operators, which `torch.compile` takes whole and does not trace into."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ops_common._backend import load_backend
from ops_common._context import working_on
from ops_common._tape import taped

_LIBRARY = torch.library.Library("seqops", "FRAGMENT")


def define(
    name: str, parameters: str, allocate: Callable[..., list[Tensor]], fill: Callable[..., None]
) -> Callable[..., list[Tensor]]:
    """An operator that returns `allocate(*args)` after `fill(outputs, *args)`.

    `allocate` doubles as the fake implementation, so traced and real strides cannot disagree.
    `fill` runs with the outputs' device current and autocast off, and the two may be `taped`.
    """

    def run(*args: Any) -> list[Tensor]:
        outputs = allocate(*args)
        with working_on(outputs[0]):
            fill(outputs, *args)
        return outputs

    _LIBRARY.define(f"{name}({parameters}) -> Tensor[]", tags=(torch.Tag.needs_exact_strides,))
    _LIBRARY.impl(name, taped(run), "CompositeExplicitAutograd")
    torch.library.register_fake(f"seqops::{name}", allocate, lib=_LIBRARY)
    return getattr(torch.ops.seqops, name).default


def define_update(
    name: str, schema: str, run: Callable[..., Any], allocate: Callable[..., Any]
) -> Callable[..., Any]:
    """An operator that updates the arguments which `schema` marks. It takes no gradients."""
    _LIBRARY.define(name + schema, tags=(torch.Tag.needs_exact_strides,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"seqops::{name}", allocate, lib=_LIBRARY)
    return getattr(torch.ops.seqops, name).default


def has_tokens(x: Tensor, cu_seqlens: Tensor | None) -> bool:
    return x.numel() > 0 and (cu_seqlens is None or cu_seqlens.shape[0] > 1)


def backend_operator(
    package: str, problem: Any, schema: str
) -> Callable[[Callable[..., list[Tensor]]], Callable[..., list[Tensor]]]:
    """Turn `allocate(problem, *extras)` into the operator `(backend, *problem, *extras)`.

    `problem` is a named tuple class that starts with a tensor, and `schema` lists its fields and
    the extras. The backend's function of the same name fills the outputs. With no tokens they
    are zero.
    """
    fields = len(problem._fields)

    def decorate(allocate: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
        def outputs(backend: str, *args: Any) -> list[Tensor]:
            return allocate(problem(*args[:fields]), *args[fields:])

        def fill(results: list[Tensor], backend: str, *args: Any) -> None:
            run = getattr(load_backend(package, backend, args[0]), allocate.__name__)
            given = problem(*args[:fields])
            if has_tokens(args[0], getattr(given, "cu_seqlens", None)) and results[0].numel():
                run(results, given, *args[fields:])
            else:
                for result in results:
                    result.zero_()

        name = f"{package.removesuffix('_ops')}_{allocate.__name__}"
        return define(name, f"str backend, {schema}", outputs, fill)

    return decorate


def dense_like(x: Tensor, width: int | None = None) -> Tensor:
    """A dense tensor with its two middle axes in `x`'s order, so that transposing back is free."""
    order = (0, 2, 1, 3) if x.stride(1) < x.stride(2) else (0, 1, 2, 3)
    shape = (*x.shape[:3], x.shape[3] if width is None else width)
    return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)


def refuse_second_derivative() -> None:
    """Call first in a backward. `once_differentiable` lets a gradient penalty be silently zero."""
    if torch.is_grad_enabled():
        raise NotImplementedError("this op has no second derivative; got create_graph=True")
