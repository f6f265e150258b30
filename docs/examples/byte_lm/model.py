"""A small byte-level language model whose token mixer comes from the registry."""

from dataclasses import dataclass

import torch
from gated_delta import GatedDelta
from rwkv import Rwkv7
from torch import Tensor, nn

import opregistry

eva_attention = opregistry.get("eva_attention")

RECURRENCES = {"gated-delta": GatedDelta, "rwkv7": Rwkv7}


@dataclass(frozen=True)
class Settings:
    width: int
    heads: int
    layers: int
    window: int
    chunk: int
    backend: str
    mixer: str = "eva"


def rotate(x: Tensor) -> Tensor:
    """Rotary position embedding of `[B, H, T, D]`."""
    half = x.shape[3] // 2
    frequencies = 10_000 ** (-torch.arange(half, device=x.device) / half)
    angles = torch.arange(x.shape[2], device=x.device)[:, None] * frequencies
    a, b = x.chunk(2, dim=3)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], 3)


class Eva(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        head_size = settings.width // settings.heads
        self.qkv = nn.Linear(settings.width, 3 * settings.width, bias=False)
        self.out = nn.Linear(settings.width, settings.width, bias=False)
        self.mu = nn.Parameter(torch.randn(settings.heads, head_size) * head_size**-0.5)
        self.phi = nn.Parameter(torch.randn(settings.heads, head_size) * head_size**-0.5)

    def forward(self, x: Tensor, doc_ids: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.settings.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = eva_attention(
            rotate(q),
            rotate(k),
            v,
            self.mu,
            self.phi,
            window_size=self.settings.window,
            chunk_size=self.settings.chunk,
            doc_ids=doc_ids,
            backend=self.settings.backend,
        )
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        width = settings.width
        self.norm = nn.RMSNorm(width, eps=1e-6)
        self.mixer = (
            Eva(settings)
            if settings.mixer == "eva"
            else RECURRENCES[settings.mixer](width, settings.heads, settings.backend)
        )
        self.mlp = nn.Sequential(
            nn.RMSNorm(width, eps=1e-6),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
        )

    def forward(self, x: Tensor, doc_ids: Tensor) -> Tensor:
        x = x + self.mixer(self.norm(x), doc_ids)
        return x + self.mlp(x)


class ByteModel(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, settings.width)
        self.blocks = nn.ModuleList(Block(settings) for _ in range(settings.layers))
        self.head = nn.Sequential(
            nn.RMSNorm(settings.width, eps=1e-6), nn.Linear(settings.width, 256)
        )

    def forward(self, tokens: Tensor, doc_ids: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, doc_ids)
        return self.head(x)
