"""The ops by their definitions, one query or chunk at a time, sharing no code with the backends.

They are slow, check nothing, and are meant to be called in float64.
"""

import itertools
from typing import Any

import torch
from torch import Tensor


def _summary(k: Tensor, v: Tensor, mu: Tensor, phi: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Pool `[H, n, D]` tokens into `[H, 1, D]`. No tokens give zeros."""
    mu, phi = (x.reshape(k.shape[0], k.shape[2], 1) for x in (mu, phi))
    alpha = (k @ mu).softmax(1)
    omega = (scale * (k @ phi - k.square().sum(2, keepdim=True) / 2)).softmax(1)
    return alpha.mT @ k, omega.mT @ v


def _attend(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """One query `[H, D]` over `[Hkv, n, D]` keys. No keys give zeros."""
    group = len(q) // max(len(k), 1)
    weights = (scale * q.unflatten(0, (len(k), group)) @ k.mT).softmax(2)
    return (weights @ v).flatten(0, 1)


def _stack(rows: list[list[Tensor]], empty: Tensor) -> Tensor:
    """`[B, H, n, D]` from a list for each batch row of `[H, D]`; `empty` has that shape."""
    return torch.stack([torch.stack(row, 1) for row in rows]) if empty.numel() else empty


def eva_prep_kv(
    k: Tensor,
    v: Tensor,
    param_mu: Tensor,
    param_phi: Tensor,
    mask: Tensor | None = None,
    softmax_scale: float | None = None,
    chunksize: int = 16,
) -> tuple[Tensor, Tensor]:
    batch, _, length, width = k.shape
    scale = width**-0.5 if softmax_scale is None else softmax_scale
    hidden = [[False] * length] if mask is None else mask[:, 0, :, 0].tolist()
    keys: list[list[Tensor]] = [[] for _ in range(batch)]
    values: list[list[Tensor]] = [[] for _ in range(batch)]
    for b, start in itertools.product(range(batch), range(0, length, chunksize)):
        chunk = range(start, min(start + chunksize, length))
        seen = [j for j in chunk if not hidden[b % len(hidden)][j]]
        key, value = _summary(k[b][:, seen], v[b][:, seen], param_mu, param_phi, scale)
        keys[b].append(key[:, 0])
        values[b].append(value[:, 0])
    return _stack(keys, k[:, :, ::chunksize]), _stack(values, v[:, :, ::chunksize])


def eva_agg(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rfa_k: Tensor | None,
    rfa_v: Tensor | None,
    window_mask: Tensor | None = None,
    chunk_mask: Tensor | None = None,
    softmax_scale: float | None = None,
    window_size: int = 2048,
    chunks_per_window: int = 128,
) -> Tensor:
    batch, heads, length, width = q.shape
    scale = width**-0.5 if softmax_scale is None else softmax_scale
    if rfa_k is None or rfa_v is None:
        rfa_k, rfa_v = k[:, :, :0], v[:, :, :0]
    rows: list[list[Tensor]] = [[] for _ in range(batch)]
    for b, i in itertools.product(range(batch), range(length)):
        tokens = list(range(i - i % window_size, i + 1))
        chunks = list(range(min(i // window_size * chunks_per_window, rfa_k.shape[2])))
        if window_mask is not None:
            hidden = window_mask[b % len(window_mask), 0, i].tolist()
            tokens = [j for j in tokens if not hidden[j % window_size]]
        if chunk_mask is not None:
            hidden = chunk_mask[b % len(chunk_mask), 0, i].tolist()
            chunks = [c for c in chunks if not hidden[c]]
        keys = torch.cat([k[b][:, tokens], rfa_k[b][:, chunks]], 1)
        values = torch.cat([v[b][:, tokens], rfa_v[b][:, chunks]], 1)
        rows[b].append(_attend(q[b, :, i], keys, values, scale))
    return _stack(rows, v.new_zeros(batch, heads, length, v.shape[3]))


def eva_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mu: Tensor,
    phi: Tensor,
    *,
    window_size: int,
    chunk_size: int,
    scale: float | None = None,
    doc_ids: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    batch, heads, length, width = q.shape
    scale = width**-0.5 if scale is None else scale
    zeros = v.new_zeros(batch, heads, length, v.shape[3])
    if cu_seqlens is not None:
        offsets = cu_seqlens.tolist()
        alone = [
            eva_attention(
                q[:, :, a:b], k[:, :, a:b], v[:, :, a:b], mu, phi,
                window_size=window_size, chunk_size=chunk_size, scale=scale,
            )
            for a, b in itertools.pairwise(offsets)
        ]  # fmt: skip
        return torch.cat([*alone, zeros[:, :, offsets[-1] :]], 2)

    ids = [[1] * length] * batch if doc_ids is None else doc_ids.tolist()
    rows: list[list[Tensor]] = [[] for _ in range(batch)]
    for b, i in itertools.product(range(batch), range(length)):
        if i == 0 or ids[b][i] != ids[b][i - 1]:
            start, pooled_k, pooled_v = i, k[b, :, :0], v[b, :, :0]
        elif i % window_size == 0:
            # A window has ended inside this document. Pool the chunks that end in the document.
            for end in range(i - window_size + chunk_size, i + 1, chunk_size):
                if end > start:
                    own = slice(max(end - chunk_size, start), end)
                    key, value = _summary(k[b, :, own], v[b, :, own], mu, phi, scale)
                    pooled_k = torch.cat([pooled_k, key], 1)
                    pooled_v = torch.cat([pooled_v, value], 1)
        local = slice(max(i - i % window_size, start), i + 1)
        keys = torch.cat([k[b, :, local], pooled_k], 1)
        values = torch.cat([v[b, :, local], pooled_v], 1)
        rows[b].append(_attend(q[b, :, i], keys, values, scale) if ids[b][i] else zeros[b, :, i])
    return _stack(rows, zeros)


def eva_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mu: Tensor,
    phi: Tensor,
    cache: Any,
    *,
    scale: float | None = None,
    attention_mask: Tensor | None = None,
    parents: Tensor | None = None,
) -> Tensor:
    """All the tokens since the cache was empty, in one call. Only its sizes are read."""

    def alone(b: int, tokens: list[int]) -> Tensor:
        return eva_attention(
            q[b : b + 1, :, tokens], k[b : b + 1, :, tokens], v[b : b + 1, :, tokens], mu, phi,
            window_size=cache.window_size, chunk_size=cache.chunk_size, scale=scale,
        )[0]  # fmt: skip

    out = v.new_zeros(*q.shape[:3], v.shape[3])
    for b in range(len(q)):
        real = [t for t in range(q.shape[2]) if attention_mask is None or attention_mask[b, t]]
        if parents is None:
            out[b][:, real] = alone(b, real)
            continue
        paths: dict[int, list[int]] = {-1: []}
        for t in real:
            paths[t] = [*paths[int(parents[b, t])], t]
            if len(paths[t]) <= min(cache.window_size, cache.max_len):
                out[b, :, t] = alone(b, paths[t])[:, -1]
    return out
