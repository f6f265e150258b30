"""Draft trees in PyTorch. `_kernels.drafts` describes the two calls."""

import torch
from torch import Tensor

from eva_ops._problems import UNUSED, Decoding, Drafts, Tree
from eva_ops._torch.decoding import append, summarise, take
from ops_common._runtime.dtypes import accumulator

# The cache's rows that are cast and masked at a time.
_BLOCK = 256


def bad_parents(tree: Tree) -> Tensor:
    """Bool `[B, n]`: the real nodes whose parent is neither −1 nor an earlier real node."""
    parents = tree.parents.long()
    node = torch.arange(parents.shape[1], device=parents.device)
    bad = (parents < -1) | (parents >= node)
    if tree.real is None:
        return bad
    orphan = (parents >= 0) & ~tree.real.gather(1, parents.clamp(min=0).minimum(node))
    return (bad | orphan) & tree.real


def bad_steps(nodes: Tensor, positions: Tensor, drafts: Drafts) -> Tensor:
    """Bool `[B, m]`: the entries that are neither padding nor a child of the entry before."""
    nodes, (scored_at, size) = nodes.long(), drafts.scored.split(1, 1)
    known = (nodes >= 0) & (nodes < size) & (scored_at == positions[:, None])
    parents = drafts.parents.gather(1, nodes * known)
    before = torch.nn.functional.pad(nodes[:, :-1], (1, 0), value=-1)
    first = torch.arange(nodes.shape[1], device=nodes.device) == 0
    follows = known & (parents == before) & (parents != UNUSED) & (first | (before >= 0))
    return ~follows & (nodes != -1)


def _ancestors(parents: Tensor) -> Tensor:
    """Bool `[B, n, n]`, where a node marks itself and its ancestors. A pass doubles the reach."""
    batch, length = parents.shape
    node = torch.arange(length, device=parents.device)
    marks = (node[:, None] == node).expand(batch, -1, -1)
    above = torch.where((parents >= 0) & (parents < node), parents, node)
    for _ in range(length.bit_length()):
        marks = marks | marks.take_along_dim(above[:, :, None], 1)
        above = above.gather(1, above)
    return marks


def _keep(p: Decoding, drafts: Drafts) -> tuple[Tensor, Tensor]:
    """Move a value's NaN or inf to its key. A weight of 0 would not hide it from other branches."""
    finite = p.v.isfinite()
    k, v = p.k.where(finite.all(3, keepdim=True), torch.nan), p.v.where(finite, 0)
    for kept, x in zip(drafts[:4], (k, v, p.mu, p.phi), strict=True):
        kept[:, :, : x.shape[2], : x.shape[3]] = x
    return k, v


def _attend(p: Decoding, ancestors: Tensor) -> Tensor:
    position, wide = p.positions[:, None].long(), accumulator(p.q.dtype)
    low, high = p.window - position % p.window, position // p.window * p.window // p.chunk
    high = (p.window + high).clamp(max=p.keys.shape[2])
    # On a GPU, asking which rows are in use would make the host wait.
    first, last = (int(low.min()), int(high.max())) if low.is_cpu else (0, p.keys.shape[2])
    blocks = [slice(start, min(start + _BLOCK, last)) for start in range(first, last, _BLOCK)]
    row = torch.arange(p.keys.shape[2], device=position.device)
    hidden = ((row < low) | (row >= high))[:, None, None]

    q = (p.q.to(wide) * p.scale).reshape(*p.k.shape[:2], -1, p.k.shape[3])
    unrelated = ~ancestors.repeat(1, p.q.shape[1] // p.k.shape[1], 1)[:, None]
    scores = [(q @ p.k.to(wide).mT).masked_fill_(unrelated, -torch.inf)]
    for rows in blocks:
        k = p.keys[:, :, rows, : p.k.shape[3]].to(wide)
        scores.append((q @ k.mT).masked_fill_(hidden[..., rows], -torch.inf))
    own, *cached = torch.cat(scores, 3).softmax(3).split([x.shape[3] for x in scores], 3)
    out = own @ p.v.to(wide)
    for rows, weights in zip(blocks, cached, strict=True):
        # What an earlier sequence left in the cache may be NaN.
        v = p.values[:, :, rows, : p.v.shape[3]].masked_fill(hidden[..., rows].mT, 0)
        out += weights @ v.to(wide)
    return out.view(*p.q.shape[:3], -1)


def score(out: Tensor, p: Decoding, tree: Tree, drafts: Drafts) -> None:
    length, ancestors = p.q.shape[2], _ancestors(tree.parents.long())
    room = torch.minimum(p.window - p.positions % p.window, p.max_len - p.positions)
    used, faulty = ancestors.sum(2) <= room[:, None], bad_parents(tree).any(1)
    if tree.real is not None:
        used &= tree.real
    drafts.parents[:, :length] = tree.parents.where(used, UNUSED)
    drafts.scored[:, 0] = p.positions.masked_fill(faulty, -1)
    drafts.scored[:, 1].fill_(length)

    k, v = _keep(p, drafts)
    out.copy_(_attend(p._replace(k=k, v=v), ancestors))
    out.masked_fill_(~used[:, None, :, None], 0).masked_fill_(faulty.view(-1, 1, 1, 1), torch.nan)


def accept(counts: Tensor, p: Decoding, nodes: Tensor, drafts: Drafts) -> None:
    counts.copy_((nodes >= 0).sum(1) * ~bad_steps(nodes, p.positions, drafts).any(1))
    order = nodes.long().clamp(0, p.k.shape[2] - 1)
    p = p._replace(k=take(p.k, order), v=take(p.v, order))
    start, count = p.positions[:, None].long(), counts[:, None].long()
    summarise(p, start, count)
    append(p, start, count)
