"""An EVA attention mixer with rotary positions, for rows of packed documents."""

import shards
import torch
from memory import Memory
from torch import Tensor, nn

import opregistry
from eva_ops import EvaCache

eva_attention = opregistry.get("eva_attention")
eva_decode = opregistry.get("eva_decode")


def rotate(x: Tensor, start: int) -> Tensor:
    """Rotary position embedding of `[B, H, T, D]`, whose first token is at `start`."""
    half = x.shape[3] // 2
    frequencies = 10_000 ** (-torch.arange(half, device=x.device) / half)
    angles = torch.arange(start, start + x.shape[2], device=x.device)[:, None] * frequencies
    a, b = x.chunk(2, dim=3)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], 3)


class Eva(nn.Module):
    def __init__(self, width: int, heads: int, backend: str, window: int, chunk: int) -> None:
        super().__init__()
        self.heads, self.backend, self.window, self.chunk = heads, backend, window, chunk
        head_size = width // heads
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.mu = nn.Parameter(torch.randn(heads, head_size) * head_size**-0.5)
        self.phi = nn.Parameter(torch.randn(heads, head_size) * head_size**-0.5)

    def forward(self, x: Tensor, doc_ids: Tensor) -> Tensor:
        mixed = eva_attention(
            *self.project(x, shards.first_token(x)),
            self.mu,
            self.phi,
            window_size=self.window,
            chunk_size=self.chunk,
            doc_ids=shards.own(doc_ids),
            cp_group=shards.group(),
            backend=self.backend,
        )
        return self.out(mixed.transpose(1, 2).flatten(2))

    def decode(self, x: Tensor, memory: Memory) -> Tensor:
        q, k, v = self.project(x, memory.position)
        memory.position += x.shape[1]
        if memory.cache is None:
            memory.cache = EvaCache(
                batch=v.shape[0],
                kv_heads=self.heads,
                head_dim=v.shape[3],
                window_size=self.window,
                chunk_size=self.chunk,
                max_len=memory.max_len,
                dtype=v.dtype,  # the activations' type, which under autocast is not the weights'
                device=v.device,
            )
        mixed = eva_decode(q, k, v, self.mu, self.phi, memory.cache, backend=self.backend)
        return self.out(mixed.transpose(1, 2).flatten(2))

    def project(self, x: Tensor, start: int) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return rotate(q, start).to(v.dtype), rotate(k, start).to(v.dtype), v
