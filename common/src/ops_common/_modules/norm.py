"""`rms_norm_gated` and `l2norm`, which are one operator."""

import math
import numbers
from typing import Any, Literal

import torch
from torch import Tensor

from ops_common._modules._problems import Norm
from ops_common._runtime.backends import Backend, choose_backend, filled_by
from ops_common._runtime.checks import FLOAT, check_shape, check_type
from ops_common._runtime.custom_op import define, define_differentiable
from ops_common._runtime.dtypes import autocast
from ops_common._runtime.problems import (
    float_tensors,
    gradients_of,
    save_problem,
    saved_problem,
    schema,
)

# A program holds whole rows.
MAX_ROW = 16_384

_PACKAGE = "ops_common._modules"


def _allocate_grads(p: Norm, dy: Tensor) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in float_tensors(p).values()]


_backward = define(
    "norm_backward",
    f"str backend, {schema(Norm)}, Tensor dy",
    *filled_by(_PACKAGE, "norm_backward", Norm, _allocate_grads),
)


def _save(ctx: Any, outputs: list[Tensor], *args: Any) -> list[Tensor]:
    save_problem(ctx, Norm(*args))
    return outputs


def _gradients(ctx: Any, dy: Tensor) -> Any:
    p, _ = saved_problem(ctx)
    return gradients_of(p, float_tensors(p), _backward(ctx.backend, *p, dy))


_run, _allocate = filled_by(_PACKAGE, "norm", Norm, lambda p: [p.x.new_empty(p.x.shape)])
_forward = define_differentiable(
    "norm",
    schema(Norm),
    lambda backend, training, *args: _run(backend, *args),
    lambda backend, training, *args: _allocate(backend, *args),
    _save,
    _gradients,
)


def check_eps(eps: Any) -> float:
    if isinstance(eps, bool) or not isinstance(eps, (float, int, numbers.Real)):
        raise TypeError(f"eps must be a number, got {type(eps).__name__}")
    if not 0 <= float(eps) < math.inf:
        raise ValueError(f"eps must be finite and at least 0, got {eps}")
    return float(eps)


def _check_rows(x: Any) -> None:
    check_type("x", x, FLOAT)
    if x.dim() == 0 or not 1 <= x.shape[-1] <= MAX_ROW:
        raise ValueError(f"x must have a last axis of size 1 to {MAX_ROW}, got {list(x.shape)}")


def _rows(x: Tensor) -> Tensor:
    x = autocast(x)
    return x.flatten(0, -3) if x.dim() > 2 else x[(None,) * (3 - x.dim())]


def _normalise(p: Norm, shape: torch.Size, backend: str) -> Tensor:
    widest = p.g if p.g is not None and p.g.dtype == torch.float64 else p.x
    return _forward(choose_backend(backend, widest), *p)[0].view(shape)


def rms_norm_gated(
    x: Tensor,
    g: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    activation: Literal["swish", "silu", "sigmoid"] = "swish",
    *,
    eps: float = 1e-6,
    backend: Backend = "auto",
) -> Tensor:
    """An RMS norm over the last axis, times a gate:

        y = (x / sqrt(mean(x²) + eps) · weight + bias) · act(g)

    Args:
        x, g: `[…, D]`, of one shape.
        weight, bias: `[D]`, of any float type. None is 1 and 0.
        activation: act. `"swish"` and `"silu"` are both g · sigmoid(g).
        backend: `"auto"` is Triton on a GPU and PyTorch elsewhere.

    Returns:
        `y` in `x`'s type. It is computed in float32, and rounded once.
    """
    _check_rows(x)
    check_type("g", g, FLOAT, x.device)
    check_shape("g", g, "that of x", x.shape)
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            check_type(name, parameter, FLOAT, x.device)
            check_shape(name, parameter, "D", [x.shape[-1]])
    if activation not in ("swish", "silu", "sigmoid"):
        raise ValueError(f"activation must be 'swish', 'silu' or 'sigmoid', got {activation!r}")
    p = Norm(_rows(x), _rows(g), weight, bias, check_eps(eps), swish=activation != "sigmoid")
    return _normalise(p, x.shape, backend)


def l2norm(x: Tensor, eps: float = 1e-6, *, backend: Backend = "auto") -> Tensor:
    """x / sqrt(Σx² + eps), over the last axis of `x […, D]`, and in `x`'s type.

    `backend="auto"` is Triton on a GPU and PyTorch elsewhere.
    """
    _check_rows(x)
    return _normalise(Norm(_rows(x), None, None, None, check_eps(eps), False), x.shape, backend)
