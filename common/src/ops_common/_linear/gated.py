"""The constants and argument checks that the gated delta rule and KDA share."""

from typing import Any

from ops_common._runtime.checks import (
    FLOAT,
    MAX_VALUE_SIZE,
    check_flag,
    check_head_size,
    check_length,
    check_shape,
    check_type,
)

# A_log is capped here so that e^A_log stays finite, and the excess is added to softplus's argument.
# The decay is the same: a very negative argument makes softplus an exponential, so the two forms
# are equal, and any other argument wipes the state in both. KDA's sigmoid is saturated by then.
LARGEST_A_LOG = 40.0

# The rows of `_kernels.gated.vectors` for the gated rule, and those before KDA's total decay.
VECTORS, TOKEN_VECTORS = 8, 6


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


def check_qkv(q: Any, k: Any, v: Any) -> None:
    check_type("q", q, FLOAT)
    check_shape("q", q, "B, T, H, K", [None] * 4)
    check_head_size("q", q)
    check_type("k", k, FLOAT, q.device)
    check_shape("k", k, "B, T, H, K", q.shape)
    check_kv(k, v)


def shared_flags(options: Any) -> dict[str, Any]:
    """The checked settings that both rules' problems have, from the caller's `options`."""
    names = "use_qk_l2norm_in_kernel", "use_beta_sigmoid_in_kernel", "allow_neg_eigval"
    flags = {name: check_flag(name, getattr(options, name)) for name in (*names, "state_v_first")}
    flags["state_v_first"] |= check_flag("transpose_state_layout", options.transpose_state_layout)
    if flags["allow_neg_eigval"] and not flags["use_beta_sigmoid_in_kernel"]:
        raise ValueError("allow_neg_eigval=True needs use_beta_sigmoid_in_kernel=True, got False")
    return flags
