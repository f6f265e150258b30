"""Inputs for FlashInfer and cuDNN, which take one packed row and leave some work to the caller."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tests.benchmarks.rows import Call, Tensors


def normalised(x: Tensor, repeats: int = 1) -> Tensor:
    """The l2 norm as the ops take it, with each head repeated."""
    wide = x.float()
    wide = wide * (wide.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    return wide.repeat_interleave(repeats, 2).to(x.dtype)


def offsets(v: Tensor, document_ends: Sequence[int] = ()) -> Tensor:
    batch, length = v.shape[:2]
    ends = document_ends or range(length, batch * length + 1, length)
    return torch.tensor([0, *ends], dtype=torch.int32, device=v.device)


def cudnn(
    function: Callable[..., Any], inputs: Tensors, g: Tensor, document_ends: Sequence[int] = ()
) -> Call:
    """Its Hopper backward has no norm, gate or grouped heads, so those are done here, untimed."""
    v = inputs["v"]
    q, k = (normalised(inputs[name], v.shape[2] // inputs[name].shape[2]) for name in "qk")
    ready = {"q": q, "k": k, "v": v, "g": g, "beta": inputs["beta"].float()}
    leaves = {name: x.flatten(0, 1) for name, x in ready.items()}
    cu_seqlens = offsets(v, document_ends)
    return Call(lambda: function(**leaves, cu_seqlens=cu_seqlens)[0].view(v.shape), leaves, inputs)
