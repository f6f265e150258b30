"""`RWKV7`."""

from typing import Any

import torch
from torch import Tensor, nn

from dplr_ops._ops.chunk import chunk_rwkv7
from dplr_ops._ops.fused_recurrent import fused_recurrent_rwkv7
from ops_common._modules.conv import causal_conv1d
from ops_common._modules.layer import (
    Call,
    RecurrentCache,
    RecurrentLayer,
    check_size,
    without_padding,
)
from ops_common._modules.norm import check_eps, l2norm
from ops_common._runtime.backends import Backend, check_backend
from ops_common._runtime.checks import (
    FLOAT,
    MAX_HEAD_SIZE,
    MAX_LENGTH,
    check_flag,
    check_integer,
    check_shape,
    check_type,
)
from ops_common._runtime.distributed import Group, failing_together

# Each projection's share of the token shift, and the power in its initial value.
_BLENDS = {"x_r": 0.2, "x_w": 0.9, "x_k": 0.7, "x_v": 0.7, "x_a": 0.9, "x_g": 0.2}


def _orthogonal(linear: Any, gain: float) -> None:
    """PyTorch has no QR decomposition in 16 bits."""
    wide = torch.empty_like(linear.weight, dtype=torch.float32)
    linear.weight.copy_(nn.init.orthogonal_(wide, gain))


class _LowRank(nn.Module):
    def __init__(self, size: int, rank: int, inner: nn.Module, bias: bool, **where: Any) -> None:
        super().__init__()
        down, up = nn.Linear(size, rank, False, **where), nn.Linear(rank, size, bias, **where)
        self.lora = nn.Sequential(down, inner, up)

    def start_at(self, bias: Tensor | None) -> None:
        down: Any = self.lora[0]
        up: Any = self.lora[2]
        down.weight.zero_()
        _orthogonal(up, 0.1 * max(up.in_features / up.out_features, 1) ** 0.5)
        if bias is not None:
            up.bias.copy_(bias)

    def forward(self, x: Tensor) -> Any:
        return self.lora(x)


