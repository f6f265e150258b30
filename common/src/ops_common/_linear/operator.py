"""A recurrence as one differentiable operator, on either backend.

Its problem is a named tuple: float tensors that end with `initial`, then `cu_seqlens`, then
settings. Among them are `k` and `v`, as `[B, T, H, …]`, and `v_first`. A backend module has two
functions, which fill the outputs:

    name(problem, out, final, saved, cp)
    name_backward(problem, saved, d_out, d_final, grads, cp)

`grads` has an entry for each float tensor, which is None where that is. `cp` is None without
context parallelism. `saved` is empty on the PyTorch backend.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ops_common._linear.context_parallel import (
    ContextParallel,
    keep_own_starts,
    locate_shard,
    share_final,
    sum_over_ranks,
)
from ops_common._runtime.backends import either_backend, load_backend
from ops_common._runtime.checks import FLOAT, check_shape, check_type
from ops_common._runtime.custom_op import define, define_differentiable, dense_like, has_tokens
from ops_common._runtime.distributed import Shard, agree, agree_on_offsets, described, find_group
from ops_common._runtime.dtypes import accumulator
from ops_common._runtime.varlen import check_cu_seqlens, for_kernels, own_offsets


def state_shape(k: Tensor, v: Tensor, cu_seqlens: Tensor | None, v_first: bool) -> list[int]:
    sequences = v.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    sizes = [v.shape[3], k.shape[3]] if v_first else [k.shape[3], v.shape[3]]
    return [sequences, v.shape[2], *sizes]


def check_sequences(
    k: Tensor, v: Tensor, cu_seqlens: Any, initial_state: Any, v_first: bool, heads: str
) -> None:
    """`heads` is the name of v's head axis."""
    if cu_seqlens is not None:
        check_cu_seqlens(cu_seqlens, v.shape[0], v.device)
    if initial_state is not None:
        check_type("initial_state", initial_state, FLOAT, v.device)
        layout = f"N, {heads}, " + ("V, K" if v_first else "K, V")
        check_shape("initial_state", initial_state, layout, state_shape(k, v, cu_seqlens, v_first))


def _pass_through(target: Tensor | None, source: Tensor | None) -> None:
    if target is not None:
        target.zero_() if source is None else target.copy_(source)


def _spread(grads: list[Tensor], inputs: Any) -> list[Tensor | None]:
    given = iter(grads)
    return [None if x is None else next(given) for x in inputs]


def _agree(shard: Shard, p: Any, settings: dict[str, Any]) -> None:
    group = find_group(shard.group)
    given = {"k": p.k, "v": p.v, "cu_seqlens": p.cu_seqlens}
    shapes = {f"the shape of {n}": list(x.shape) for n, x in given.items() if x is not None}
    agree(group, p.v.device, **settings, **shapes, scale=p.scale)
    if p.cu_seqlens is not None:
        agree_on_offsets(group, p.cu_seqlens + shard.rank * p.v.shape[1])


def _within_shard(shard: Shard, p: Any) -> tuple[Any, ContextParallel | None]:
    if not shard.group:
        return p, None
    cp = locate_shard(shard, p.v, p.cu_seqlens)
    return p._replace(cu_seqlens=cp.offsets), cp


def operator_offsets(p: Any, backend: str, shard: Shard) -> Tensor | None:
    """`cu_seqlens` as the operator takes them. Its kernels check and copy an unsharded call's."""
    if backend == "triton" and not shard.group:
        return p.cu_seqlens
    return own_offsets(p.cu_seqlens, p.v, shard)


