"""The rows of RWKV-7 and the DPLR delta rule: inputs, floor and contenders."""

import functools
import importlib
import importlib.util
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dplr_ops import chunk_rwkv7
from tests.benchmarks.rows import Call, Contender, Tensors


@dataclass(frozen=True)
class Row:
    batch: int
    length: int
    heads: int
    head_size: int = 64
    bounded: bool = True
    """Whether the decay is RWKV-7's, or uniform in [−20, 0]."""
    fla_chunk_size: int | None = 64
    fla_tilelang: bool = False
    logit: bool = False
    """Whether the op gets the decay as RWKV-LM gives it, before its sigmoid. fla cannot."""

    def work(self) -> dict[str, tuple[float, float]]:
        """A token has four products with the state."""
        tensor = 2 * self.batch * self.length * self.heads * self.head_size
        flops = 4 * tensor * self.head_size
        return {"forward": (flops, 7 * tensor), "training": (3 * flops, 20 * tensor)}

    def make_inputs(self, device: str) -> tuple[Tensors, list[Tensor]]:
        torch.manual_seed(0)
        shape = self.batch, self.length, self.heads, self.head_size
        r, w, k, v, key, rate, d_out = (
            torch.randn(shape, dtype=torch.bfloat16, device=device) for _ in range(7)
        )
        if not self.logit:
            w = -0.6065 * w.sigmoid() if self.bounded else w.uniform_(-20, 0)
        key = torch.nn.functional.normalize(key, dim=-1)
        inputs = {"r": r, "w": w, "k": k, "v": v, "a": -key, "b": key * rate.sigmoid()}
        return {name: x.requires_grad_() for name, x in inputs.items()}, [d_out]

    def checked_part(self, x: Tensor) -> Tensor:
        return x[:1, :, :2]

    def reference(self, inputs: Tensors) -> Call:
        return rwkv7(self, inputs, functools.partial(chunk_rwkv7, backend="torch"))

    def variations(self) -> dict[str, Callable[[Tensors], object]]:
        return {}

    def recalling(self, inputs: Tensors, keys: Tensor) -> Tensors:
        w = torch.full_like(keys, -1e-3)
        return {"r": keys.roll(1, 1), "w": w, "k": keys, "a": -keys, "b": 0.99 * keys}

    def contenders(self, peers: bool, upstream: Path | None) -> dict[str, Contender]:
        found: dict[str, Contender] = {"chunk_rwkv7": rwkv7}
        if peers and not self.logit and importlib.util.find_spec("fla"):
            found["fla"] = fla
        return found


ROWS = {
    "R1": Row(8, 4096, 64, fla_chunk_size=32, fla_tilelang=True),
    "R2": Row(8, 4096, 32, 128),
    "R3": Row(1, 32768, 32),
    "R4": Row(8, 4096, 64, bounded=False, fla_chunk_size=None),
    "R5": Row(8, 4096, 64, logit=True),
}


def rwkv7(row: Row, inputs: Tensors, function: Callable[..., Any] = chunk_rwkv7) -> Call:
    """The same keyword call serves us and fla, though only fla has a use for the hints."""
    hints = {"lower_bound": -0.61 if row.bounded else None, "chunk_size": row.fla_chunk_size}
    options = {"decay": "logit"} if row.logit else hints
    return Call(lambda: function(**inputs, **options)[0], inputs)


def fla(row: Row, inputs: Tensors) -> Call:
    os.environ["FLA_TILELANG"] = str(int(row.fla_tilelang))
    return rwkv7(row, inputs, importlib.import_module("fla.ops.rwkv7").chunk_rwkv7)
