"""The operator under `eva_attention`: find the documents, pool, exchange summaries, and attend."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eva_ops._context_parallel import Part, keys_and_values, share
from eva_ops._layouts import own_parts, parts_per_rank, split
from eva_ops._ops.operators import allocate_lse, allocate_pooled, allocate_saved
from eva_ops._problems import Aggregation, Pooling
from ops_common._runtime.backends import either_backend, load_backend
from ops_common._runtime.custom_op import define, define_differentiable, dense_like
from ops_common._runtime.distributed import agree, find_group
from ops_common._runtime.problems import save_problem, saved_problem, schema, take
from ops_common._runtime.varlen import for_kernels


class _Attention(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    mu: Tensor
    phi: Tensor
    doc_ids: Tensor | None
    cu_seqlens: Tensor | None
    scale: float
    window: int
    chunk: int
    group: str
    rank: int
    ranks: int
    layout: str

    @property
    def packed(self) -> bool:
        return self.doc_ids is not None or self.cu_seqlens is not None

    @property
    def summaries(self) -> int:
        """No query reads the last window's. They are left out if the host knows which that is."""
        length = self.q.shape[2]
        if not (self.group or self.packed):
            length = torch.sym_max(length - 1, 0) // self.window * self.window
        return length // self.chunk

    def parts(self) -> list["_Attention"]:
        """The same call on views of each part of the shard."""
        count = parts_per_rank(self.layout)
        q, k, v = (split(x, 2, count) for x in (self.q, self.k, self.v))
        ids = [None] * count if self.doc_ids is None else split(self.doc_ids, 1, count)
        return [self._replace(q=q[i], k=k[i], v=v[i], doc_ids=ids[i]) for i in range(count)]


class _Outputs(NamedTuple):
    """The forward's tensors. In training the operator returns them all, in this order.

    The kernels take no strides for the last three, so each part has tensors of its own.
    """

    out: Tensor
    pooled: list[Tensor]
    """The pooled keys and values. Under context parallelism: one all-gathered tensor of both."""
    lse: list[Tensor]
    doc_bounds: list[Tensor]
    saved: list[Tensor]

    def returned(self, training: bool) -> list[Tensor]:
        rest = [*self.pooled, *self.lse, *self.doc_bounds, *self.saved] if training else []
        return [self.out, *rest]

    @classmethod
    def parse(cls, p: _Attention, packed: bool, outputs: list[Tensor]) -> "_Outputs":
        (out, *rest), parts = outputs, parts_per_rank(p.layout)
        counts = 1 if p.group else 2, parts, parts if packed else 0
        pooled, lse, doc_bounds = ([rest.pop(0) for _ in range(count)] for count in counts)
        return cls(out, pooled, lse, doc_bounds, rest)

    def bounds_of(self, part: int) -> Tensor | None:
        return self.doc_bounds[part] if self.doc_bounds else None

    def saved_by(self, part: int) -> list[Tensor]:
        count = len(self.saved) // len(self.lse)
        return self.saved[part * count : (part + 1) * count]


def _allocate(backend: str, training: bool, p: _Attention) -> _Outputs:
    (batch, heads, _, key), value = p.k.shape, p.v.shape[3]
    if p.group:
        pooled = [p.k.new_empty(p.ranks * p.summaries, batch, heads, key + value)]
    else:
        pooled = allocate_pooled(p.k, p.v, p.summaries)
    x = _Outputs(dense_like(p.q, value), pooled, [], [], [])
    for part in p.parts():
        x.lse.append(allocate_lse(part.q))
        if p.packed:
            x.doc_bounds.append(p.k.new_empty(batch, part.k.shape[2], 3, dtype=torch.int32))
        if training and backend == "triton":
            x.saved.extend(allocate_saved(part.k, part.v, part.summaries))
    return x


def _aggregations(p: _Attention, x: _Outputs) -> Iterator[Aggregation]:
    """Each part's."""
    places = own_parts(p.layout, p.rank, p.ranks)
    for i, part in enumerate(p.parts()):
        pooled, earlier = x.pooled, None
        if p.group:
            earlier = places[i] * part.summaries
            pooled = keys_and_values(pooled[0].narrow(0, 0, earlier + part.summaries), p.k.shape[3])
        rows = part.q, part.k, part.v, pooled[0], pooled[1]
        yield Aggregation(*rows, None, None, x.bounds_of(i), p.scale, p.window, p.chunk, earlier)


