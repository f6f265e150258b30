"""Calls without a cache.

The model calls its pooling and then its attention by names that are bound in its modules, and those
names are what we replace. It hands its masks to the two calls unread, and the first call's results
to the second. So a `_Fused` in place of the masks turns the pair into one `eva_attention`: the
first call only passes `mu` and `phi` along. No state is kept between the two.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from eva_ops._ops.agg import eva_agg
from eva_ops._ops.attention import eva_attention
from eva_ops._ops.prep_kv import eva_prep_kv
from ops_common._runtime.backends import Backend
from ops_common._runtime.checks import IDS, check_shape, check_type


@dataclass(frozen=True)
class _Fused:
    doc_ids: Tensor | None


def pool(
    k: Tensor,
    v: Tensor,
    mu: Tensor,
    phi: Tensor,
    mask: Tensor | _Fused | None,
    scale: float,
    chunk: int,
    *,
    backend: Backend,
) -> tuple[Tensor, Tensor]:
    if isinstance(mask, _Fused):
        return mu, phi
    return eva_prep_kv(k, v, mu, phi, mask, scale, chunk, backend=backend)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rfa_k: Any,
    rfa_v: Any,
    window_mask: Tensor | _Fused | None,
    chunk_mask: Any,
    scale: float,
    window: int,
    per_window: int,
    *,
    backend: Backend,
) -> Tensor:
    inputs = q, k, v, rfa_k, rfa_v
    if not isinstance(window_mask, _Fused):
        return eva_agg(*inputs, window_mask, chunk_mask, scale, window, per_window, backend=backend)
    return eva_attention(
        *inputs,
        window_size=window,
        chunk_size=window // per_window,
        scale=scale,
        doc_ids=window_mask.doc_ids,
        backend=backend,
    )


def fused(mask: Any, hidden_states: Tensor) -> Any:
    """What a layer takes as its three masks. Dense ones stay as they are."""
    if isinstance(mask, tuple):
        return mask
    if mask is not None:
        check_type("attention_mask", mask, IDS, hidden_states.device)
        check_shape("attention_mask", mask, "B, T", [*hidden_states.shape[:2]])
    return (_Fused(mask),) * 3


def find_restarts(positions: Tensor, mask: Tensor | None) -> Tensor:
    """Where a real token's position does not rise from that of the real token beside it."""
    restarts = positions.diff() <= 0
    if mask is not None:
        restarts = restarts & (mask[:, 1:] != 0) & (mask[:, :-1] != 0)
    return nn.functional.pad(restarts, (1, 0))


def doc_ids(positions: Tensor, mask: Tensor | None, batch: int) -> Tensor:
    """`mask`, with the documents that the positions mark in each row where it marks none."""
    if mask is None:
        return (find_restarts(positions, None).cumsum(1) + 1).expand(batch, -1)
    check_type("attention_mask", mask, IDS)
    check_shape("attention_mask", mask, "B, T", [batch, positions.shape[1]])
    ids = mask.long()
    numbered = (find_restarts(positions, ids).cumsum(1) + 1) * ids
    return torch.where((ids > 1).any(1, keepdim=True), ids, numbered)
