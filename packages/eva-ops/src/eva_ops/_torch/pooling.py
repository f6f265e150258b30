"""Pooling in PyTorch. The equations are in `_kernels.summarise` and `_kernels.grad_pool`."""

import torch
from torch import Tensor

from eva_ops._problems import Pooling


class _Chunks:
    """The tokens of each summary, as `[B, H, summaries, C, D]`, and their pooling weights."""

    def __init__(self, p: Pooling, summaries: int) -> None:
        batch, _, length, _ = p.k.shape
        device = p.k.device
        anchor = torch.arange(1, summaries + 1, device=device) * p.chunk - 1
        offsets = torch.arange(p.chunk, device=device)
        if p.doc_bounds is None:
            tokens = (anchor[:, None] - offsets.flip(0)).expand(batch, -1, -1)
            present = tokens < length
        else:
            start, stop, origin = p.doc_bounds[:, anchor, None].unbind(3)
            position = anchor[:, None] - origin
            tokens = origin + position // p.chunk * p.chunk + offsets
            read_later = origin + (position // p.window + 1) * p.window < stop
            present = (origin >= 0) & read_later & (tokens >= start)
        self._rows = torch.arange(batch, device=device)[:, None, None]
        inside = tokens.clamp(0, length - 1)
        if p.hidden is not None:
            present = present & ~p.hidden[self._rows, inside]
        self._tokens, self._length = torch.where(present, tokens, length), length
        absent = ~present[:, None, ..., None]

        self.k, self.v = (
            x[self._rows, :, inside].movedim(3, 1).masked_fill(absent, 0).to(p.mu.dtype)
            for x in (p.k, p.v)
        )
        self.mu, self.phi = p.mu[:, :, None], p.phi[:, :, None]
        logits = _dot(self.k, self.mu), p.scale * _dot(self.k, self.phi - self.k / 2)
        self.alpha, self.omega = (
            x.masked_fill(absent, -torch.inf).softmax(3).masked_fill(absent, 0) for x in logits
        )
        self.pooled_k = (self.alpha * self.k).sum(3, keepdim=True)
        self.pooled_v = (self.omega * self.v).sum(3, keepdim=True)

    def scatter(self, x: Tensor) -> Tensor:
        """Back to `[B, H, T, D]`. No token is in two chunks; absent ones go to a spare row."""
        out = x.new_zeros(*x.shape[:2], self._length + 1, x.shape[4])
        out[self._rows, :, self._tokens] = x.movedim(1, 3)
        return out[:, :, :-1]


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def forward(p: Pooling, summaries: int) -> list[Tensor]:
    c = _Chunks(p, summaries)
    return [c.pooled_k[:, :, :, 0], c.pooled_v[:, :, :, 0]]


def backward(p: Pooling, d_pooled_k: Tensor, d_pooled_v: Tensor) -> list[Tensor]:
    """dk, dv, dμ and dφ."""
    c = _Chunks(p, d_pooled_k.shape[2])
    x, y = d_pooled_k[:, :, :, None], d_pooled_v[:, :, :, None]
    u = c.alpha * _dot(c.k - c.pooled_k, x)
    w = p.scale * c.omega * _dot(c.v - c.pooled_v, y)
    dk = c.alpha * x + u * c.mu + w * (c.phi - c.k)
    d_mu, d_phi = ((weight * c.k).sum((0, 2, 3))[None, :, None] for weight in (u, w))
    return [c.scatter(dk), c.scatter(c.omega * y), d_mu, d_phi]
