"""The rows of `wy_prepare` and the gated delta rule: inputs, floor and contenders."""

import functools
import importlib
import importlib.util
import math
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tests.benchmarks import packed
from tests.benchmarks.rows import NINE_DOCUMENTS, Call, Contender, Tensors
from wy_ops import chunk_gated_delta_rule, wy_prepare

UPSTREAM_FILE = "wy_fast.py"
CHUNK = 64


@dataclass(frozen=True)
class Row:
    batch: int
    length: int
    key_heads: int = 16
    value_heads: int = 32
    head_size: int = 128
    document_ends: tuple[int, ...] = ()

    def _bytes(self, heads: int) -> int:
        return 2 * self.batch * self.length * heads * self.head_size

    def work(self) -> dict[str, tuple[float, float]]:
        """A token has three products with the state. Gates are left out."""
        keys, values = self._bytes(self.key_heads), self._bytes(self.value_heads)
        flops = 3 * values * self.head_size
        return {
            "forward": (flops, 2 * keys + 2 * values),
            "training": (3 * flops, 6 * keys + 5 * values),
        }

    def _normal(self, device: str, *sizes: int) -> Tensor:
        return torch.randn(self.batch, self.length, *sizes, dtype=torch.bfloat16, device=device)

    def make_inputs(self, device: str) -> tuple[Tensors, list[Tensor]]:
        """Gates as a Gated DeltaNet layer makes them when it is first initialised."""
        torch.manual_seed(0)
        q, k = (self._normal(device, self.key_heads, self.head_size) for _ in range(2))
        v, d_out = (self._normal(device, self.value_heads, self.head_size) for _ in range(2))
        rate, step = torch.empty(2, self.value_heads, device=device)
        rate.uniform_(0.05, 16)
        bias = step.uniform_(math.log(0.001), math.log(0.1)).exp().expm1().log()
        g = -rate * torch.nn.functional.softplus(self._normal(device, self.value_heads) + bias)
        beta = self._normal(device, self.value_heads).sigmoid()
        inputs = {"q": q, "k": k, "v": v, "g": g, "beta": beta}
        return {name: x.requires_grad_() for name, x in inputs.items()}, [d_out]

    def checked_part(self, x: Tensor) -> Tensor:
        return x[:1, :, : 2 * x.shape[2] // self.key_heads]

    def reference(self, inputs: Tensors) -> Call:
        return delta_rule(self, inputs, functools.partial(chunk_gated_delta_rule, backend="torch"))

    def variations(self) -> dict[str, Callable[[Tensors], object]]:
        return {"g = 0": lambda inputs: inputs["g"].zero_()}

    def recalling(self, inputs: Tensors, keys: Tensor) -> Tensors:
        g, beta = torch.zeros_like(inputs["g"]), torch.full_like(inputs["beta"], 0.99)
        return {"q": keys.roll(1, 1), "k": keys, "g": g, "beta": beta}

    def contenders(self, peers: bool, upstream: Path | None) -> dict[str, Contender]:
        found: dict[str, Contender] = {"chunk_gated_delta_rule": delta_rule}
        others: list[tuple[str, str, Contender]] = [
            ("FlashQLA", "flash_qla", flash_qla),
            ("fla", "fla", fla),
            ("FlashInfer", "flashinfer", flashinfer),
            ("FlashInfer (given norm)", "flashinfer", functools.partial(flashinfer, norm=False)),
            ("cuDNN (given norm, repeated heads)", "cudnn", cudnn),
        ]
        for name, package, peer in others:
            if peers and importlib.util.find_spec(package):
                found[name] = peer
        return found


@dataclass(frozen=True)
class PrepareRow(Row):
    def work(self) -> dict[str, tuple[float, float]]:
        """A token has three products with its chunk."""
        tensor = self._bytes(self.value_heads)
        flops = 3 * tensor * CHUNK
        return {"forward": (flops, 4 * tensor), "training": (3 * flops, 10 * tensor)}

    def make_inputs(self, device: str) -> tuple[Tensors, list[Tensor]]:
        inputs, (du,) = super().make_inputs(device)
        dw, k, v, g, beta = (x.detach() for x in inputs.values())
        k = torch.nn.functional.normalize(k, dim=-1)
        g = g.unflatten(1, (-1, CHUNK)).cumsum(2).flatten(1, 2)
        inputs = {"k": k, "v": v, "g": g, "beta": beta}
        return {name: x.requires_grad_() for name, x in inputs.items()}, [dw, du]

    def reference(self, inputs: Tensors) -> Call:
        return prepare(self, inputs, backend="torch")

    def variations(self) -> dict[str, Callable[[Tensors], object]]:
        return {}

    def contenders(self, peers: bool, upstream: Path | None) -> dict[str, Contender]:
        found: dict[str, Contender] = {"wy_prepare": prepare}
        if upstream and (upstream / UPSTREAM_FILE).is_file():
            found[UPSTREAM_FILE] = functools.partial(wy_fast, folder=upstream)
        return found


ROWS = {
    "W1": PrepareRow(8, 4096, key_heads=32),
    "G1": Row(8, 4096),
    "G2": Row(1, 32768),
    "G3": Row(1, 32768, key_heads=2, value_heads=8),
    "G4": Row(1, 32768, document_ends=NINE_DOCUMENTS),
}


def delta_rule(
    row: Row, inputs: Tensors, function: Callable[..., Any] = chunk_gated_delta_rule
) -> Call:
    """The same keyword call serves us, FlashQLA and fla."""
    ends = row.document_ends
    offsets = torch.tensor([0, *ends], device=inputs["v"].device) if ends else None
    return Call(
        lambda: function(**inputs, use_qk_l2norm_in_kernel=True, cu_seqlens=offsets)[0], inputs
    )


def flash_qla(row: Row, inputs: Tensors) -> Call:
    return delta_rule(row, inputs, importlib.import_module("flash_qla").chunk_gated_delta_rule)


def fla(row: Row, inputs: Tensors) -> Call:
    os.environ["FLA_FLASH_QLA"] = "0"  # or it hands the call to FlashQLA
    module = importlib.import_module("fla.ops.gated_delta_rule")
    return delta_rule(row, inputs, module.chunk_gated_delta_rule)


def flashinfer(row: Row, inputs: Tensors, norm: bool = True) -> Call:
    """It has no backward. It takes e^g and beta in float32, which are made here, untimed."""
    function = importlib.import_module("flashinfer.gdn_prefill").chunk_gated_delta_rule
    q, k, v, g, beta = (x.detach() for x in inputs.values())
    if not norm:
        q, k = packed.normalised(q), packed.normalised(k)
    ready = [x.flatten(0, 1) for x in (q, k, v, g.exp(), beta.float())]
    offsets = packed.offsets(v, row.document_ends)
    longest = int(offsets.diff().max())
    options = {"cu_seqlens": offsets, "max_seqlen": longest, "use_qk_l2norm_in_kernel": norm}
    return Call(lambda: function(*ready, **options, backend="flashinfer").view(v.shape), {})


def cudnn(row: Row, inputs: Tensors) -> Call:
    function = importlib.import_module("cudnn.linear_attention.ops").gated_delta_net
    return packed.cudnn(function, inputs, inputs["g"], row.document_ends)


def prepare(row: Row, inputs: Tensors, backend: Any = "auto") -> Call:
    return Call(lambda: wy_prepare(*inputs.values(), backend=backend), inputs)


class _Parts(torch.autograd.Function):
    """A module with the functions of `wy_ops.compat`, as one differentiable op."""

    @staticmethod
    def forward(ctx: Any, module: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        w, u, *matrices = module.fwd_prepare_wy_repr(*inputs, None, None, False, CHUNK)
        ctx.save_for_backward(*inputs, *matrices)
        ctx.module = module
        return w, u

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        arguments = *ctx.saved_tensors, *grads, None, None, False, CHUNK
        dk, dv, d_beta, dg = ctx.module.bwd_prepare_wy_repr(*arguments)
        return None, dk, dv, dg, d_beta


def from_parts(row: Row, inputs: Tensors, module: Any) -> Call:
    return Call(lambda: _Parts.apply(module, *inputs.values()), inputs)


@triton.jit
def _exp_unless_positive(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, 0.0, tl.exp(x))


def load_wy_fast(folder: Path) -> Any:
    """The file imports a helper that fla no longer has."""
    vars(importlib.import_module("fla.ops.utils.op"))["safe_exp"] = _exp_unless_positive
    sys.path.insert(0, str(folder))
    return importlib.import_module(Path(UPSTREAM_FILE).stem)


def wy_fast(row: Row, inputs: Tensors, folder: Path) -> Call:
    return from_parts(row, inputs, load_wy_fast(folder))