class RWKV7(RecurrentLayer):
    """RWKV-7's time mixing. Its parameters have the names and shapes of fla's `RWKV7Attention`.

    Every layer after the first blends its values with the first layer's:

        y, v_first = first(x, return_v_first=True)
        y = later(x, v_first=v_first)

    Args:
        head_dim: it divides `hidden_size`. By default 64, or `hidden_size` if that is smaller.
        layer_idx, num_hidden_layers: the layer's place in its model, which also sets the
            initial weights.
        decay_low_rank_dim, a_low_rank_dim, v_low_rank_dim, gate_low_rank_dim: the ranks of the
            low-rank projections. By default they grow with the square root of `hidden_size`.
        norm_eps: the group norm's eps is `head_dim` times this.
        backend: `"auto"` is Triton on a GPU and PyTorch elsewhere.
    """

    def __init__(
        self,
        hidden_size: int,
        *,
        head_dim: int | None = None,
        layer_idx: int = 0,
        num_hidden_layers: int | None = None,
        decay_low_rank_dim: int | None = None,
        a_low_rank_dim: int | None = None,
        v_low_rank_dim: int | None = None,
        gate_low_rank_dim: int | None = None,
        norm_eps: float = 1e-5,
        backend: Backend = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size = size = check_size("hidden_size", hidden_size)
        key = min(64, size) if head_dim is None else head_dim
        self.head_dim = key = check_size("head_dim", key, MAX_HEAD_SIZE)
        if size % key:
            raise ValueError(f"head_dim must divide hidden_size {size}, got {key}")
        self.num_heads, self.backend = size // key, check_backend(backend)
        self.layer_idx = check_integer("layer_idx", layer_idx, 0, MAX_LENGTH)
        layers = self.layer_idx + 1 if num_hidden_layers is None else num_hidden_layers
        self.num_hidden_layers = check_integer(
            "num_hidden_layers", layers, layer_idx + 1, MAX_LENGTH
        )
        where: dict[str, Any] = {"device": device, "dtype": dtype}

        def low_rank(name: str, rank: int | None, factor: float, inner: nn.Module) -> _LowRank:
            rank = 32 * max(round(factor * size**0.5 / 32), 1) if rank is None else rank
            rank = check_size(f"{name}_low_rank_dim", rank)
            return _LowRank(size, rank, inner, bias=name != "gate", **where)

        for name in _BLENDS:
            self.register_parameter(name, nn.Parameter(torch.empty(1, 1, size, **where)))
        self.k_k, self.k_a = (nn.Parameter(torch.empty(size, **where)) for _ in range(2))
        self.r_k = nn.Parameter(torch.empty(self.num_heads, key, **where))
        self.r_proj, self.k_proj, self.v_proj, self.o_proj = (
            nn.Linear(size, size, bias=False, **where) for _ in range(4)
        )
        self.w_lora = low_rank("decay", decay_low_rank_dim, 2.5 * key / 64, nn.Tanh())
        if self.layer_idx:
            self.v_lora = low_rank("v", v_low_rank_dim, 1.7 * key / 64, nn.Identity())
        self.a_lora = low_rank("a", a_low_rank_dim, 2.5 * key / 64, nn.Identity())
        self.g_lora = low_rank("gate", gate_low_rank_dim, 5, nn.Sigmoid())
        self.g_norm = nn.GroupNorm(self.num_heads, size, key * check_eps(norm_eps), **where)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """RWKV-7's own scheme, with the constants that fla uses. The output starts at zero."""
        size, key, layers = self.hidden_size, self.head_dim, self.num_hidden_layers
        channel = torch.arange(size, dtype=torch.float32, device=self.k_k.device)
        across = channel / max(size - 1, 1)
        in_head = 2 * (channel % key) / max(key - 1, 1) - 1
        in_head *= in_head.abs()
        for name, power in _BLENDS.items():
            getattr(self, name).copy_(
                1 - (channel / size) ** (power * (1 - self.layer_idx / layers))
            )
        self.k_k.copy_(0.76 - 0.1 * across)
        self.k_a.fill_(1.02)
        self.r_k.fill_(-0.04)
        depth = self.layer_idx / max(layers - 1, 1)
        self.w_lora.start_at(6 * across ** (1 + depth**0.3) - 5.5 + 2.5 * in_head)
        self.a_lora.start_at(0.4 * across - 0.39 + 0.3 * in_head)
        self.g_lora.start_at(None)
        if self.layer_idx:
            self.v_lora.start_at(0.93 - 0.4 * across)
        for linear, gain in ((self.r_proj, 1.0), (self.k_proj, 0.1), (self.v_proj, 1.0)):
            _orthogonal(linear, gain)
        self.o_proj.weight.zero_()
        self.g_norm.weight.fill_(((self.layer_idx + 1) / layers) ** 0.7)
        self.g_norm.bias.zero_()

    def _state_shapes(self, sequences: int) -> tuple[list[int], list[int]]:
        state = [sequences, self.num_heads, self.head_dim, self.head_dim]
        return [sequences, self.hidden_size, 1], state

    def forward(
        self,
        x: Tensor,
        *,
        cache: RecurrentCache | None = None,
        cu_seqlens: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cp_group: Group | None = None,
        v_first: Tensor | None = None,
        return_v_first: bool = False,
    ) -> Any:
        """From `x [B, T, hidden_size]` to a tensor of the same shape.

        Args:
            cache: continue its sequences, and update it in place.
            cu_seqlens: `[N + 1]` offsets of the sequences packed in a batch of 1.
            attention_mask: `[B, T]`, with 0 for padding, which is skipped and gives zeros.
            cp_group: a process group whose ranks hold equal, consecutive shards of the tokens.
            v_first: the first layer's values for these tokens. Every later layer needs them.
            return_v_first: return `(y, v_first)`, to pass on to the next layer.
        """
        call = Call(cache, cu_seqlens, cp_group)
        with failing_together(cp_group):
            self._check_call(x, call, attention_mask)
            return_v_first = check_flag("return_v_first", return_v_first)
            self._check_v_first(v_first, x)
        y, *own = without_padding(self._run, call, attention_mask, x, v_first)
        return (y, own[0] if own else v_first) if return_v_first else y

    def _check_v_first(self, v_first: Any, x: Tensor) -> None:
        if (v_first is None) != (self.layer_idx == 0):
            raise ValueError(
                "v_first must be None in the first layer and a tensor in every other, got "
                f"{'None' if v_first is None else 'one'} with layer_idx={self.layer_idx}"
            )
        if v_first is not None:
            check_type("v_first", v_first, FLOAT, x.device)
            check_shape("v_first", v_first, "B, T, hidden_size", x.shape)

    def _run(self, call: Call, x: Tensor, v_first: Tensor | None) -> list[Tensor]:
        """The output, and in the first layer its values."""
        cache, heads = call.cache, (self.num_heads, self.head_dim)
        options: dict[str, Any] = {"output_final_state": cache is not None, "backend": self.backend}
        options |= {"cu_seqlens": call.cu_seqlens, "cp_group": call.cp_group}
        # The token shift, xₜ₋₁ − xₜ, is a convolution with the taps 1 and −1.
        taps = torch.arange(1.0, -2.0, -2.0, device=x.device).expand(self.hidden_size, 2)
        shift, last = causal_conv1d(x, taps, initial_state=cache and cache.conv_state, **options)
        xr, xw, xk, xv, xa, xg = (x.addcmul(shift, getattr(self, name)) for name in _BLENDS)

        r, w, k, v = self.r_proj(xr), self.w_lora(xw), self.k_proj(xk), self.v_proj(xv)
        own = [v] if v_first is None else []
        if v_first is not None:
            v = v + (v_first - v) * self.v_lora(xv).sigmoid()
        rate, erased = self.a_lora(xa).sigmoid(), k * self.k_k
        k = k * (1 + (rate - 1) * self.k_a)
        r, w, k, v, rate, erased = (t.unflatten(2, heads) for t in (r, w, k, v, rate, erased))
        erased = l2norm(erased, 1e-12, backend=self.backend)

        rule: Any = chunk_rwkv7
        if call.has_few_tokens(x):
            rule, _ = fused_recurrent_rwkv7, options.pop("cp_group")
        state = cache and cache.recurrent_state
        out, state = rule(r, w, k, v, -erased, erased * rate, 1.0, state, decay="logit", **options)

        out = self.g_norm(out.flatten(2).flatten(0, 1)).view(v.shape)
        out = out + (r * k * self.r_k).sum(3, keepdim=True) * v
        y = self.o_proj(out.flatten(2) * self.g_lora(xg))
        if call.cu_seqlens is not None:
            first = 0 if call.cp_group is None else call.cp_group.rank() * x.shape[1]
            real = torch.arange(first, first + x.shape[1], device=x.device) < call.cu_seqlens[-1]
            y = y.where(real[:, None], 0)
        if cache is not None and last is not None:
            cache.conv_state.copy_(last.detach())
            cache.recurrent_state.copy_(state.detach())
        return [y, *own]
