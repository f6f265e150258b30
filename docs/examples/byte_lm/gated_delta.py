"""A Gated DeltaNet mixer, as in Qwen3-Next, for rows of packed documents."""

import torch
from documents import document_offsets, earlier
from torch import Tensor, nn

import opregistry

TAPS = 4


def short_convolution(x: Tensor, weights: Tensor, doc_ids: Tensor) -> Tensor:
    """Mix each channel of `[B, T, C]` with the few tokens before it in the same document."""
    mixed = torch.zeros_like(x)
    for tap, weight in enumerate(weights):
        mixed = mixed + weight * earlier(x, TAPS - 1 - tap, doc_ids)
    return mixed


class GatedDelta(nn.Module):
    def __init__(self, width: int, heads: int, backend: str) -> None:
        super().__init__()
        self.heads, self.backend = heads, backend
        self.rule = opregistry.get("chunk_gated_delta_rule")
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
        qkv = nn.functional.silu(short_convolution(self.qkv(x), self.taps, doc_ids))
        q, k, v = qkv.view(1, doc_ids.numel(), 3, self.heads, -1).unbind(2)
        g, beta = self.gates(x).view(1, -1, 2, self.heads).unbind(2)
        mixed, _ = self.rule(
            q,
            k,
            v,
            g,
            beta,
            cu_seqlens=document_offsets(doc_ids),
            use_qk_l2norm_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
            use_gate_in_kernel=True,
            A_log=self.A_log,
            dt_bias=self.dt_bias,
            backend=self.backend,
        )
        mixed = self.norm(mixed.float()).view_as(x)
        return self.out(mixed * nn.functional.silu(self.output_gate(x)))
