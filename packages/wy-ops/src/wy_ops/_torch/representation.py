"""The WY representation, by the equations of `_kernels.representation`."""

import torch
from torch import Tensor

from ops_common._recurrence.gather import Slots, invert_unit_lower
from wy_ops._problems import Representation


class _Chunked:
    """Tensors are `[B, slots, H, chunk, …]`, and `beta` is a column."""

    def __init__(self, p: Representation) -> None:
        self.slots = Slots(p.k.shape[1], p.cu_seqlens, p.chunk, p.k.device)
        self.dtype = p.beta.dtype
        self.k, self.v, self.beta = self.read(p.k), self.read(p.v), self.read(p.beta)[..., None]

    def read(self, x: Tensor) -> Tensor:
        return self.slots.gather(x.to(self.dtype))

    def decay(self, g: Tensor) -> Tensor:
        total = self.read(g)[..., None]
        return torch.where(self.slots.filled[:, None, :, None], (total - total.mT).exp().tril(), 0)

    def write(self, outputs: list[Tensor], *results: Tensor) -> None:
        for output, result in zip(outputs, results, strict=False):
            output.copy_(self.slots.scatter(result))


def represent(outputs: list[Tensor], p: Representation, g: Tensor, matrices: int) -> None:
    x = _Chunked(p)
    plain = invert_unit_lower((x.beta * (x.k @ x.k.mT)).tril(-1))
    gated = plain * x.decay(g)
    if matrices == 2:
        # Go on from the stored values, so that `recompute` gives the same w and u.
        plain, gated = (matrix.to(p.k.dtype).to(x.dtype) for matrix in (plain, gated))
    x.write(outputs, plain @ (x.beta * x.k), gated @ (x.beta * x.v), plain, gated)


def recompute(outputs: list[Tensor], p: Representation, Aw: Tensor, Au: Tensor) -> None:
    x = _Chunked(p)
    x.write(outputs, x.read(Aw) @ (x.beta * x.k), x.read(Au) @ (x.beta * x.v))


def represent_backward(outputs: list[Tensor], p: Representation, g: Tensor, *rest: Tensor) -> None:
    c = _Chunked(p)
    plain, dw, du = map(c.read, rest)
    decay = c.decay(g)
    from_u = du @ c.v.mT * decay
    x = dw @ c.k.mT + from_u
    f = -(plain.mT @ (x * c.beta.mT).tril(-1) @ plain.mT).tril(-1)
    e, w = c.beta * f, (from_u * plain * c.beta.mT).tril(-1)
    c.write(
        outputs,
        c.beta * (plain.mT @ dw) + (e + e.mT) @ c.k,
        c.beta * ((plain * decay).mT @ du),
        (x * plain).sum(-2) + (f * (c.k @ c.k.mT)).sum(-1),
        w.sum(-1) - w.sum(-2),
    )
