"""The WY representation, by the equations of `_kernels.representation`."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ops_common._linear._torch.chunks import Slots, invert_unit_lower, slot_groups
from wy_ops._problems import Representation


class _Chunked:
    """Tensors are `[B, slots, H, chunk, …]`, and `beta` is a column."""

    def __init__(self, p: Representation, slots: Slots) -> None:
        self.slots, self.dtype = slots, p.beta.dtype
        self.k, self.v, self.beta = self.read(p.k), self.read(p.v), self.read(p.beta)[..., None]

    def read(self, x: Tensor) -> Tensor:
        return self.slots.gather(x).to(self.dtype)

    def read_matrix(self, x: Tensor) -> Tensor:
        """Short sequences have smaller chunks, and the rest of each row is zero."""
        return self.read(x[..., : self.slots.chunk])

    def decay(self, g: Tensor) -> Tensor:
        total, filled = self.read(g)[..., None], self.slots.filled[..., None, :, None]
        return torch.where(filled, (total - total.mT).exp().tril(), 0)

    def write(self, outputs: list[Tensor], *results: Tensor) -> None:
        for output, result in zip(outputs, results, strict=False):
            self.slots.write(output, result)


def _groups(p: Representation) -> Iterator[_Chunked]:
    return (_Chunked(p, slots) for slots in slot_groups(p.k, p.cu_seqlens, p.chunk, whole=False))


def represent(outputs: list[Tensor], p: Representation, g: Tensor, matrices: int) -> None:
    for x in _groups(p):
        plain = invert_unit_lower((x.beta * (x.k @ x.k.mT)).tril(-1))
        gated = plain * x.decay(g)
        if matrices == 2:
            # Go on from the stored values, so that `recompute` gives the same w and u.
            plain, gated = (matrix.to(p.k.dtype).to(x.dtype) for matrix in (plain, gated))
        spare = 0, p.chunk - x.slots.chunk
        wide = (torch.nn.functional.pad(matrix, spare) for matrix in (plain, gated)[:matrices])
        x.write(outputs, plain @ (x.beta * x.k), gated @ (x.beta * x.v), *wide)


def recompute(outputs: list[Tensor], p: Representation, Aw: Tensor, Au: Tensor) -> None:
    for x in _groups(p):
        x.write(outputs, x.read_matrix(Aw) @ (x.beta * x.k), x.read_matrix(Au) @ (x.beta * x.v))


def represent_backward(
    outputs: list[Tensor], p: Representation, g: Tensor, Aw: Tensor, d_w: Tensor, d_u: Tensor
) -> None:
    for c in _groups(p):
        plain, dw, du = c.read_matrix(Aw), c.read(d_w), c.read(d_u)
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