@either_backend
def _forward(backend: str, training: bool, *args: Any) -> list[Tensor]:
    p = _Attention(*args)
    module, x = load_backend("eva_ops", backend, p.q), _allocate(backend, training, p)
    if 0 in p.q.shape:
        return x.returned(training)
    parts, settings = p.parts(), (p.scale, p.window, p.chunk)
    own = allocate_pooled(p.k, p.v, p.summaries) if p.group else x.pooled
    own_k, own_v, out = (split(t, 2, len(parts)) for t in (*own, x.out))
    for i, part in enumerate(parts):
        doc_bounds, saved = x.bounds_of(i), x.saved_by(i)
        if doc_bounds is not None:
            module.find_documents(doc_bounds, part.doc_ids, p.cu_seqlens, bool(p.group))
        # With no summaries, the Triton backend still compiles its kernel for longer rows.
        if backend == "triton" or part.summaries:
            pooling = Pooling(part.k, part.v, p.mu, p.phi, None, doc_bounds, *settings)
            module.pool([own_k[i], own_v[i], *saved], pooling, part.summaries, bool(saved))
    if p.group:
        share(p.group, p.layout, own, x.pooled[0], p.doc_ids, x.doc_bounds)
    for i, a in enumerate(_aggregations(p, x)):
        module.aggregate([out[i], x.lse[i]], a)
    return x.returned(training)


def _run(backend: str, training: bool, *args: Any) -> list[Tensor]:
    p = _Attention(*args)
    if p.group:
        sizes = {"kv_heads": p.v.shape[1], "value_size": p.v.shape[3]}
        settings = {"scale": p.scale, "window_size": p.window, "chunk_size": p.chunk}
        call = {"op": "eva_attention", "q": p.q, "doc_ids": p.doc_ids, **settings}
        call |= {"cp_layout": p.layout, "backend": backend, "requires_grad": training}
        agree(find_group(p.group), p.q.device, **call, **sizes)
    if p.cu_seqlens is not None and p.cu_seqlens.is_cpu:
        p = p._replace(cu_seqlens=for_kernels(p.cu_seqlens, p.q.shape[2], p.q.device))
    return _forward(backend, training, *p)


def _fake(backend: str, training: bool, *args: Any) -> list[Tensor]:
    return _allocate(backend, training, _Attention(*args)).returned(training)


def _allocate_grads(backend: str, *args: Any) -> list[Tensor]:
    """dq, dk, dv, dμ and dφ."""
    p = take(_Attention, args)
    return [*map(dense_like, (p.q, p.k, p.v)), *(x.new_empty(x.shape) for x in (p.mu, p.phi))]


@either_backend
def _run_backward(backend: str, *args: Any) -> list[Tensor]:
    *problem, packed, outputs, d_out = args
    p = _Attention(*problem)
    module, grads = load_backend("eva_ops", backend, p.q), _allocate_grads(backend, *p)
    if 0 in p.q.shape:
        return [grad.zero_() for grad in grads]
    x = _Outputs.parse(p, packed, outputs)
    out, d_outs, dq, dk, dv = (split(t, 2, len(x.lse)) for t in (x.out, d_out, *grads[:3]))
    parts = [
        Part(a, out[i], x.lse[i], d_outs[i], x.saved_by(i), dq[i], dk[i], dv[i])
        for i, a in enumerate(_aggregations(p, x))
    ]
    module.attention_backward(grads[3:], parts, p.mu, p.phi, p.group, p.layout)
    return grads


_backward = define(
    "eva_attention_backward",
    f"str backend, {schema(_Attention)}, bool packed, Tensor[] outputs, Tensor d_out",
    _run_backward,
    _allocate_grads,
)


def _save(ctx: Any, outputs: list[Tensor], *args: Any) -> list[Tensor]:
    p = _Attention(*args)
    # The backward reads only `doc_bounds`, so the caller may overwrite these two before it.
    save_problem(ctx, p._replace(doc_ids=None, cu_seqlens=None), *outputs)
    ctx.packed = p.packed
    return outputs[:1]


def _gradients(ctx: Any, d_out: Tensor) -> list[Tensor]:
    p, outputs = saved_problem(ctx)
    return _backward(ctx.backend, *p, ctx.packed, outputs, d_out)


attention = define_differentiable(
    "eva_attention", schema(_Attention), _run, _fake, _save, _gradients
)
