"""RWKV-7's time mixing, for rows of packed documents. Its gates are plain linear maps."""

import torch
from documents import document_offsets, earlier
from torch import Tensor, nn

import opregistry


class Rwkv7(nn.Module):
    def __init__(self, width: int, heads: int, backend: str) -> None:
        super().__init__()
        self.heads, self.backend = heads, backend
        self.rule = opregistry.get("chunk_rwkv7")
        # r, w, k, v, the rate and the output gate each read their own blend of two tokens.
        self.blends = nn.Parameter(torch.rand(6, width))
        self.maps = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(6))
        # Each head's channels start with memories from a few bytes to about a thousand.
        self.decay_bias = nn.Parameter(torch.linspace(1, -6.5, width // heads))
        self.erase = nn.Parameter(torch.ones(heads, width // heads))
        self.bonus = nn.Parameter(torch.zeros(heads, width // heads))
        self.norm = nn.GroupNorm(heads, width, eps=64e-5)
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor, doc_ids: Tensor) -> Tensor:
        before = earlier(x, 1, doc_ids)
        r, w, k, v, rate, gate = (
            linear(x.lerp(before, blend)).view(1, doc_ids.numel(), self.heads, -1)
            for linear, blend in zip(self.maps, self.blends, strict=True)
        )
        rate, erased = rate.sigmoid(), nn.functional.normalize(k * self.erase, dim=-1)
        k = k * rate
        mixed, _ = self.rule(
            r,
            w + self.decay_bias.to(w.dtype),
            k,
            v,
            -erased,
            erased * rate,
            cu_seqlens=document_offsets(doc_ids),
            decay="logit",
            backend=self.backend,
        )
        mixed = self.norm(mixed[0].flatten(1).float()).view_as(v)
        mixed = mixed + (r * k * self.bonus).sum(-1, keepdim=True) * v
        return self.out((mixed * gate.sigmoid()).view_as(x))
