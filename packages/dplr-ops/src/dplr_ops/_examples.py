"""Example calls, for `opregistry check` and the contract tests."""

import dataclasses
from typing import Any

import torch

from ops_common.testing import Example, Sizes


def _example(sizes: Sizes, dtype: torch.dtype, query: str, gate: str, **others: Any) -> Example:
    """a and b are RWKV-7's: they erase part of the state along a unit key."""
    rows = sizes.batch, sizes.length, sizes.heads
    q, k, erased, rate = (torch.randn(*rows, sizes.key, dtype=dtype) for _ in range(4))
    erased = torch.nn.functional.normalize(erased, dim=-1)
    v = torch.randn(*rows, sizes.value, dtype=dtype)
    tokens = {query: q, "k": k, "v": v, "a": -erased, "b": erased * rate.sigmoid()}
    wide = torch.promote_types(dtype, torch.float32)
    state = torch.randn(sizes.batch, sizes.heads, sizes.key, sizes.value, dtype=wide)
    return Example(
        {**tokens, **others, "initial_state": state, "output_final_state": True},
        axes=dict.fromkeys([*tokens, gate], "bthd") | {"initial_state": "bhkv"},
        output_axes=("bthd", "bhkv"),
        gates=(gate,),
        states=("initial_state",),
        scale="scale",
    )


def _uniform(sizes: Sizes, dtype: torch.dtype) -> torch.Tensor:
    return torch.rand(sizes.batch, sizes.length, sizes.heads, sizes.key, dtype=dtype)


def chunk_dplr_delta_rule(sizes: Sizes, dtype: torch.dtype) -> Example:
    """The decay is weak, but every 90th token all but wipes a channel: both kinds of chunk run."""
    gk = -0.03 * _uniform(sizes, dtype)
    gk[:, 40::90, :, 0] = -100
    return _example(sizes, dtype, "q", "gk", gk=gk)


def chunk_rwkv7(sizes: Sizes, dtype: torch.dtype) -> Example:
    """The channels run from remembering for many chunks to the strongest decay."""
    w = _uniform(sizes, dtype) + torch.linspace(-6, 4, sizes.key, dtype=dtype)
    return _example(sizes, dtype, "r", "w", w=w, decay="logit")


fused_recurrent_dplr_delta_rule = chunk_dplr_delta_rule
fused_recurrent_rwkv7 = chunk_rwkv7


def fused_mul_recurrent_rwkv7(sizes: Sizes, dtype: torch.dtype) -> Example:
    """`fused_recurrent_rwkv7`'s call, with its a and b written as a key and a rate."""
    example = chunk_rwkv7(sizes, dtype)
    arguments, axes = dict(example.arguments), dict(example.axes)
    arguments["kk"], axes["kk"] = -arguments["a"], axes.pop("b")
    arguments["a"] = (arguments.pop("b") / arguments["kk"]).nan_to_num()
    return dataclasses.replace(example, arguments=arguments, axes=axes)


def chunk_kda(sizes: Sizes, dtype: torch.dtype) -> Example:
    """As for the DPLR rule, the decay is weak but for a few tokens that wipe a channel."""
    rows = sizes.batch, sizes.length, sizes.heads * sizes.group
    q, k = (torch.randn(*rows[:2], sizes.heads, sizes.key, dtype=dtype) for _ in range(2))
    g = -0.03 * torch.rand(*rows, sizes.key, dtype=dtype)
    g[:, 40::90, :, 0] = -100
    wide = torch.promote_types(dtype, torch.float32)
    # At size 1 the l2 norm is the sign function, whose gradient is nothing but cancellation.
    l2norm = sizes.key > 1
    return Example(
        {
            "q": q,
            "k": k if l2norm else k.tanh(),
            "v": torch.randn(*rows, sizes.value, dtype=dtype),
            "g": g,
            "beta": torch.randn(rows, dtype=dtype).sigmoid(),
            "initial_state": torch.randn(rows[0], rows[2], sizes.key, sizes.value, dtype=wide),
            "output_final_state": True,
            "use_qk_l2norm_in_kernel": l2norm,
        },
        axes=dict.fromkeys("qkvg", "bthd") | {"beta": "bth", "initial_state": "bhkv"},
        output_axes=("bthd", "bhkv"),
        gates=("g", "beta"),
        states=("initial_state",),
        scale="scale",
    )


fused_recurrent_kda = chunk_kda
