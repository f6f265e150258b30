"""A small byte-level language model, with one of the four layers as its token mixer."""

from dataclasses import dataclass
from typing import Any

import shards
from torch import Tensor, nn

from dplr_ops.nn import RWKV7, KimiDeltaAttention
from eva_ops.nn import EvaAttention
from wy_ops.nn import GatedDeltaNet


@dataclass(frozen=True)
class Settings:
    width: int
    heads: int
    layers: int
    window: int
    chunk: int
    backend: Any
    mixer: str = "eva"


def make_mixer(settings: Settings, index: int) -> Any:
    width = settings.width
    common = {"head_dim": width // settings.heads, "backend": settings.backend}
    if settings.mixer == "eva":
        return EvaAttention(width, window_size=settings.window, chunk_size=settings.chunk, **common)
    if settings.mixer == "gated-delta":
        return GatedDeltaNet(width, **common)
    if settings.mixer == "kda":
        return KimiDeltaAttention(width, **common)
    return RWKV7(width, layer_idx=index, num_hidden_layers=settings.layers, **common)


class Block(nn.Module):
    def __init__(self, settings: Settings, index: int) -> None:
        super().__init__()
        width = settings.width
        self.norm = nn.RMSNorm(width, eps=1e-6)
        self.mixer = make_mixer(settings, index)
        self.mlp = nn.Sequential(
            nn.RMSNorm(width, eps=1e-6),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
        )

    def forward(
        self, x: Tensor, v_first: Tensor | None, **call: Any
    ) -> tuple[Tensor, Tensor | None]:
        """RWKV-7's later layers also read the first one's values, `v_first`."""
        if isinstance(self.mixer, RWKV7):
            mixed, v_first = self.mixer(self.norm(x), **call, v_first=v_first, return_v_first=True)
        else:
            mixed = self.mixer(self.norm(x), **call)
        x = x + mixed
        return x + self.mlp(x), v_first


def document_offsets(doc_ids: Tensor) -> Tensor:
    """`cu_seqlens` for the batch's rows laid end to end."""
    starts = doc_ids.diff(prepend=doc_ids[:, :1] - 1).flatten().nonzero()[:, 0]
    return nn.functional.pad(starts, (0, 1), value=doc_ids.numel())


class ByteModel(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.embedding = nn.Embedding(256, settings.width)
        self.blocks: Any = nn.ModuleList(Block(settings, i) for i in range(settings.layers))
        self.head = nn.Sequential(
            nn.RMSNorm(settings.width, eps=1e-6), nn.Linear(settings.width, 256)
        )

    def _logits(self, tokens: Tensor, calls: list[dict[str, Any]]) -> Tensor:
        x, v_first = self.embedding(tokens), None
        for block, call in zip(self.blocks, calls, strict=True):
            x, v_first = block(x, v_first, **call)
        return self.head(x)

    def forward(
        self, tokens: Tensor, doc_ids: Tensor, layout: shards.Layout = "contiguous"
    ) -> Tensor:
        """`tokens` are this process's shard of the rows, and `doc_ids` are whole."""
        rows = tokens
        call: dict[str, Any] = {"cp_group": shards.group()}
        if self.settings.mixer == "eva":
            call |= {"doc_ids": shards.own(doc_ids, layout), "cp_layout": layout}
        else:
            rows, call["cu_seqlens"] = tokens.reshape(1, -1), document_offsets(doc_ids)
        return self._logits(rows, [call] * len(self.blocks)).view(*tokens.shape, 256)

    def new_caches(self, batch: int, max_len: int) -> list[Any]:
        return [block.mixer.new_cache(batch, max_len) for block in self.blocks]

    def decode(self, tokens: Tensor, caches: list[Any]) -> Tensor:
        """The logits at `[B, n]` more tokens of one document a row."""
        return self._logits(tokens, [{"cache": cache} for cache in caches])
