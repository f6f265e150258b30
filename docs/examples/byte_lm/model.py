"""A small byte-level language model whose token mixer comes from the registry."""

from dataclasses import dataclass
from typing import cast

from eva import Eva
from gated_delta import GatedDelta
from memory import Memory
from rwkv import Rwkv7
from torch import Tensor, nn

RECURRENCES: dict[str, type[GatedDelta | Rwkv7]] = {"gated-delta": GatedDelta, "rwkv7": Rwkv7}


@dataclass(frozen=True)
class Settings:
    width: int
    heads: int
    layers: int
    window: int
    chunk: int
    backend: str
    mixer: str = "eva"


class Block(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        width = settings.width
        self.norm = nn.RMSNorm(width, eps=1e-6)
        self.mixer: Eva | GatedDelta | Rwkv7 = (
            Eva(width, settings.heads, settings.backend, settings.window, settings.chunk)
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

    def decode(self, x: Tensor, memory: Memory) -> Tensor:
        x = x + self.mixer.decode(self.norm(x), memory)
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
        """`tokens` are this process's shard of the rows, and `doc_ids` are whole."""
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, doc_ids)
        return self.head(x)

    def decode(self, tokens: Tensor, memories: list[Memory]) -> Tensor:
        """The logits at `[B, n]` more tokens of one document a row. Each block has a memory."""
        x = self.embedding(tokens)
        for block, memory in zip(self.blocks, memories, strict=True):
            x = cast(Block, block).decode(x, memory)
        return self.head(x)
