"""`patch_fla`: RWKV-7, the DPLR delta rule and KDA under flash-linear-attention's names."""

import functools
from typing import Any

from torch import Tensor

from dplr_ops._ops.chunk import chunk_dplr_delta_rule
from dplr_ops._ops.fused_recurrent import fused_mul_recurrent_rwkv7, fused_recurrent_dplr_delta_rule
from dplr_ops._ops.kda import chunk_kda, fused_recurrent_kda
from ops_common._integrations.fla import (
    common_changes,
    function_registry,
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
# The same for its `chunk_kda`, and the keywords of both KDA ops that change a result.
_KDA_FIRST = (
    *("q", "k", "v", "g", "beta", "scale", "initial_state", "output_final_state"),
    *(
        "use_qk_l2norm_in_kernel",
        "use_gate_in_kernel",
        "use_beta_sigmoid_in_kernel",
        "allow_neg_eigval",
    ),
)
_KDA_CHUNK = (
    *(*_KDA_FIRST, "safe_gate", "lower_bound", "disable_recompute", "return_intermediate_states"),
    *("state_v_first", "cu_seqlens", "cu_seqlens_cpu", "cp_context"),
)
_KDA_OPTIONS = (
    *(*_KDA_FIRST, "lower_bound", "state_v_first", "transpose_state_layout", "cu_seqlens"),
    *("A_log", "dt_bias"),
)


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


def _chunk_kda(backend: Backend, *args: Any, **keywords: Any) -> Any:
    given = dict(zip(_KDA_CHUNK, args, strict=False)) | keywords
    lacking = given.get("return_intermediate_states") or given.get("cp_context") is not None
    if lacking or not heads_fit(given["k"], given["v"]):
        return None
    options = {name: x for name, x in given.items() if name in _KDA_OPTIONS}
    return returning(given["q"].dtype, chunk_kda, **options, backend=backend)


def _recurrent_kda(backend: Backend, *args: Any, **given: Any) -> Any:
    """fla's public op calls this launcher by keyword. Callers of its in-place form stay with it."""
    pooled = any(
        given.get(x) is not None for x in ("ssm_state_indices", "num_accepted_tokens", "out")
    )
    if args or pooled or given.get("inplace_final_state", True):
        return None
    if given["beta"].dim() != 3 or not heads_fit(given["k"], given["v"]):
        return None
    options = {name: x for name, x in given.items() if name in _KDA_OPTIONS}
    return returning(given["v"].dtype, fused_recurrent_kda, **options, backend=backend)


def patch_fla(backend: Backend = "auto") -> Patch:
    """Send fla-core 0.6's RWKV-7, DPLR and KDA ops, short convolution and two norms to these ops.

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
    kda, kda_step = (
        function_registry("fla.ops.kda.chunk", "chunk_kda"),
        functools.partial(_recurrent_kda, backend),
    )
    return Patch(
        [
            in_registry(operation_registry(dplr), "chunk_dplr_delta_rule", chunk),
            in_module(
                f"fla.ops.{dplr}.fused_recurrent", "FusedRecurrentDPLRDeltaRuleFunction", step
            ),
            in_module("fla.ops.rwkv7.fused_recurrent", "fused_recurrent_rwkv7_fwd", mul_step),
            in_registry(kda, "chunk_kda", functools.partial(_chunk_kda, backend)),
            in_registry(operation_registry("kda"), "fused_recurrent_kda_fwd", kda_step),
            *common_changes(backend),
        ]
    )
