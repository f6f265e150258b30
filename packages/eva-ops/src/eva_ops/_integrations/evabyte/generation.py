"""Calls with a cache, which in `eval()` mode is all of them, through `eva_decode`.

The backbone's method that would make its dense masks gives the layers a padding mask instead.
"""

from typing import Any

import torch
from torch import Tensor

from eva_ops._integrations.evabyte.cache import adopted
from eva_ops._ops.attention import eva_attention
from eva_ops._ops.decode import eva_decode
from ops_common._integrations.patch import Method
from ops_common._runtime.backends import Backend
from ops_common._runtime.dispatch import needs_gradient

PACKED = (
    "attention_mask or position_ids marks packed documents, which EvaByte takes only after "
    "model.train() and with use_cache=False; for a validation loss, do that under torch.no_grad()"
)


def real_bytes(mask: Any, rows: Tensor) -> Tensor | None:
    """Bool `[B, n]` for the call's own bytes, or None if none is padding.

    The host waits here once, which spares every layer the work for a mask.
    """
    if mask is None:
        return None
    if isinstance(mask, tuple):
        raise ValueError(PACKED)
    if not isinstance(mask, Tensor):
        raise TypeError(f"attention_mask must be a tensor, got {type(mask).__name__}")
    batch, length = rows.shape[:2]
    if mask.dim() != 2 or len(mask) not in (1, batch) or mask.shape[1] < length:
        raise ValueError(
            f"attention_mask must have shape [{batch}, {length}], after any columns for the "
            f"cached bytes, got {list(mask.shape)}"
        )
    mask = mask[:, mask.shape[1] - length :]
    real = mask == 1
    if real.all():
        return None
    if (real != (mask != 0)).any():
        raise ValueError(f"{PACKED}. Otherwise the mask must hold only 0 and 1")
    return real.to(rows.device).expand(batch, -1)


def padding_mask(self: Any, mask: Any, input_ids: Tensor, use_cache: bool, cache: Any) -> Any:
    real = real_bytes(mask, input_ids)
    adopted(cache)
    return real


def default_positions(rows: Tensor, real: Tensor | None, cache: Any) -> Tensor:
    """Each row counts its real bytes, as it would alone."""
    if real is None:
        real = torch.ones(rows.shape[:2], dtype=torch.bool, device=rows.device)
    positions = real.cumsum(1) - 1
    if cache is not None and cache.get_seq_length() > 0:
        earlier = adopted(cache).eva_caches[0].positions
        if len(earlier) != len(rows):
            raise ValueError(
                f"past_key_values must have input_ids' {len(rows)} rows, got {len(earlier)}"
            )
        positions += earlier.to(rows.device)[:, None]
    return positions.clamp(min=0)


def refuse_right_padding(mask: Any) -> None:
    if mask is not None and not mask[..., -1:].all():
        raise ValueError(
            "attention_mask ends in padding, so a row's next byte would be predicted from the "
            "padding. To generate, pad prompts on the left"
        )


def guard_prompts(original: Method) -> Method:
    """Wrap the method that makes the inputs of each of `generate`'s steps."""

    def prepare(self: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = original(self, *args, **kwargs)
        if inputs.get("past_key_values") is None:
            refuse_right_padding(inputs.get("attention_mask"))
        return inputs

    return prepare


def _with_gradients(inputs: list[Tensor], real: Tensor | None, **options: Any) -> Tensor:
    """What `eva_decode` gives on an empty cache. Padding moves to the end, where none sees it."""
    if real is None:
        return eva_attention(*inputs, **options)
    order = real.logical_not().byte().argsort(dim=1, stable=True)[:, None, :, None]
    out = eva_attention(*(x.take_along_dim(order, 2) for x in inputs[:3]), *inputs[3:], **options)
    return out.take_along_dim(order.argsort(2), 2).where(real[:, None, :, None], 0)


def cached_forward(rotate: Method, backend: Backend, *, tree: bool) -> Method:
    """An attention layer's forward. Its mask is `real_bytes`, or with `tree` the parents."""

    def forward(
        self: Any,
        hidden_states: Tensor,
        *,
        attention_mask: Tensor | None,
        position_ids: Tensor,
        past_key_value: Any,
        cos: Tensor,
        sin: Tensor,
        **unused: Any,
    ) -> tuple[Tensor, None, Any]:
        past, (batch, length, _) = adopted(past_key_value), hidden_states.shape
        q, k, v = (
            linear(hidden_states).view(batch, length, self.num_heads, -1).transpose(1, 2)
            for linear in (self.q_proj, self.k_proj, self.v_proj)
        )
        inputs = [*rotate(q, k, cos, sin, position_ids), v, self.adaptive_mu_k, self.adaptive_phi]
        options = {"scale": self.head_dim_scaling, "backend": backend}
        # A tree stays within the window of its root.
        cache = past.with_space(self, v, 1 if tree else length)
        q, k, v, mu, phi = inputs
        if tree:
            out = eva_decode(q, k, v, mu, phi, cache, parents=attention_mask, **options)
        else:
            out = eva_decode(q, k, v, mu, phi, cache, attention_mask=attention_mask, **options)
            if needs_gradient(inputs) and past.get_seq_length(self.layer_idx) == 0:
                sizes = {"window_size": self.window_size, "chunk_size": self.chunk_size}
                out = _with_gradients(inputs, attention_mask, **sizes, **options)
            past.advance(self.layer_idx, length)
        return self.o_proj(out.transpose(1, 2).flatten(2)), None, past

    return forward