class Recurrence:
    """Call it as `(backend, problem, with_final, shard, call)` for the output and the final state.

    In a group, `call` is what `describe` made of the caller's flags and types.
    """

    def __init__(
        self, package: str, name: str, problem: Any, schema: str, allocate_saved: Callable[..., Any]
    ) -> None:
        """`allocate_saved(problem, training, sharded)` makes what the Triton forward works in.

        Those tensors are kept for the backward. In a packed row they end with a `ChunkTable`.
        """
        self._package, self._name, self._problem = package, name, problem
        self._allocate_saved = allocate_saved
        self._fields, self._floats = len(problem._fields), problem._fields.index("cu_seqlens")
        self._label = f"{package.removesuffix('_ops')}_{name}"
        self._fill = either_backend(self._forward)
        schema += ", str group, int rank, int ranks"
        self._forward_op = define_differentiable(
            self._label,
            f"{schema}, bool with_final, str call",
            *(self._run, self._allocate, self._save, self._gradients),
        )
        self._backward_op = define(
            f"{self._label}_backward",
            f"str backend, {schema}, Tensor[] saved, Tensor d_out, Tensor? d_final",
            *(either_backend(self._backward), self._allocate_grads),
        )

    def __call__(
        self, backend: str, p: Any, with_final: bool, shard: Shard, call: str
    ) -> tuple[Tensor, Tensor | None]:
        results = self._forward_op(backend, *p, *shard, with_final, call)
        return results[0], results[1] if with_final else None

    def _parse(self, args: tuple[Any, ...]) -> tuple[Any, Shard, tuple[Any, ...]]:
        """The problem, the shard, and the operator's other arguments."""
        end = self._fields + len(Shard._fields)
        return self._problem(*args[: self._fields]), Shard(*args[self._fields : end]), args[end:]

    def _kept(self, backend: str, training: bool, p: Any, shard: Shard) -> list[Tensor]:
        saved = self._allocate_saved(p, training, bool(shard.group)) if backend == "triton" else ()
        return [x for x in saved if x is not None]

    def _allocate(self, backend: str, training: bool, *args: Any) -> list[Tensor]:
        p, shard, (with_final, _) = self._parse(args)
        outputs = [p.v.new_empty(p.v.shape)]
        if with_final:
            shape = state_shape(p.k, p.v, p.cu_seqlens, p.v_first)
            outputs.append(p.v.new_empty(shape, dtype=accumulator(p.v.dtype)))
        if training and p.initial is not None:
            # A cache may overwrite its state before the backward, which therefore reads a copy.
            outputs.append(p.initial.new_empty(p.initial.shape))
        return outputs + self._kept(backend, True, p, shard) if training else outputs

    def _run(self, backend: str, training: bool, *args: Any) -> list[Tensor]:
        p, shard, rest = self._parse(args)
        if shard.group:
            with_final, call = rest
            flags = {"output_final_state": with_final, "requires_grad": training}
            _agree(shard, p, {"op": self._label, "backend": backend} | described(call) | flags)
        elif backend == "triton" and p.cu_seqlens is not None and p.cu_seqlens.is_cpu:
            p = p._replace(cu_seqlens=for_kernels(p.cu_seqlens, p.v.shape[1], p.v.device))
        return self._fill(backend, training, *p, *shard, *rest)

    def _forward(self, backend: str, training: bool, *args: Any) -> list[Tensor]:
        p, shard, (with_final, _) = self._parse(args)
        run = getattr(load_backend(self._package, backend, p.v), self._name)
        out, *rest = outputs = self._allocate(backend, training, *args)
        final = rest.pop(0) if with_final else None
        if training and p.initial is not None:
            rest.pop(0).copy_(p.initial)
        if has_tokens(p.v, p.cu_seqlens):
            saved = rest if training else self._kept(backend, False, p, shard)
            p, cp = _within_shard(shard, p)
            run(p, out, final, saved, cp)
            if cp and final is not None:
                share_final(cp, final)
        else:
            out.zero_()
            _pass_through(final, p.initial)
        return outputs

    def _save(self, ctx: Any, outputs: list[Tensor], *args: Any) -> list[Tensor]:
        p, shard, (with_final, _) = self._parse(args)
        results, saved = outputs[: 1 + with_final], outputs[1 + with_final :]
        initial, offsets = None if p.initial is None else saved.pop(0), p.cu_seqlens
        if saved and offsets is not None and not shard.group:
            offsets = saved[-1]  # the table's copy
        ctx.save_for_backward(*p[: self._floats - 1], initial, offsets, *saved)
        ctx.settings = *p[self._floats + 1 :], *shard
        return results

    def _gradients(self, ctx: Any, d_out: Tensor, d_final: Tensor | None = None) -> list[Any]:
        stored = ctx.saved_tensors
        tensors, saved = stored[: self._floats + 1], list(stored[self._floats + 1 :])
        grads = self._backward_op(ctx.backend, *tensors, *ctx.settings, saved, d_out, d_final)
        return _spread(grads, tensors[: self._floats])

    def _allocate_grads(self, backend: str, *args: Any) -> list[Tensor]:
        return [
            dense_like(x) if x.dim() == 4 and i < self._floats - 1 else x.new_empty(x.shape)
            for i, x in enumerate(args[: self._floats])
            if x is not None
        ]

    def _backward(self, backend: str, *args: Any) -> list[Tensor]:
        p, shard, (saved, d_out, d_final) = self._parse(args)
        outputs = self._allocate_grads(backend, *args)
        grads = _spread(outputs, p[: self._floats])
        if has_tokens(p.v, p.cu_seqlens):
            run = getattr(load_backend(self._package, backend, p.v), f"{self._name}_backward")
            p, cp = _within_shard(shard, p)
            if cp and d_final is not None:
                d_final = d_final.new_empty(d_final.shape).copy_(d_final)
                sum_over_ranks(cp, d_final)
            run(p, saved, d_out, d_final, grads, cp)
            if cp and grads[-1] is not None:
                keep_own_starts(cp, grads[-1])
        else:
            for x in outputs:
                x.zero_()
            _pass_through(grads[-1], d_final)
        return outputs
