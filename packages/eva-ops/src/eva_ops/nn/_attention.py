"""`EvaAttention`."""

import functools
import math

import torch
from torch import Tensor, nn

from eva_ops._cache import EvaCache
from eva_ops._layouts import Layout
from eva_ops._ops.arguments import check_window
from eva_ops._ops.attention import check_shard, eva_attention
from eva_ops._ops.decode import eva_decode
from eva_ops._ops.shards import cp_shard
from ops_common._modules.layer import Call, check_call, check_size, without_padding
from ops_common._runtime.backends import Backend, check_backend
from ops_common._runtime.checks import MAX_HEAD_SIZE, check_shape
from ops_common._runtime.distributed import Group, failing_together
from ops_common._runtime.dtypes import accumulator


def _positions(call: Call, x: Tensor, layout: Layout) -> Tensor:
    """`[1, T]`: each token's position in its sequence, in a call with no cache."""
    ranks = 1 if call.cp_group is None else call.cp_group.size()
    row = torch.arange(ranks * x.shape[1], device=x.device)
    tokens = cp_shard(row, call.cp_group, dim=0, cp_layout=layout)
    if call.cu_seqlens is None:
        return tokens[None]
    # The clone lets the caller edit pinned offsets while the copy is still queued.
    starts = call.cu_seqlens.clone().to(x.device, torch.int64, non_blocking=True).contiguous()
    return (tokens - starts[torch.searchsorted(starts, tokens, right=True) - 1])[None]


