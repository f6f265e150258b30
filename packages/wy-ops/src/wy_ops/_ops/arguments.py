"""The argument checks that the ops share."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ops_common._linear.gated import check_qkv, shared_flags
from ops_common._runtime.checks import (
    FLOAT,
    check_flag,
    check_shape,
    check_type,
    refuse_option,
    resolve_scale,
)
from wy_ops._problems import DeltaRule


def check_gate(name: str, gate: Any, v: Tensor, head_first: bool = False) -> None:
    if gate is not None:
        check_type(name, gate, FLOAT, v.device)
        check_shape(name, gate, "B, HV, T" if head_first else "B, T, HV", v.shape[:3])


def check_chunk_size(chunk_size: Any) -> int:
    if isinstance(chunk_size, bool) or not isinstance(chunk_size, (int, numbers.Integral)):
        raise TypeError(f"chunk_size must be an integer, got {chunk_size!r}")
    if chunk_size not in (16, 32, 64):
        raise ValueError(f"chunk_size must be 16, 32 or 64, got {chunk_size}")
    return int(chunk_size)


def _check_fused_gate(use_gate: bool, g: Any, A_log: Any, dt_bias: Any, v: Tensor) -> None:
    for name, x in (("A_log", A_log), ("dt_bias", dt_bias)):
        if x is not None:
            check_type(name, x, FLOAT, v.device)
            check_shape(name, x, "HV", [v.shape[2]])
    for name, x in (("g", g), ("A_log", A_log)):
        if use_gate and x is None:
            raise ValueError(f"{name} must be a tensor with use_gate_in_kernel=True, got None")


class Options(NamedTuple):
    """The arguments of both delta-rule ops that are not tensors, as the caller gave them."""

    scale: Any
    use_qk_l2norm_in_kernel: Any
    use_gate_in_kernel: Any
    use_beta_sigmoid_in_kernel: Any
    allow_neg_eigval: Any
    state_v_first: Any
    transpose_state_layout: Any
    chunk_size: Any
    cp_context: Any


def check_delta_rule(tensors: Sequence[Any], options: Options) -> DeltaRule:
    """`tensors` are the problem's. `initial_state` and `cu_seqlens` are checked later."""
    q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens = tensors
    check_qkv(q, k, v)
    check_gate("g", g, v)
    check_gate("beta", beta, v)
    use_gate = check_flag("use_gate_in_kernel", options.use_gate_in_kernel)
    _check_fused_gate(use_gate, g, A_log, dt_bias, v)
    check_chunk_size(options.chunk_size)
    refuse_option("cp_context", options.cp_context)
    flags = shared_flags(options)
    if flags["use_beta_sigmoid_in_kernel"] and beta is None:
        raise ValueError("beta must be a tensor with use_beta_sigmoid_in_kernel=True, got None")
    if not use_gate:
        A_log = dt_bias = None
    return DeltaRule(
        *(q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens),
        scale=resolve_scale("scale", options.scale, k.shape[3]),
        **flags,
    )
