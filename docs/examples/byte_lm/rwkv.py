"""RWKV-7's time mixing, for rows of packed documents. Its gates are plain linear maps."""

from collections.abc import Callable
from typing import Any

import shards
import torch
from documents import document_offsets, earlier, end_to_end
from memory import Memory
from torch import Tensor, nn

import opregistry

chunked = opregistry.get("chunk_rwkv7")
recurrent = opregistry.get("fused_recurrent_rwkv7")


class Rwkv7(nn.Module):
    def __init__(self, width: int, heads: int, backend: str) -> None:
        super().__init__()
        self.heads, self.backend = heads, backend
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
        before = end_to_end(earlier(x, 1, doc_ids))
        offsets = document_offsets(doc_ids)
        out, _ = self.mix(
            chunked, end_to_end(x), before, cu_seqlens=offsets, cp_group=shards.group()
        )
        return out.view_as(x)

    def decode(self, x: Tensor, memory: Memory) -> Tensor:
        before = memory.extend(x, 1)[:, :-1]
        rule = chunked if memory.state is None else recurrent
        out, memory.state = self.mix(
            rule, x, before, initial_state=memory.state, output_final_state=True
        )
        return out

    def mix(
        self, rule: Callable[..., Any], x: Tensor, before: Tensor, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        r, w, k, v, rate, gate = (
            linear(x.lerp(before, blend)).unflatten(2, (self.heads, -1))
            for linear, blend in zip(self.maps, self.blends, strict=True)
        )
        rate, erased = rate.sigmoid(), nn.functional.normalize(k * self.erase, dim=-1)
        k = k * rate
        mixed, state = rule(
            r,
            w + self.decay_bias.to(w.dtype),
            k,
            v,
            -erased,
            erased * rate,
            decay="logit",
            backend=self.backend,
            **options,
        )
        mixed = self.norm(mixed.flatten(2).flatten(0, 1).float()).view_as(v)
        mixed = mixed + (r * k * self.bonus).sum(-1, keepdim=True) * v
        return self.out((mixed * gate.sigmoid()).flatten(2)), state