class EvaAttention(nn.Module):
    """EVA attention with rotary positions. Its parameters have the names and shapes of EvaByte's.

    Args:
        num_heads: the heads of q. By default they are `hidden_size` wide together.
        num_kv_heads: it divides `num_heads`, and by default is the same.
        head_dim: an even number. By default `hidden_size / num_heads`, or with neither 128, or
            `hidden_size` if that is smaller.
        window_size, chunk_size: as for `eva_attention`.
        rope_theta: the base of the rotary frequencies.
        backend: `"auto"` is Triton on a GPU and PyTorch elsewhere.
    """

    def __init__(
        self,
        hidden_size: int,
        *,
        num_heads: int | None = None,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        window_size: int = 2048,
        chunk_size: int = 16,
        rope_theta: float = 10_000.0,
        backend: Backend = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size = size = check_size("hidden_size", hidden_size)
        if head_dim is None:
            head_dim = (
                min(128, size) if num_heads is None else size // check_size("num_heads", num_heads)
            )
        self.head_dim = key = check_size("head_dim", head_dim, MAX_HEAD_SIZE)
        if key % 2:
            raise ValueError(f"head_dim must be even for rotary positions, got {key}")
        heads = max(size // key, 1) if num_heads is None else num_heads
        self.num_heads = heads = check_size("num_heads", heads)
        kv_heads = heads if num_kv_heads is None else num_kv_heads
        self.num_kv_heads = kv_heads = check_size("num_kv_heads", kv_heads)
        if heads % kv_heads:
            raise ValueError(f"num_kv_heads must divide num_heads {heads}, got {kv_heads}")
        self.window_size, self.chunk_size = check_window(window_size, chunk_size)
        if not (isinstance(rope_theta, (float, int)) and 0 < rope_theta < math.inf):
            raise ValueError(f"rope_theta must be a positive number, got {rope_theta!r}")
        self.rope_theta, self.backend = float(rope_theta), check_backend(backend)

        linear = functools.partial(nn.Linear, bias=False, device=device, dtype=dtype)
        self.q_proj = linear(size, heads * key)
        self.k_proj, self.v_proj = linear(size, kv_heads * key), linear(size, kv_heads * key)
        self.o_proj = linear(heads * key, size)
        self.adaptive_mu_k, self.adaptive_phi = (
            nn.Parameter(torch.empty(1, kv_heads, 1, 1, key, device=device, dtype=dtype))
            for _ in range(2)
        )
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """The pooling's, as in EvaByte: a clipped normal, scaled like the scores."""
        for x in (self.adaptive_mu_k, self.adaptive_phi):
            x.normal_().clamp_(-1, 1).mul_(self.head_dim**-0.5)

    def new_cache(self, batch: int, max_len: int, dtype: torch.dtype | None = None) -> EvaCache:
        """For `batch` rows of up to `max_len` tokens.

        Attention is computed in `dtype`, which by default is the layer's. Under autocast, pass
        the autocast type.
        """
        return EvaCache(
            *(batch, self.num_kv_heads, self.head_dim),
            window_size=self.window_size,
            chunk_size=self.chunk_size,
            max_len=max_len,
            dtype=dtype or self.adaptive_phi.dtype,
            device=self.adaptive_phi.device,
        )

    def forward(
        self,
        x: Tensor,
        *,
        cache: EvaCache | None = None,
        cu_seqlens: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cp_group: Group | None = None,
        cp_layout: Layout = "contiguous",
        doc_ids: Tensor | None = None,
    ) -> Tensor:
        """From `x [B, T, hidden_size]` to a tensor of the same shape.

        Args:
            cache: continue its rows, and update it in place. There are then no gradients.
            cu_seqlens: `[N + 1]` offsets of the sequences packed in a batch of 1.
            attention_mask: `[B, T]`, with 0 for padding, which is skipped and gives zeros.
            cp_group: a process group whose ranks hold equal shards of the tokens.
            cp_layout: as for `eva_attention`. Positions are those in the whole row.
            doc_ids: as for `eva_attention`. Positions then follow the row, as its windows do.
        """
        call = Call(cache, cu_seqlens, cp_group)
        with failing_together(cp_group):
            for name, value in {"doc_ids": doc_ids, "cp_group": cp_group}.items():
                if value is not None and attention_mask is not None:
                    raise ValueError(
                        f"{name} cannot be used with attention_mask; give padding the id 0 in "
                        "doc_ids"
                    )
            check_call(x, self.hidden_size, call, attention_mask)
            if cache is not None:
                self._check_cache(call, x, doc_ids)
            check_shard("x", x.shape[1], self.window_size, cu_seqlens, cp_group, cp_layout)
        if cache is not None:
            return self._decode(cache, x, attention_mask)
        attend = functools.partial(self._attend, cp_layout)
        return without_padding(attend, call, attention_mask, x, doc_ids)[0]

    def _check_cache(self, call: Call, x: Tensor, doc_ids: Tensor | None) -> None:
        cache = call.cache
        if not isinstance(cache, EvaCache):
            raise TypeError(
                f"cache must come from this layer's new_cache, got {type(cache).__name__}"
            )
        given = {"cu_seqlens": call.cu_seqlens, "cp_group": call.cp_group, "doc_ids": doc_ids}
        for name, value in given.items():
            if value is not None:
                raise ValueError(
                    f"{name} cannot be used with an EvaCache; give each sequence a row of its own, "
                    "and mark the padding with attention_mask"
                )
        sizes, own = (cache.window_size, cache.chunk_size), (self.window_size, self.chunk_size)
        if sizes != own:
            raise ValueError(f"cache must have the layer's window and chunk {own}, got {sizes}")
        check_shape("cache.positions", cache._positions, "B", [x.shape[0]])
        if cache._positions.device != x.device:
            raise ValueError(f"cache must be on {x.device} like x, got {cache._positions.device}")

    def _project(self, x: Tensor, positions: Tensor) -> list[Tensor]:
        """q, k and v as `[B, H, T, D]`. Channel i of q and k rotates with channel i + D/2."""
        q, k, v = (
            linear(x).unflatten(2, (heads, self.head_dim))
            for linear, heads in [
                (self.q_proj, self.num_heads),
                (self.k_proj, self.num_kv_heads),
                (self.v_proj, self.num_kv_heads),
            ]
        )
        pairs = torch.arange(self.head_dim // 2, device=x.device, dtype=accumulator(q.dtype))
        angles = positions[:, :, None, None] * self.rope_theta ** (pairs * (-2 / self.head_dim))
        cos, sin = angles.cos(), angles.sin()
        rotated = [
            torch.cat([a * cos - b * sin, a * sin + b * cos], 3).to(v.dtype)
            for a, b in (q.chunk(2, 3), k.chunk(2, 3))
        ]
        return [t.transpose(1, 2) for t in (*rotated, v)]

    def _attend(
        self, layout: Layout, call: Call, x: Tensor, doc_ids: Tensor | None
    ) -> list[Tensor]:
        q, k, v = self._project(x, _positions(call, x, layout))
        out = eva_attention(
            *(q, k, v, self.adaptive_mu_k, self.adaptive_phi),
            window_size=self.window_size,
            chunk_size=self.chunk_size,
            doc_ids=doc_ids,
            cu_seqlens=call.cu_seqlens,
            cp_group=call.cp_group,
            cp_layout=layout,
            backend=self.backend,
        )
        return [self.o_proj(out.transpose(1, 2).flatten(2))]

    def _decode(self, cache: EvaCache, x: Tensor, mask: Tensor | None) -> Tensor:
        earlier = (
            torch.arange(x.shape[1], device=x.device) if mask is None else (mask != 0).cumsum(1) - 1
        )
        q, k, v = self._project(x, cache._positions[:, None] + earlier)
        pooling = self.adaptive_mu_k, self.adaptive_phi
        out = eva_decode(q, k, v, *pooling, cache, attention_mask=mask, backend=self.backend)
        y: Tensor = self.o_proj(out.transpose(1, 2).flatten(2))
        return y
