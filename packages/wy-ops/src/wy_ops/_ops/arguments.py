"""The argument checks that the ops share."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ops_common._runtime.checks import (
    FLOAT,
    MAX_VALUE_SIZE,
    check_flag,
    check_head_size,
    check_length,
    check_shape,
    check_type,
    refuse_option,
    resolve_scale,
)
from wy_ops._problems import DeltaRule


def check_kv(k: Any, v: Any, head_first: bool = False) -> None:
    time, head = (2, 1) if head_first else (1, 2)
    axes = "B, {}, T, {}" if head_first else "B, T, {}, {}"
    check_type("k", k, FLOAT)
    check_shape("k", k, axes.format("H", "K"), [None] * 4)
    check_type("v", v, FLOAT, k.device)
    sizes = [k.shape[axis] if axis in (0, time) else None for axis in range(4)]
    check_shape("v", v, axes.format("HV", "V"), sizes)
    check_head_size("k", k)
    check_head_size("v", v, MAX_VALUE_SIZE)
    check_length("k", k.shape[time])
    few, many = k.shape[head], v.shape[head]
    if many != few and not (0 < few < many and many % few == 0):
        raise ValueError(f"v's heads must be a multiple of k's {few}, got {many}")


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

    def flag(name: str) -> bool:
        return check_flag(name, getattr(options, name))

    check_type("q", q, FLOAT)
    check_shape("q", q, "B, T, H, K", [None] * 4)
    check_head_size("q", q)
    check_type("k", k, FLOAT, q.device)
    check_shape("k", k, "B, T, H, K", q.shape)
    check_kv(k, v)
    check_gate("g", g, v)
    check_gate("beta", beta, v)
    _check_fused_gate(use_gate := flag("use_gate_in_kernel"), g, A_log, dt_bias, v)
    check_chunk_size(options.chunk_size)
    refuse_option("cp_context", options.cp_context)
    use_sigmoid, doubled = flag("use_beta_sigmoid_in_kernel"), flag("allow_neg_eigval")
    if doubled and not use_sigmoid:
        raise ValueError("allow_neg_eigval=True needs use_beta_sigmoid_in_kernel=True, got False")
    if use_sigmoid and beta is None:
        raise ValueError("beta must be a tensor with use_beta_sigmoid_in_kernel=True, got None")
    if not use_gate:
        A_log = dt_bias = None
    return DeltaRule(
        *(q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens),
        scale=resolve_scale("scale", options.scale, k.shape[3]),
        use_qk_l2norm_in_kernel=flag("use_qk_l2norm_in_kernel"),
        use_beta_sigmoid_in_kernel=use_sigmoid,
        allow_neg_eigval=doubled,
        state_v_first=flag("state_v_first") | flag("transpose_state_layout"),
    )
