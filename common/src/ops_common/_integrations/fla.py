"""What the two `patch_fla` functions share: how a call is redirected, and the common ops.

fla's layers bind its public functions when they are imported, so replacing those would miss them.
Some of the functions ask a backend registry at each call, and are given a backend. The others look
up an `autograd.Function` or a launcher in their own module, which is replaced.

Each replacement comes with a test of whether our op takes a call. If not, fla's own code runs.
"""

import importlib
import inspect
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ops_common._integrations.patch import Change
from ops_common._modules.conv import MAX_WIDTH, causal_conv1d
from ops_common._modules.norm import MAX_ROW, l2norm, rms_norm_gated
from ops_common._runtime.backends import Backend
from ops_common._runtime.checks import MAX_HEAD_SIZE, MAX_VALUE_SIZE

Route = Callable[..., Callable[[], Any] | None]
"""It takes the arguments of fla's function, and returns our call of them, or else None."""


def require_fla() -> None:
    version = importlib.import_module("fla").__version__
    if version.split(".")[:2] != ["0", "6"]:
        raise RuntimeError(f"patch_fla needs fla-core 0.6, got {version}")
    if importlib.import_module("fla.backends")._DISPATCH_DISABLED:
        raise RuntimeError("patch_fla needs fla's backends, got FLA_DISABLE_BACKEND_DISPATCH=1")


def heads_fit(k: Tensor, v: Tensor) -> bool:
    return k.shape[-1] <= MAX_HEAD_SIZE and v.shape[-1] <= MAX_VALUE_SIZE


def returning(dtype: torch.dtype, op: Any, *args: Any, **keywords: Any) -> Callable[[], Any]:
    """A rule's call, with its output in the type that fla gives, which autocast does not change."""

    def call() -> Any:
        out, final_state = op(*args, **keywords)
        return out.to(dtype), final_state

    return call


def in_registry(registry: Any, name: str, route: Route) -> Change:
    """Add a backend for the function `name`, ahead of all others."""

    def verify(self: Any, *args: Any, **keywords: Any) -> tuple[bool, str]:
        return route(*args, **keywords) is not None, "seqops lacks one of the call's options"

    def run(self: Any, *args: Any, **keywords: Any) -> Any:
        call: Any = route(*args, **keywords)
        return call()

    members = {"backend_type": "seqops", "priority": -1, name: run, f"{name}_verifier": verify}
    backend = type("Seqops", (importlib.import_module("fla.backends").BaseBackend,), members)
    return registry, "_backends", registry._backends | {"seqops": backend()}


def operation_registry(operation: str) -> Any:
    return importlib.import_module("fla.backends")._load_operation_registry(operation)


def function_registry(path: str, name: str) -> Any:
    function = inspect.unwrap(getattr(importlib.import_module(path), name))
    return importlib.import_module("fla.backends")._function_registries[function]


def in_module(path: str, name: str, route: Route) -> Change:
    """Replace a function, or an `autograd.Function` whose `apply` is called."""
    module = importlib.import_module(path)
    stock = getattr(module, name)

    def run(*args: Any, **keywords: Any) -> Any:
        call = route(*args, **keywords)
        return getattr(stock, "apply", stock)(*args, **keywords) if call is None else call()

    return module, name, SimpleNamespace(apply=run) if hasattr(stock, "apply") else run


def common_changes(backend: Backend) -> Iterator[Change]:
    """The convolution and the norms."""

    def uncast(op: Any, x: Tensor, *args: Any, **keywords: Any) -> Callable[[], Any]:
        """fla's versions keep their inputs' types under autocast."""

        def call() -> Any:
            with torch.autocast(x.device.type, enabled=False):
                return op(x, *args, **keywords, backend=backend)

        return call

    def convolve(x: Tensor, weight: Any, *rest: Any) -> Any:
        bias, residual, state, output_final_state, activation, cu_seqlens, *_hints = rest
        if weight is None or weight.shape[1] > MAX_WIDTH or x.dim() != 3:
            return None
        tensors = weight, bias, residual, state
        return uncast(
            causal_conv1d, x, *tensors, output_final_state, activation, cu_seqlens=cu_seqlens
        )

    def update(
        x: Tensor,
        cache: Tensor,
        residual: Any = None,
        weight: Any = None,
        bias: Any = None,
        activation: Any = None,
    ) -> Any:
        if weight is None or weight.shape[1] > MAX_WIDTH or x.shape[-1] != weight.shape[0]:
            return None

        def call() -> Any:
            tokens = x.reshape(-1, 1, x.shape[-1])
            tensors = weight, bias, None if residual is None else residual.reshape(tokens.shape)
            rows = torch.arange(tokens.shape[0], device=x.device)
            step = uncast(
                causal_conv1d,
                tokens,
                *tensors,
                cache.detach(),
                True,
                activation,
                state_indices=rows,
            )
            return step()[0].view(x.shape), cache

        return call

    def gated_norm(x: Tensor, g: Tensor, weight: Any, bias: Any, *options: Any) -> Any:
        activation, residual, eps, prenorm, _residual_in_fp32, is_rms_norm = options
        if residual is not None or prenorm or not is_rms_norm or x.shape[-1] > MAX_ROW:
            return None
        return uncast(rms_norm_gated, x, g.reshape(x.shape), weight, bias, activation, eps=eps)

    def unit_norm(x: Tensor, eps: float, output_dtype: Any) -> Any:
        fits = output_dtype in (None, x.dtype) and x.shape[-1] <= MAX_ROW
        return uncast(l2norm, x, eps) if fits else None

    conv = "fla.modules.causal_conv1d.ops"
    yield in_registry(
        function_registry(conv, "causal_conv1d_update"), "causal_conv1d_update", update
    )
    yield in_module(conv, "CausalConv1dFunction", convolve)
    yield in_module("fla.modules.norm.fused_norm_gate", "LayerNormGatedFunction", gated_norm)
    yield in_module("fla.modules.norm.l2norm", "L2NormFunction", unit_norm)
