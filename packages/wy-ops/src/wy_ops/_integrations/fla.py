"""`patch_fla`: the gated delta rule under flash-linear-attention's names."""

import functools
from typing import Any

from torch import Tensor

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
from wy_ops._ops.chunk import chunk_gated_delta_rule
from wy_ops._ops.fused_recurrent import fused_recurrent_gated_delta_rule

# The parameters after q, k and v, in fla's order: of its chunked op, and of its recurrent Function.
_CHUNK = (
    *("g", "beta", "scale", "initial_state", "output_final_state", "use_qk_l2norm_in_kernel"),
    *("use_beta_sigmoid_in_kernel", "allow_neg_eigval", "state_v_first", "cu_seqlens"),
    *("cu_seqlens_cpu", "chunk_indices", "cp_context"),
)
_RECURRENT = (
    *("g", "gk", "gv", "beta", "A_log", "dt_bias", "scale", "initial_state", "output_final_state"),
    *("use_qk_l2norm_in_kernel", "use_beta_sigmoid_in_kernel", "allow_neg_eigval"),
    *("state_v_first", "cu_seqlens"),
)
# fla reads these from its `**kwargs`, and ignores the rest.
_KEYWORDS = "use_gate_in_kernel", "A_log", "dt_bias", "transpose_state_layout"


def _chunk(backend: Backend, q: Tensor, k: Tensor, v: Tensor, *args: Any, **keywords: Any) -> Any:
    given = dict(zip(_CHUNK, args, strict=False)) | keywords
    if given.get("cp_context") is not None or "head_first" in given or not heads_fit(k, v):
        return None
    options = {name: given[name] for name in (*_CHUNK, *_KEYWORDS) if name in given}
    return returning(q.dtype, chunk_gated_delta_rule, q, k, v, **options, backend=backend)


def _recurrent(backend: Backend, q: Tensor, k: Tensor, v: Tensor, *args: Any) -> Any:
    options = dict(zip(_RECURRENT, args, strict=True))
    # fla also takes a beta for each value channel.
    per_channel = options["gk"] is not None or options["gv"] is not None
    if per_channel or options["beta"].shape != v.shape[:3] or not heads_fit(k, v):
        return None
    options |= {"use_gate_in_kernel": options["A_log"] is not None, "backend": backend}
    return returning(v.dtype, fused_recurrent_gated_delta_rule, q, k, v, **options)


def patch_fla(backend: Backend = "auto") -> Patch:
    """Send fla-core 0.6's gated delta rule, short convolution and two norms to these ops.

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
    chunk, recurrent = functools.partial(_chunk, backend), functools.partial(_recurrent, backend)
    return Patch(
        [
            in_registry(operation_registry("gated_delta_rule"), "chunk_gated_delta_rule", chunk),
            in_module(
                "fla.ops.gated_delta_rule.fused_recurrent", "FusedRecurrentFunction", recurrent
            ),
            *common_changes(backend),
        ]
    )
