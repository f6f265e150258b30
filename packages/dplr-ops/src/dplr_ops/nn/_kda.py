"""`KimiDeltaAttention`."""

from typing import Any

import torch
from torch import Tensor, nn

from dplr_ops._ops.kda import check_lower_bound, chunk_kda, fused_recurrent_kda
from ops_common._modules.conv import MAX_WIDTH, causal_conv1d
from ops_common._modules.layer import (
    Call,
    DeltaLayer,
    check_size,
    draw_decay,
)
from ops_common._modules.norm import check_eps, rms_norm_gated
from ops_common._runtime.backends import Backend, check_backend
from ops_common._runtime.checks import MAX_HEAD_SIZE, check_flag


class _ForgetGate(nn.Module):
    """Its output is the gate's input, which the op activates."""

    def __init__(self, hidden_size: int, heads: int, size: int, bounded: bool, **like: Any) -> None:
        super().__init__()
        self.bounded = bounded
        self.dt_bias = nn.Parameter(torch.empty(heads * size, **like))
        self.A_log = nn.Parameter(torch.empty(1, 1, heads, 1, **like))
        self.f_a_proj = nn.Linear(hidden_size, size, bias=False, **like)
        self.f_b_proj = nn.Linear(size, heads * size, bias=False, **like)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Inside a bounded gate's sigmoid, a rate of up to 16 would leave no gradient."""
        draw_decay(self.A_log, self.dt_bias)
        if self.bounded:
            nn.init.zeros_(self.A_log)

    def forward(self, x: Tensor) -> Tensor:
        return self.f_b_proj(self.f_a_proj(x))


class KimiDeltaAttention(DeltaLayer):
    """Kimi-Linear's token mixer: a short convolution, KDA and an RMS norm with a sigmoid gate.

    The parameters have the names and shapes of Kimi-Linear's layer in Hugging Face transformers.

    Args:
        num_heads: by default the heads are `hidden_size` wide together.
        head_dim: the size of q, k and v, and the rank of both gates' projections. By default 128,
            or `hidden_size` if that is smaller.
        conv_size: the convolution's width, from 1 to 8.
        lower_bound: a negative bound on the log decay, which then takes the sigmoid form.
        allow_neg_eigval: beta runs from 0 to 2, and not to 1.
        backend: `"auto"` is Triton on a GPU and PyTorch elsewhere.
    """

    def __init__(
        self,
        hidden_size: int,
        *,
        num_heads: int | None = None,
        head_dim: int | None = None,
        conv_size: int = 4,
        lower_bound: float | None = None,
        allow_neg_eigval: bool = False,
        norm_eps: float = 1e-5,
        backend: Backend = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size = check_size("hidden_size", hidden_size)
        size = min(128, hidden_size) if head_dim is None else head_dim
        self.head_dim = size = check_size("head_dim", size, MAX_HEAD_SIZE)
        heads = max(hidden_size // size, 1) if num_heads is None else num_heads
        self.num_heads = heads = check_size("num_heads", heads)
        self.conv_size = check_size("conv_size", conv_size, MAX_WIDTH)
        self.lower_bound = check_lower_bound(lower_bound) or None
        self.allow_neg_eigval = check_flag("allow_neg_eigval", allow_neg_eigval)
        self.norm_eps, self.backend = check_eps(norm_eps), check_backend(backend)
        like: dict[str, Any] = {"device": device, "dtype": dtype}

        def linear(inputs: int, outputs: int) -> nn.Linear:
            return nn.Linear(inputs, outputs, bias=False, **like)

        width = heads * size
        self.forget_gate = _ForgetGate(hidden_size, heads, size, lower_bound is not None, **like)
        self.q_proj, self.k_proj, self.v_proj = (linear(hidden_size, width) for _ in range(3))
        self.b_proj = linear(hidden_size, heads)
        self.g_a_proj, self.g_b_proj = linear(hidden_size, size), linear(size, width)
        # These two modules only hold their weights.
        self.conv1d = nn.Conv1d(
            3 * width, 3 * width, conv_size, groups=3 * width, bias=False, **like
        )
        self.o_norm = nn.RMSNorm(size, norm_eps, **like)
        self.o_proj = linear(width, hidden_size)

    def _state_shapes(self, sequences: int) -> tuple[list[int], list[int]]:
        heads, size = self.num_heads, self.head_dim
        return [sequences, 3 * heads * size, self.conv_size], [sequences, heads, size, size]

    def _run(self, call: Call, x: Tensor) -> list[Tensor]:
        cache, few, heads = call.cache, call.has_few_tokens(x), (self.num_heads, self.head_dim)
        common: dict[str, Any] = {"cu_seqlens": call.cu_seqlens, "backend": self.backend}
        common |= {} if few else {"cp_group": call.cp_group}

        # One convolution saves a step two launches, and three save a long call the copy that joins.
        rows = [self.q_proj(x), self.k_proj(x), self.v_proj(x)]
        rows = [torch.cat(rows, 2)] if few else rows
        weights = self.conv1d.weight.squeeze(1).chunk(len(rows))
        conv_states = cache.conv_state.chunk(len(rows), 1) if cache else [None] * len(rows)
        convolved = [
            causal_conv1d(part, weight, None, None, state, cache is not None, "silu", **common)
            for part, weight, state in zip(rows, weights, conv_states, strict=True)
        ]
        qkv = [y for part, _ in convolved for y in part.chunk(3 // len(rows), 2)]

        rule: Any = fused_recurrent_kda if few else chunk_kda
        out, state = rule(
            *(part.unflatten(2, heads) for part in (*qkv, self.forget_gate(x))),
            self.b_proj(x),
            initial_state=cache and cache.recurrent_state,
            output_final_state=cache is not None,
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            A_log=self.forget_gate.A_log,
            dt_bias=self.forget_gate.dt_bias,
            lower_bound=self.lower_bound,
            use_beta_sigmoid_in_kernel=True,
            allow_neg_eigval=self.allow_neg_eigval,
            **common,
        )
        gate = self.g_b_proj(self.g_a_proj(x)).unflatten(2, heads)
        y = rms_norm_gated(
            out, gate, self.o_norm.weight, None, "sigmoid", eps=self.norm_eps, backend=self.backend
        )
        if cache is not None:
            new_states: list[Any] = [new for _, new in convolved]
            cache.conv_state.copy_(torch.cat(new_states, 1).detach())
            cache.recurrent_state.copy_(state.detach())
        return [self.o_proj(y.flatten(2))]
