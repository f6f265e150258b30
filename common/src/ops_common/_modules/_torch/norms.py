"""The norms, by the equations of `_kernels.norms`."""

import torch
from torch import Tensor

from ops_common._modules._problems import Norm
from ops_common._runtime.dtypes import accumulator


class _Forward:
    def __init__(self, p: Norm) -> None:
        dtype = accumulator(p.x.dtype if p.g is None else torch.promote_types(p.x.dtype, p.g.dtype))
        x, self.count = p.x.to(dtype).contiguous(), 1 if p.g is None else p.x.shape[2]
        self.inverse = (x.square().sum(2, keepdim=True) / self.count + p.eps).rsqrt()
        self.unit = x * self.inverse
        self.weight = x.new_ones(()) if p.weight is None else p.weight.to(dtype)
        self.normed = self.unit * self.weight
        if p.bias is not None:
            self.normed += p.bias.to(dtype)
        self.gate = self.slope = x.new_ones(())
        if p.g is not None:
            g = p.g.to(dtype).contiguous()
            up, down = g.sigmoid(), (-g).sigmoid()
            self.gate, self.slope = (g * up, up + g * up * down) if p.swish else (up, up * down)


def norm(outputs: list[Tensor], p: Norm) -> None:
    x = _Forward(p)
    outputs[0].copy_(x.normed * x.gate)


def norm_backward(outputs: list[Tensor], p: Norm, dy: Tensor) -> None:
    x, results = _Forward(p), iter(outputs)
    dy = dy.to(x.unit.dtype).contiguous()
    d_normed = dy * x.gate
    d_unit = d_normed * x.weight
    along = (d_unit * x.unit).sum(2, keepdim=True) / x.count
    next(results).copy_((d_unit - x.unit * along) * x.inverse)
    if p.g is not None:
        next(results).copy_(dy * x.normed * x.slope)
    if p.weight is not None:
        next(results).copy_((d_normed * x.unit).sum((0, 1)))
    if p.bias is not None:
        next(results).copy_(d_normed.sum((0, 1)))
