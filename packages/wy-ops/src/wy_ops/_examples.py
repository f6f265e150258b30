"""Example calls, for `opregistry check` and the contract tests."""

import torch
from torch import Tensor

from ops_common.testing import Example, Sizes


def _keys(sizes: Sizes, dtype: torch.dtype) -> Tensor:
    return torch.randn(sizes.batch, sizes.length, sizes.heads, sizes.key, dtype=dtype)


def _values_and_gates(sizes: Sizes, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The decay is weak enough for a state to matter several chunks later."""
    rows = sizes.batch, sizes.length, sizes.heads * sizes.group
    g = -0.03 * torch.rand(rows, dtype=torch.promote_types(dtype, torch.float32))
    return torch.randn(*rows, sizes.value, dtype=dtype), g, torch.randn(rows, dtype=dtype).sigmoid()


def chunk_gated_delta_rule(sizes: Sizes, dtype: torch.dtype) -> Example:
    v, g, beta = _values_and_gates(sizes, dtype)
    state = torch.randn(sizes.batch, v.shape[2], sizes.key, sizes.value, dtype=g.dtype)
    # At size 1 the l2 norm is the sign function, whose gradient is nothing but cancellation.
    l2norm = sizes.key > 1
    return Example(
        {
            "q": _keys(sizes, dtype),
            "k": _keys(sizes, dtype) if l2norm else _keys(sizes, dtype).tanh(),
            "v": v,
            "g": g,
            "beta": beta,
            "initial_state": state,
            "output_final_state": True,
            "use_qk_l2norm_in_kernel": l2norm,
        },
        axes=dict.fromkeys("qkv", "bthd") | {"g": "bth", "beta": "bth", "initial_state": "bhkv"},
        output_axes=("bthd", "bhkv"),
        gates=("g", "beta"),
        states=("initial_state",),
        scale="scale",
    )


fused_recurrent_gated_delta_rule = chunk_gated_delta_rule


def wy_prepare(sizes: Sizes, dtype: torch.dtype) -> Example:
    v, g, beta = _values_and_gates(sizes, dtype)
    k = torch.nn.functional.normalize(_keys(sizes, dtype), dim=-1)
    # The op takes any G, so this one need not know where the chunks start.
    return Example(
        {"k": k, "v": v, "g_cumsum": 30 * g, "beta": beta},
        axes={"k": "bthd", "v": "bthd", "g_cumsum": "bth", "beta": "bth"},
        output_axes=("bthd", "bthd"),
        gates=("g_cumsum", "beta"),
    )
