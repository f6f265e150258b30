"""The rows of Kimi Delta Attention: inputs, floor and contenders."""

import functools
import importlib
import importlib.util
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dplr_ops import chunk_kda
from tests.benchmarks import packed
from tests.benchmarks.rows import Call, Contender, Tensors

_CHECKED_HEADS = 4


@dataclass(frozen=True)
class Row:
    batch: int
    length: int
    heads: int = 32
    head_size: int = 128
    lower_bound: float | None = None

    @property
    def options(self) -> dict[str, Any]:
        fused = "use_qk_l2norm_in_kernel", "use_gate_in_kernel"
        return dict.fromkeys(fused, True) | {"lower_bound": self.lower_bound}

    def work(self) -> dict[str, tuple[float, float]]:
        """A token has three products with the state."""
        tensor = 2 * self.batch * self.length * self.heads * self.head_size
        flops = 3 * tensor * self.head_size
        return {"forward": (flops, 5 * tensor), "training": (3 * flops, 14 * tensor)}

    def make_inputs(self, device: str) -> tuple[Tensors, list[Tensor]]:
        """Gates as a Kimi-Linear layer makes them when it is first initialised."""
        torch.manual_seed(0)
        shape = self.batch, self.length, self.heads, self.head_size
        q, k, v, g, d_out = (
            torch.randn(shape, dtype=torch.bfloat16, device=device) for _ in range(5)
        )
        beta = torch.randn(shape[:3], dtype=torch.bfloat16, device=device).sigmoid()
        A_log = torch.empty(self.heads, device=device).uniform_(1, 16).log()
        step = torch.empty(self.heads * self.head_size, device=device)
        dt_bias = step.uniform_(math.log(0.001), math.log(0.1)).exp().expm1().log()
        inputs = {"q": q, "k": k, "v": v, "g": g, "beta": beta, "A_log": A_log, "dt_bias": dt_bias}
        return {name: x.requires_grad_() for name, x in inputs.items()}, [d_out]

    def checked_part(self, x: Tensor) -> Tensor:
        """The whole batch, over which the parameters' gradients are summed."""
        if x.dim() == 1:
            return x[: _CHECKED_HEADS * x.shape[0] // self.heads]
        return x[:, :, :_CHECKED_HEADS]

    def reference(self, inputs: Tensors) -> Call:
        return kda(self, inputs, functools.partial(chunk_kda, backend="torch"))

    def variations(self) -> dict[str, Callable[[Tensors], object]]:
        return {}

    def contenders(self, peers: bool, upstream: Path | None) -> dict[str, Contender]:
        found: dict[str, Contender] = {"chunk_kda": kda}
        for name, package, peer in (
            ("fla", "fla", fla),
            ("cuDNN (given norm, gate)", "cudnn", cudnn),
        ):
            if peers and importlib.util.find_spec(package):
                found[name] = peer
        return found


ROWS = {"K1": Row(8, 4096, lower_bound=-5.0), "K2": Row(8, 4096)}


def kda(row: Row, inputs: Tensors, function: Callable[..., Any] = chunk_kda) -> Call:
    """The same keyword call serves us and fla, though only fla has a use for `safe_gate`."""
    options = row.options | {"safe_gate": row.lower_bound is not None}
    return Call(lambda: function(**inputs, **options)[0], inputs)


def fla(row: Row, inputs: Tensors) -> Call:
    return kda(row, inputs, importlib.import_module("fla.ops.kda").chunk_kda)


def cudnn(row: Row, inputs: Tensors) -> Call:
    function = importlib.import_module("cudnn.linear_attention.ops").kimi_delta_attention
    raw = inputs["g"].float() + inputs["dt_bias"].view(row.heads, row.head_size)
    rate = inputs["A_log"].exp()[:, None]
    if row.lower_bound is None:
        return packed.cudnn(function, inputs, -rate * torch.nn.functional.softplus(raw))
    return packed.cudnn(function, inputs, row.lower_bound * (rate * raw).sigmoid())
