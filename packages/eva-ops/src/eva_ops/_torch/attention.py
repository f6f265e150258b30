"""Attention in PyTorch, one block of queries at a time and all heads at once.

The backward recomputes each block's weights, so memory stays linear in the length.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from eva_ops._problems import Aggregation
from ops_common._runtime.dtypes import accumulator


def block_size(x: Tensor) -> int:
    """The queries to take at a time on `x`'s device.

    Small blocks skip more of the causal triangle and stay in a CPU's cache. A GPU wants few
    launches.
    """
    return 128 if x.is_cpu else 512


class _Block:
    """Some queries, with every summary and token that one of them may see."""

    def __init__(self, a: Aggregation, queries: slice, tokens: slice, summaries: slice) -> None:
        self._a, self.queries, self.tokens = a, queries, tokens
        self.summaries = slice(summaries.start, min(summaries.stop, a.pooled_k.shape[2]))
        self.q = self.rows(a.q)
        self.k, self.v = (
            torch.cat([pooled[:, :, self.summaries], x[:, :, self.tokens]], 2).to(self.q.dtype)
            for pooled, x in ((a.pooled_k, a.k), (a.pooled_v, a.v))
        )
        self._hidden = self._find_hidden()[:, None, None]

    def rows(self, x: Tensor) -> Tensor:
        """This block of a per-query tensor, as `[B, Hkv, group · queries, D]`."""
        x = x[:, :, self.queries].to(accumulator(x.dtype))
        return x.reshape(x.shape[0], self._a.k.shape[1], -1, x.shape[3])

    def write(self, x: Tensor, rows: Tensor) -> None:
        x[:, :, self.queries] = rows.view(*x.shape[:2], -1, x.shape[3])

    def hide(self, x: Tensor, value: float) -> Tensor:
        """Overwrite the entries of a `[B, Hkv, group · queries, keys]` tensor that are not seen."""
        x.unflatten(2, (-1, self._hidden.shape[3])).masked_fill_(self._hidden, value)
        return x

    def scores(self) -> Tensor:
        return (self.q * self._a.scale) @ self.k.mT

    def _find_hidden(self) -> Tensor:
        a = self._a
        query, token, summary = (
            torch.arange(span.start, span.stop, device=a.q.device)
            for span in (self.queries, self.tokens, self.summaries)
        )
        query, summary = query[None, :, None], summary - (a.earlier or 0)
        tokens = token > query
        summaries = tokens.new_zeros(1, query.shape[1], len(summary))
        if a.doc_bounds is not None:
            start, _, origin = a.doc_bounds[:, self.queries, None].unbind(3)
            first = torch.maximum(query - (query - origin) % a.window, start)
            tokens = tokens | (token < first) | (origin < 0)
            summaries = (summary < start // a.chunk) | (summary >= first // a.chunk) | (origin < 0)
        if a.window_mask is not None:
            tokens = tokens | a.window_mask[:, 0, self.queries, : len(token)]
        if a.chunk_mask is not None:
            summaries = a.chunk_mask[:, 0, self.queries, self.summaries]
        batch = max(len(tokens), len(summaries))
        return torch.cat([x.expand(batch, -1, -1) for x in (summaries, tokens)], 2)


def _blocks(a: Aggregation) -> Iterator[_Block]:
    length, earlier = a.q.shape[2], a.earlier or 0
    size = block_size(a.q)
    if a.doc_bounds is not None:
        for start in range(0, length, size):
            stop = min(start + size, length)
            # On a GPU, asking where the documents start would make the host wait.
            earliest = (
                int(a.doc_bounds[:, start, 0].min()) if a.doc_bounds.is_cpu else -earlier * a.chunk
            )
            tokens = slice(max(start + 1 - a.window, earliest, 0), stop)
            summaries = slice(earlier + earliest // a.chunk, earlier + stop // a.chunk)
            yield _Block(a, slice(start, stop), tokens, summaries)
        return
    for first in range(0, length, a.window):
        window_stop = min(first + a.window, length)
        for start in range(first, window_stop, size):
            stop = min(start + size, window_stop)
            summaries = slice(0, earlier + first // a.chunk)
            yield _Block(a, slice(start, stop), slice(first, stop), summaries)


def forward(a: Aggregation) -> tuple[Tensor, Tensor]:
    """The output, and each query's log normaliser (0 if it sees nothing)."""
    out = a.q.new_empty(*a.q.shape[:3], a.v.shape[3])
    lse = a.q.new_empty(*a.q.shape[:3], 1, dtype=accumulator(a.q.dtype))
    for block in _blocks(a):
        scores = block.hide(block.scores(), -torch.inf)
        peak = scores.amax(3, keepdim=True).nan_to_num(torch.nan, torch.inf, neginf=0.0)
        weights = scores.sub_(peak).exp_()
        # The largest weight is 1, unless there is none.
        total = weights.sum(3, keepdim=True).clamp(min=1)
        block.write(out, weights @ block.v / total)
        block.write(lse, peak + total.log())
    return out, lse[..., 0]


def backward(a: Aggregation, out: Tensor, lse: Tensor, d_out: Tensor) -> list[Tensor]:
    """The gradients of q, k, v and the pooled k and v, in the accumulator's type."""
    dq, dk, dv, d_pooled_k, d_pooled_v = grads = [
        lse.new_zeros(x.shape) for x in (a.q, a.k, a.v, a.pooled_k, a.pooled_v)
    ]
    for block in _blocks(a):
        do = block.rows(d_out)
        p = block.hide(block.scores().sub_(block.rows(lse[..., None])).exp_(), 0)
        delta = (do * block.rows(out)).sum(3, keepdim=True)
        ds = block.hide((do @ block.v.mT).sub_(delta).mul_(p), 0)
        block.write(dq, ds @ block.k * a.scale)
        pooled = block.summaries.stop - block.summaries.start
        for d_pooled, d_tokens, grad in (
            (d_pooled_k, dk, ds.mT @ block.q * a.scale),
            (d_pooled_v, dv, p.mT @ do),
        ):
            d_pooled[:, :, block.summaries] += grad[:, :, :pooled]
            d_tokens[:, :, block.tokens] += grad[:, :, pooled:]
    return grads
