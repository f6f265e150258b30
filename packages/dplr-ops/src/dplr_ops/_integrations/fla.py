"""`patch_fla`: RWKV-7 and the DPLR delta rule under flash-linear-attention's names."""

import functools
from typing import Any

from torch import Tensor

from dplr_ops._ops.chunk import chunk_dplr_delta_rule
from dplr_ops._ops.fused_recurrent import fused_mul_recurrent_rwkv7, fused_recurrent_dplr_delta_rule
from ops_common._integrations.fla import (
    common_changes,
    heads_fit,
    in_module,
    in_registry,
    operation_registry,
    require_fla,
    returning,
)
from ops_common._integrations.patch import Patch
from ops_common._runtime.backends import Backend, check_backend

# The parameters after q, k and v of fla's chunked op, in its order. Its RWKV-7 ops call this one.
_CHUNK = "a", "b", "gk", "scale", "initial_state", "output_final_state", "cu_seqlens"
_HINTS = "cu_seqlens_cpu", "safe_gate", "chunk_size", "disable_recompute", "cp_context"


def _chunk(backend: Backend, q: Tensor, k: Tensor, v: Tensor, *args: Any, **keywords: Any) -> Any:
    given = dict(zip((*_CHUNK, *_HINTS), args, strict=False)) | keywords
    if given.get("cp_context") is not None or "head_first" in given or not heads_fit(k, v):
        return None
    options = {name: given[name] for name in _CHUNK if name in given}
    return returning(q.dtype, chunk_dplr_delta_rule, q, k, v, **options, backend=backend)


def _recurrent(op: Any, backend: Backend, *args: Any) -> Any:
    """Both of fla's take six tensors, v third or fourth, and then the same five arguments."""
    *tensors, _scale, _state, _output_final_state, reverse, _cu_seqlens = args
    v = tensors[2 if op is fused_recurrent_dplr_delta_rule else 3]
    fits = not reverse and heads_fit(tensors[0], v)
    return returning(v.dtype, op, *args, backend=backend) if fits else None


def patch_fla(backend: Backend = "auto") -> Patch:
    """Send fla-core 0.6's RWKV-7 and DPLR ops, short convolution and two norms to these ops.

    It covers fla's layers and models, and any code that calls fla, whether they were imported
    before or after. A call with an option that our ops lack, such as `cp_context`, stays with fla.

    Args:
        backend: `"auto"` is Triton on a GPU and PyTorch elsewhere.

    Returns:
        A handle whose `undo()` takes the patch back. It is also a context manager.

    Raises:
        RuntimeError: fla is another release, or has its backends turned off.
    """
    check_backend(backend)
    require_fla()
    dplr, chunk = "generalized_delta_rule.dplr", functools.partial(_chunk, backend)
    step = functools.partial(_recurrent, fused_recurrent_dplr_delta_rule, backend)
    mul_step = functools.partial(_recurrent, fused_mul_recurrent_rwkv7, backend)
    return Patch(
        [
            in_registry(operation_registry(dplr), "chunk_dplr_delta_rule", chunk),
            in_module(
                f"fla.ops.{dplr}.fused_recurrent", "FusedRecurrentDPLRDeltaRuleFunction", step
            ),
            in_module("fla.ops.rwkv7.fused_recurrent", "fused_recurrent_rwkv7_fwd", mul_step),
            *common_changes(backend),
        ]
    )
