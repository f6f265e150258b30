"""The operator under `eva_attention`: find the documents, pool, exchange summaries, and attend."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from eva_ops._context_parallel import keys_and_values, share
from eva_ops._ops.operators import allocate_attended, allocate_pooled, allocate_saved
from eva_ops._problems import Aggregation, Pooling
from ops_common._runtime.backends import either_backend, filled_by, load_backend
from ops_common._runtime.custom_op import define, define_differentiable, dense_like
from ops_common._runtime.distributed import agree, find_group
from ops_common._runtime.problems import save_problem, saved_problem, schema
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


class _Outputs(NamedTuple):
    """The forward's tensors. In training the operator returns them all, in this order."""

    out: Tensor
    lse: Tensor
    pooled: list[Tensor]
    """The pooled keys and values. Under context parallelism: one all-gathered tensor of both."""
    doc_bounds: Tensor | None
    saved: list[Tensor]

    def returned(self, training: bool) -> list[Tensor]:
        doc_bounds = [] if self.doc_bounds is None else [self.doc_bounds]
        return (
            [self.out, self.lse, *self.pooled, *doc_bounds, *self.saved] if training else [self.out]
        )

    @classmethod
    def parse(cls, p: _Attention, outputs: list[Tensor]) -> "_Outputs":
        out, lse, *rest = outputs
        pooled = [rest.pop(0) for _ in range(1 if p.group else 2)]
        return cls(out, lse, pooled, rest.pop(0) if p.packed else None, rest)


def _allocate(backend: str, training: bool, p: _Attention) -> _Outputs:
    (batch, heads, length, key), summaries = p.k.shape, p.summaries
    out, lse = allocate_attended(p.q, p.v)
    if p.group:
        pooled = [p.k.new_empty(p.ranks * summaries, batch, heads, key + p.v.shape[3])]
    else:
        pooled = allocate_pooled(p.k, p.v, summaries)
    doc_bounds = p.k.new_empty(batch, length, 3, dtype=torch.int32) if p.packed else None
    saved = allocate_saved(p.k, p.v, summaries) if training and backend == "triton" else []
    return _Outputs(out, lse, pooled, doc_bounds, saved)


def _aggregation(p: _Attention, x: _Outputs) -> Aggregation:
    pooled, earlier = x.pooled, None
    if p.group:
        earlier = p.rank * p.summaries
        pooled = keys_and_values(pooled[0].narrow(0, 0, earlier + p.summaries), p.k.shape[3])
    settings = p.scale, p.window, p.chunk, earlier
    return Aggregation(p.q, p.k, p.v, pooled[0], pooled[1], None, None, x.doc_bounds, *settings)


@either_backend
def _forward(backend: str, training: bool, *args: Any) -> list[Tensor]:
    p = _Attention(*args)
    module, x = load_backend("eva_ops", backend, p.q), _allocate(backend, training, p)
    if 0 in p.q.shape:
        return x.returned(training)
    if x.doc_bounds is not None:
        module.find_documents(x.doc_bounds, p.doc_ids, p.cu_seqlens, bool(p.group))
    own = allocate_pooled(p.k, p.v, p.summaries) if p.group else x.pooled
    # With no summaries, the Triton backend still compiles its kernel for longer rows.
    if backend == "triton" or p.summaries:
        pooling = Pooling(p.k, p.v, p.mu, p.phi, None, x.doc_bounds, p.scale, p.window, p.chunk)
        module.pool(own + x.saved, pooling, p.summaries, bool(x.saved))
    if p.group:
        share(p.group, own, x.pooled[0], p.doc_ids, x.doc_bounds)
    module.aggregate([x.out, x.lse], _aggregation(p, x))
    return x.returned(training)


def _run(backend: str, training: bool, *args: Any) -> list[Tensor]:
    p = _Attention(*args)
    if p.group:
        sizes = {"kv_heads": p.v.shape[1], "value_size": p.v.shape[3]}
        settings = {"scale": p.scale, "window_size": p.window, "chunk_size": p.chunk}
        call = {"op": "eva_attention", "q": p.q, "doc_ids": p.doc_ids, **settings}
        call |= {"backend": backend, "requires_grad": training}
        agree(find_group(p.group), p.q.device, **call, **sizes)
    if p.cu_seqlens is not None and p.cu_seqlens.is_cpu:
        p = p._replace(cu_seqlens=for_kernels(p.cu_seqlens, p.q.shape[2], p.q.device))
    return _forward(backend, training, *p)


def _fake(backend: str, training: bool, *args: Any) -> list[Tensor]:
    return _allocate(backend, training, _Attention(*args)).returned(training)


def _allocate_grads(
    a: Aggregation, out: Tensor, lse: Tensor, d_out: Tensor, mu: Tensor, phi: Tensor, *rest: Any
) -> list[Tensor]:
    """dq, dk, dv, dμ and dφ."""
    return [*map(dense_like, (a.q, a.k, a.v)), mu.new_empty(mu.shape), phi.new_empty(phi.shape)]


_backward = define(
    "eva_attention_backward",
    f"str backend, {schema(Aggregation)}, Tensor out, Tensor lse, Tensor d_out, "
    "Tensor mu, Tensor phi, Tensor[] saved, str group",
    *filled_by("eva_ops", "attention_backward", Aggregation, _allocate_grads),
)


def _save(ctx: Any, outputs: list[Tensor], *args: Any) -> list[Tensor]:
    p = _Attention(*args)
    x = _Outputs.parse(p, outputs)
    save_problem(ctx, _aggregation(p, x), x.out, x.lse, p.mu, p.phi, *x.saved)
    ctx.group = p.group
    return [x.out]


def _gradients(ctx: Any, d_out: Tensor) -> list[Tensor]:
    a, (out, lse, mu, phi, *saved) = saved_problem(ctx)
    return _backward(ctx.backend, *a, out, lse, d_out, mu, phi, saved, ctx.group)


attention = define_differentiable(
    "eva_attention", schema(_Attention), _run, _fake, _save, _gradients
)
