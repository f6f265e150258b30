"""A Gated DeltaNet mixer, as in Qwen3-Next, for rows of packed documents."""

from collections.abc import Callable
from typing import Any

import shards
import torch
from documents import document_offsets, earlier, end_to_end
from memory import Memory
from torch import Tensor, nn

import opregistry

chunked = opregistry.get("chunk_gated_delta_rule")
recurrent = opregistry.get("fused_recurrent_gated_delta_rule")

TAPS = 4


class GatedDelta(nn.Module):
    def __init__(self, width: int, heads: int, backend: str) -> None:
        super().__init__()
        self.heads, self.backend = heads, backend
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.taps = nn.Parameter(torch.randn(TAPS, 3 * width) * TAPS**-0.5)
        self.gates = nn.Linear(width, 2 * heads, bias=False)
        # The heads start with memories from a few bytes to about a thousand.
        self.A_log = nn.Parameter(torch.zeros(heads))
        self.dt_bias = nn.Parameter(torch.linspace(-1, -7, heads))
        self.output_gate = nn.Linear(width, width, bias=False)
        self.norm = nn.RMSNorm(width // heads, eps=1e-6)
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor, doc_ids: Tensor) -> Tensor:
        qkv = self.qkv(x)
        shifted = [end_to_end(earlier(qkv, TAPS - 1 - tap, doc_ids)) for tap in range(TAPS)]
        offsets = document_offsets(doc_ids)
        out, _ = self.mix(
            chunked, end_to_end(x), shifted, cu_seqlens=offsets, cp_group=shards.group()
        )
        return out.view_as(x)

    def decode(self, x: Tensor, memory: Memory) -> Tensor:
        qkv = memory.extend(self.qkv(x), TAPS - 1)
        shifted = [qkv[:, tap : tap + x.shape[1]] for tap in range(TAPS)]
        rule = chunked if memory.state is None else recurrent
        out, memory.state = self.mix(
            rule, x, shifted, initial_state=memory.state, output_final_state=True
        )
        return out

    def mix(
        self, rule: Callable[..., Any], x: Tensor, shifted: list[Tensor], **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        """`shifted` is what each tap of the short convolution reads, the oldest first."""
        qkv = torch.zeros_like(shifted[0])
        for weight, tokens in zip(self.taps, shifted, strict=True):
            qkv = qkv + weight * tokens
        q, k, v = nn.functional.silu(qkv).unflatten(2, (3, self.heads, -1)).unbind(2)
        g, beta = self.gates(x).unflatten(2, (2, self.heads)).unbind(2)
        mixed, state = rule(
            q,
            k,
            v,
            g,
            beta,
            use_qk_l2norm_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
            use_gate_in_kernel=True,
            A_log=self.A_log,
            dt_bias=self.dt_bias,
            backend=self.backend,
            **options,
        )
        mixed = self.norm(mixed.float()).flatten(2)
        return self.out(mixed * nn.functional.silu(self.output_gate(x))), state
