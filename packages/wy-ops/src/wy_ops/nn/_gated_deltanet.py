"""`GatedDeltaNet`."""

import torch
from torch import Tensor, nn

from ops_common._modules.conv import MAX_WIDTH
from ops_common._modules.layer import (
    Call,
    DeltaLayer,
    check_size,
    draw_decay,
)
from ops_common._modules.norm import check_eps
from ops_common._runtime.backends import Backend, check_backend
from ops_common._runtime.checks import (
    MAX_HEAD_SIZE,
    MAX_VALUE_SIZE,
    check_flag,
)
from wy_ops._ops.mixer import mix
from wy_ops._problems import Mixer


class GatedDeltaNet(DeltaLayer):
    """Gated DeltaNet's token mixer: a short convolution, the gated delta rule and a gated norm.

    The parameters have the names and shapes of Qwen3.5's layer in Hugging Face transformers.

    Args:
        num_heads: the heads of q and k. By default they are `hidden_size` wide together.
        num_v_heads: a multiple of `num_heads`, and by default the same.
        head_dim: the size of q and k. By default 128, or `hidden_size` if that is smaller.
        head_v_dim: by default `head_dim`.
        conv_size: the convolution's width, from 1 to 8.
        allow_neg_eigval: beta runs from 0 to 2, and not to 1.
        backend: `"auto"` is Triton on a GPU and PyTorch elsewhere.
    """

    def __init__(
        self,
        hidden_size: int,
        *,
        num_heads: int | None = None,
        num_v_heads: int | None = None,
        head_dim: int | None = None,
        head_v_dim: int | None = None,
        conv_size: int = 4,
        allow_neg_eigval: bool = False,
        norm_eps: float = 1e-6,
        backend: Backend = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size = check_size("hidden_size", hidden_size)
        key = min(128, hidden_size) if head_dim is None else head_dim
        self.head_dim = key = check_size("head_dim", key, MAX_HEAD_SIZE)
        value = key if head_v_dim is None else head_v_dim
        self.head_v_dim = value = check_size("head_v_dim", value, MAX_VALUE_SIZE)
        heads = max(hidden_size // key, 1) if num_heads is None else num_heads
        self.num_heads = heads = check_size("num_heads", heads)
        v_heads = heads if num_v_heads is None else num_v_heads
        self.num_v_heads = v_heads = check_size("num_v_heads", v_heads)
        if v_heads % heads:
            raise ValueError(f"num_v_heads must be a multiple of num_heads {heads}, got {v_heads}")
        self.conv_size = check_size("conv_size", conv_size, MAX_WIDTH)
        self.allow_neg_eigval = check_flag("allow_neg_eigval", allow_neg_eigval)
        self.backend = check_backend(backend)

        def linear(inputs: int, outputs: int) -> nn.Linear:
            return nn.Linear(inputs, outputs, bias=False, device=device, dtype=dtype)

        channels = 2 * heads * key + v_heads * value
        self.in_proj_qkv = linear(hidden_size, channels)
        self.in_proj_z = linear(hidden_size, v_heads * value)
        self.in_proj_b, self.in_proj_a = linear(hidden_size, v_heads), linear(hidden_size, v_heads)
        # These two modules only hold their weights.
        self.conv1d = nn.Conv1d(
            channels, channels, conv_size, groups=channels, bias=False, device=device, dtype=dtype
        )
        self.norm_eps = check_eps(norm_eps)
        self.norm = nn.RMSNorm(value, norm_eps, device=device, dtype=dtype)
        self.A_log = nn.Parameter(torch.empty(v_heads, device=device, dtype=dtype))
        self.dt_bias = nn.Parameter(torch.empty(v_heads, device=device, dtype=dtype))
        self.out_proj = linear(v_heads * value, hidden_size)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        draw_decay(self.A_log, self.dt_bias)

    def _state_shapes(self, sequences: int) -> tuple[list[int], list[int]]:
        channels = 2 * self.num_heads * self.head_dim + self.num_v_heads * self.head_v_dim
        state = [sequences, self.num_v_heads, self.head_dim, self.head_v_dim]
        return [sequences, channels, self.conv_size], state

    def _run(self, call: Call, x: Tensor) -> list[Tensor]:
        p = Mixer(
            qkv=self.in_proj_qkv(x),
            conv_weight=self.conv1d.weight.squeeze(1),
            g=self.in_proj_a(x),
            beta=self.in_proj_b(x),
            A_log=self.A_log,
            dt_bias=self.dt_bias,
            norm_weight=self.norm.weight,
            cu_seqlens=call.cu_seqlens,
            key=self.head_dim,
            value=self.head_v_dim,
            allow_neg_eigval=self.allow_neg_eigval,
            eps=self.norm_eps,
            swish=True,
        )
        states = call.cache and (call.cache.conv_state, call.cache.recurrent_state)
        y = mix(p, lambda: self.in_proj_z(x), states, call.cp_group, self.backend)
        return [self.out_proj(y)]
