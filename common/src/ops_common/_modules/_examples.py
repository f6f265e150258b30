"""Example calls, for `opregistry check` and the contract tests."""

import torch

from ops_common.testing import Example, Sizes


def causal_conv1d(sizes: Sizes, dtype: torch.dtype) -> Example:
    channels = sizes.heads * sizes.group * sizes.value
    x, residual = torch.randn(2, sizes.batch, sizes.length, channels, dtype=dtype).unbind()
    return Example(
        {
            "x": x.clone(),
            "weight": torch.randn(channels, 4, dtype=dtype) / 2,
            "bias": torch.randn(channels, dtype=dtype),
            "residual": residual.clone(),
            "initial_state": torch.randn(sizes.batch, channels, 4, dtype=dtype),
            "output_final_state": True,
            "activation": "silu",
        },
        axes={"x": "btc", "residual": "btc", "initial_state": "bcw"},
        output_axes=("btc", "bcw"),
        gates=("weight", "bias"),
        states=("initial_state",),
        value="x",
    )


def rms_norm_gated(sizes: Sizes, dtype: torch.dtype) -> Example:
    shape = sizes.batch, sizes.length, sizes.heads * sizes.group, sizes.value
    return Example(
        {
            "x": torch.randn(shape, dtype=dtype),
            "g": torch.randn(shape, dtype=dtype),
            "weight": 1 + torch.randn(sizes.value, dtype=dtype) / 4,
            "bias": torch.randn(sizes.value, dtype=dtype) / 4,
            "eps": 1e-2,  # large enough for a wrong one to show
        },
        axes={"x": "bthd", "g": "bthd"},
        output_axes=("bthd",),
        gates=("weight", "bias"),
        value="x",
    )


def l2norm(sizes: Sizes, dtype: torch.dtype) -> Example:
    x = torch.randn(sizes.batch, sizes.length, sizes.heads, sizes.key, dtype=dtype)
    return Example({"x": x, "eps": 0.25}, axes={"x": "bthd"}, output_axes=("bthd",), value="x")
