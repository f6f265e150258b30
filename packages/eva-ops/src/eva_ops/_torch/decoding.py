"""`eva_decode` in PyTorch. Tokens are counted from a row's first real one in this call."""

import torch
from torch import Tensor

from eva_ops._problems import Decoding, Pooling
from eva_ops._torch import pooling
from eva_ops._torch.attention import block_size
from ops_common._runtime.dtypes import accumulator
from ops_common._runtime.sizes import cdiv


def take(x: Tensor, index: Tensor) -> Tensor:
    """Each batch row's own tokens, from `[B, H, T, D]` and `[B, m]`."""
    return x[torch.arange(len(x), device=x.device)[:, None], :, index].transpose(1, 2)


def _put(x: Tensor, index: Tensor, rows: Tensor) -> None:
    batch = torch.arange(len(x), device=x.device)[:, None]
    x[batch, :, index] = rows.transpose(1, 2).to(x.dtype)


def summarise(p: Decoding, start: Tensor, count: Tensor) -> None:
    """Pool the chunks that these tokens complete."""
    length, wide = p.k.shape[2], accumulator(p.k.dtype)
    chunks = cdiv(length, p.chunk)
    position = start // p.chunk * p.chunk + torch.arange(chunks * p.chunk, device=start.device)
    token, cached = position - start, p.window - 1 - position[:, : p.chunk] % p.window
    k, v = (take(x, token.clamp(0, length - 1)) for x in (p.k, p.v))
    for x, stored in (k, p.keys), (v, p.values):
        opening = x[:, :, : p.chunk]
        earlier = (token[:, : p.chunk] < 0)[:, None, :, None]
        opening.copy_(torch.where(earlier, take(stored, cached), opening))
    problem = Pooling(k, v, p.mu.to(wide), p.phi.to(wide), None, None, p.scale, p.window, p.chunk)
    index = position[:, :: p.chunk] // p.chunk
    complete = (index + 1) * p.chunk <= start + count
    row = p.window + torch.where(complete, index, p.summaries).clamp(max=p.summaries)
    for stored, pooled in zip((p.keys, p.values), pooling.forward(problem, chunks), strict=True):
        _put(stored, row, pooled)


def _attend(p: Decoding, start: Tensor, count: Tensor, queries: slice) -> Tensor:
    device, wide = start.device, accumulator(p.q.dtype)
    query = torch.arange(queries.start, queries.stop, device=device)
    opened = (start + query) // p.window * p.window
    low = p.window - torch.where(opened <= start, start - opened, 0)
    high = p.window + opened // p.chunk
    # On a GPU, asking which rows are in use would make the host wait.
    rows = slice(int(low.min()), int(high.max())) if start.is_cpu else slice(None)
    tokens = slice(max(queries.start + 1 - p.window, 0), queries.stop)
    row, token = torch.arange(p.keys.shape[2], device=device)[rows], tokens.start
    token = token + torch.arange(tokens.stop - tokens.start, device=device)
    cached = (row >= low[..., None]) & (row < high[..., None])
    new = (token >= (opened - start)[..., None]) & (token <= query[:, None])
    seen = torch.cat([cached, new], 2) & (query < count)[..., None]

    k, v = (
        torch.cat([stored[:, :, rows], x[:, :, tokens]], 2).to(wide)
        for stored, x in ((p.keys, p.k), (p.values, p.v))
    )
    # Padding, and what an earlier sequence left in the cache, may be NaN.
    v.masked_fill_(~seen.any(1)[:, None, :, None], 0)
    q = (p.q[:, :, queries].to(wide) * p.scale).reshape(*k.shape[:2], -1, k.shape[3])
    scores = (q @ k.mT).unflatten(2, (-1, len(query)))
    hidden = ~seen[:, None, None]
    weights = scores.masked_fill_(hidden, -torch.inf).softmax(4).flatten(2, 3)
    out = (weights @ v).view(*p.q.shape[:2], len(query), -1)
    return out.masked_fill_((query >= count)[:, None, :, None], 0)


def append(p: Decoding, start: Tensor, count: Tensor) -> None:
    """Keep the tokens of each row's last window."""
    length, end = p.k.shape[2], start + count
    token = count - 1 - torch.arange(min(length, p.window), device=start.device)
    kept = (token >= 0) & (start + token >= end // p.window * p.window)
    row = torch.where(kept, p.window - 1 - (start + token) % p.window, p.window + p.summaries)
    for stored, x in (p.keys, p.k), (p.values, p.v):
        _put(stored, row, take(x, token.clamp(min=0)))
    p.positions.copy_(end[:, 0])


def decode(out: Tensor, p: Decoding) -> None:
    length, start = p.q.shape[2], p.positions[:, None].long()
    count = torch.full_like(start, length) if p.counts is None else p.counts[:, None].long()
    fits = start + count <= p.max_len
    count = count * fits
    p = p._replace(keys=p.keys[..., : p.k.shape[3]], values=p.values[..., : p.v.shape[3]])
    if p.order is not None:
        p = p._replace(q=take(p.q, p.order), k=take(p.k, p.order), v=take(p.v, p.order))

    summarise(p, start, count)
    size = block_size(start)
    for first in range(0, length, size):
        queries = slice(first, min(first + size, length))
        if p.order is None:
            out[:, :, queries] = _attend(p, start, count, queries)
        else:
            _put(out, p.order[:, queries], _attend(p, start, count, queries))
    out.masked_fill_(~fits[..., None, None], torch.nan)
    append(p, start, count)
