"""The short causal convolution before the rule, which stops at the start of each document."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ops_common._runtime.backends import Backend, choose_backend, filled_by
from ops_common._runtime.custom_op import define, define_differentiable
from ops_common._runtime.dtypes import accumulator


class _Problem(NamedTuple):
    x: Tensor
    taps: Tensor
    documents: Tensor | None
    silu: bool


_SCHEMA = "Tensor x, Tensor taps, Tensor? documents, bool silu"
_PACKAGE = "wy_ops._integrations.transformers"


def _allocate_grads(p: _Problem, dy: Tensor) -> list[Tensor]:
    return [p.x.new_empty(p.x.shape), p.taps.new_empty(p.taps.shape)]


_backward = define(
    "wy_grad_convolution",
    f"str backend, {_SCHEMA}, Tensor dy",
    *filled_by(_PACKAGE, "backward", _Problem, _allocate_grads),
)


def _save(ctx: Any, outputs: list[Tensor], *args: Any) -> list[Tensor]:
    *tensors, ctx.silu = args
    ctx.save_for_backward(*tensors)
    return outputs


_run, _allocate = filled_by(_PACKAGE, "forward", _Problem, lambda p: [p.x.new_empty(p.x.shape)])
_convolve = define_differentiable(
    "wy_convolution",
    _SCHEMA,
    lambda backend, training, *args: _run(backend, *args),
    lambda backend, training, *args: _allocate(backend, *args),
    _save,
    lambda ctx, dy: _backward(ctx.backend, *ctx.saved_tensors, ctx.silu, dy.contiguous()),
)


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
    documents = None if documents is None else documents.contiguous()
    return _convolve("triton", x, taps, documents, silu)[0]
