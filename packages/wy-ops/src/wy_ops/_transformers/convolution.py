"""The short causal convolution before the rule, which stops at the start of each document."""

from typing import Any

import torch
from torch import Tensor

from ops_common._backend import Backend, choose_backend, load_backend
from ops_common._dtypes import accumulator
from ops_common._library import define, refuse_second_derivative

_SCHEMA = "Tensor x, Tensor taps, Tensor? documents, bool silu"


def _kernels(x: Tensor) -> Any:
    return load_backend("wy_ops._transformers", "triton", x)


_forward = define(
    "wy_convolution",
    _SCHEMA,
    lambda x, *rest: [x.new_empty(x.shape)],
    lambda outputs, x, *rest: _kernels(x).forward(*outputs, x, *rest),
)
_backward = define(
    "wy_grad_convolution",
    f"{_SCHEMA}, Tensor dy",
    lambda x, taps, *rest: [x.new_empty(x.shape), taps.new_empty(taps.shape)],
    lambda outputs, x, *rest: _kernels(x).backward(*outputs, x, *rest),
)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, documents: Tensor | None, silu: bool) -> Tensor:
        ctx.save_for_backward(x, taps, documents)
        ctx.silu = silu
        return _forward(x, taps, documents, silu)[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        x, taps, documents = ctx.saved_tensors
        dx, d_taps = _backward(x, taps, documents, ctx.silu, dy.contiguous())
        return dx, d_taps, None, None


def _in_pytorch(x: Tensor, taps: Tensor, documents: Tensor | None, silu: bool) -> Tensor:
    length, reach = x.shape[1], taps.shape[0] - 1
    padded = torch.nn.functional.pad(x.to(accumulator(x.dtype)), (0, 0, reach, 0))
    y = padded[:, reach:] * taps[reach]
    for tap in range(reach):
        earlier = padded[:, tap : tap + length]
        if documents is not None:
            same = documents.roll(reach - tap, 1) == documents
            earlier = earlier.where(same[..., None], 0)
        y = y.addcmul(earlier, taps[tap])
    return (torch.nn.functional.silu(y) if silu else y).to(x.dtype)


def short_convolution(
    x: Tensor, weight: Tensor, documents: Tensor | None, silu: bool, backend: Backend
) -> Tensor:
    """Convolve each channel of `x [B, T, C]` with its row of `weight [C, W]`.

    The last tap weighs a token itself. `documents` is `[B, T]` ids, and the result is dense.
    """
    x, taps = x.contiguous(), weight.t().contiguous()
    if choose_backend(backend, x) == "torch":
        return _in_pytorch(x, taps, documents, silu)
    return _Convolution.apply(x, taps, None if documents is None else documents.contiguous(), silu)
