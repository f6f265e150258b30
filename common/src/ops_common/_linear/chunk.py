"""A delta rule's chunked op: types, autograd and context parallelism, on either backend."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ops_common._linear._torch.batch_invariant import forward_by_chunk
from ops_common._linear.context_parallel import (
    ContextParallel,
    keep_own_starts,
    locate_shard,
    share_final,
    sum_over_ranks,
)
from ops_common._linear.problem import (
    Backward,
    Forward,
    check_sequences,
    input_names,
    state_shape,
    tensor_axes,
)
from ops_common._runtime.backends import choose_backend, either_backend, load_backend
from ops_common._runtime.checks import check_flag
from ops_common._runtime.custom_op import define, define_differentiable, dense_like, has_tokens
from ops_common._runtime.distributed import (
    Group,
    Shard,
    agree,
    agree_on_cu_seqlens,
    describe,
    described,
    find_group,
    own_shard,
)
from ops_common._runtime.dtensor import any_dtensor, on_local_shards
from ops_common._runtime.dtypes import accumulator, autocast, promote
from ops_common._runtime.problems import (
    float_tensors,
    gradients_of,
    save_problem,
    saved_problem,
    schema,
    take,
)
from ops_common._runtime.varlen import for_kernels, own_cu_seqlens


def _copy_or_zero(target: Tensor | None, source: Tensor | None) -> None:
    if target is not None:
        target.zero_() if source is None else target.copy_(source)


def fill_without_tokens(call: Forward) -> None:
    call.out.zero_()
    _copy_or_zero(call.final_state, call.p.initial_state)
    if call.checkpoints is not None:
        call.checkpoints.states.zero_()


def _agree(shard: Shard, p: Any, settings: dict[str, Any]) -> None:
    group = find_group(shard.group)
    given = {"k": p.k, "v": p.v, "cu_seqlens": p.cu_seqlens}
    shapes = {f"the shape of {n}": list(x.shape) for n, x in given.items() if x is not None}
    agree(group, p.v.device, **settings, **shapes, scale=p.scale)
    if p.cu_seqlens is not None:
        agree_on_cu_seqlens(group, p.cu_seqlens + shard.rank * p.v.shape[1])


def _within_shard(shard: Shard, p: Any) -> tuple[Any, ContextParallel | None]:
    if not shard.group:
        return p, None
    cp = locate_shard(shard, p.v, p.cu_seqlens)
    return p._replace(cu_seqlens=cp.cu_seqlens), cp


class Chunked:
    """Call it with a checked problem, for the output and the final state.

    Args:
        package: its `_kernels` and `_torch` each have `forward(Forward)` and `backward(Backward)`.
        problem: the named tuple class.
        saved: a named tuple class of what the Triton forward works in and keeps for the backward.
            `saved.allocate(p, training, sharded)` makes one. It ends with a `ChunkTable`'s fields.
        operands: the inputs that are promoted to one type, with one of the key size first.
        heads: the name of v's head axis in error messages.
        activated: turns a problem into one with nothing left to fuse, for the PyTorch backend.
        rule: for a package's second rule, its submodule in both backends.
    """

    def __init__(
        self,
        package: str,
        problem: Any,
        saved: Any,
        *,
        operands: tuple[str, ...],
        heads: str,
        activated: Callable[[Any], Any],
        rule: str = "",
    ) -> None:
        self.problem, self.operands, self.heads = problem, operands, heads
        self.load_backend = functools.partial(load_backend, package, rule=rule)
        self.prefix = rule or package.removesuffix("_ops")
        self.activated, self.saved = activated, saved
        self._gates = [name for name in input_names(problem) if name not in operands]
        self._compared = [name for name in problem._fields if name not in ("cu_seqlens", "scale")]
        self._name = f"{self.prefix}_delta_rule"
        self._planned_forward = either_backend(self._forward)
        parameters = f"{schema(problem)}, {schema(Shard)}"
        self._forward_op = define_differentiable(
            self._name,
            f"{parameters}, bool output_final_state, str call",
            *(self._run, self._allocate, self._save, self._gradients),
        )
        self._backward_op = define(
            f"{self._name}_backward",
            f"str backend, {parameters}, Tensor[] saved, Tensor d_out, Tensor? d_final_state",
            *(either_backend(self._backward), self._allocate_grads),
        )

    def __call__(
        self,
        p: Any,
        output_final_state: Any,
        backend: str,
        cp_group: Group | None = None,
        names: Mapping[str, str] | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """`names` has the caller's names for some fields, for when ranks disagree about them."""
        check_sequences(p, self.heads)
        output_final_state = check_flag("output_final_state", output_final_state)
        if any_dtensor(p):
            axes = tensor_axes(p)
            return on_local_shards(
                lambda local: self(
                    p._replace(**local), output_final_state, backend, cp_group, names
                ),
                *({name: getattr(p, name) for name in axes}, axes, "v"),
            )
        dtype, shard = autocast(p.v).dtype, own_shard(cp_group, p.v.shape[1])
        (p, backend), names = self.promoted(p, backend), names or {}
        if backend == "torch" or shard.group:
            # Otherwise the first kernel checks and copies them.
            p = p._replace(cu_seqlens=own_cu_seqlens(p.cu_seqlens, p.v, shard))
        # Ranks compare this, since `activated` hides the caller's types and options.
        call = shard.group and describe({names.get(x, x): getattr(p, x) for x in self._compared})
        if backend == "torch" and not p.batch_invariant:
            p = self.activated(p)
        out, *final_state = self._forward_op(backend, *p, *shard, output_final_state, call)
        return out.to(dtype), final_state[0] if output_final_state else None

    def promoted(self, p: Any, backend: str) -> tuple[Any, str]:
        """The problem in the types that its backend takes, and that backend."""
        operands = promote(*[getattr(p, name) for name in self.operands])
        changes: dict[str, Any] = dict(zip(self.operands, operands, strict=True))
        backend = choose_backend(backend, operands[0])
        for name in self._gates if backend == "triton" else ():
            if (x := getattr(p, name)) is not None and x.dtype == torch.float64 and x.dim() == 4:
                changes[name] = x.float()  # a gate for each channel is read in tiles
        return p._replace(**changes), backend

    def fill(self, backend: str, call: Forward) -> None:
        """Run a forward that has tokens."""
        forward = self.load_backend(backend, call.p.v).forward
        if backend == "torch" and call.p.batch_invariant:
            forward_by_chunk(call, self.activated, forward)
        else:
            forward(call)

    def recomputed_gradients(self, p: Any, backend: str, incoming: Sequence[Tensor]) -> Any:
        """A backward for another operator with the same results, by running this op again."""
        leaves = {n: x.detach().requires_grad_() for n, x in float_tensors(p).items()}
        with torch.enable_grad(), torch.autocast(p.v.device.type, enabled=False):
            results = self(p._replace(**leaves, batch_invariant=False), len(incoming) > 1, backend)
        outputs = [x for x in results if x is not None]
        grads = torch.autograd.grad(outputs, list(leaves.values()), incoming)
        return gradients_of(p, leaves, grads)

    def _parse(self, args: tuple[Any, ...]) -> tuple[Any, Shard, tuple[Any, ...]]:
        """An operator's problem, shard and other arguments."""
        rest = iter(args)
        return take(self.problem, rest), take(Shard, rest), tuple(rest)

    def _allocate_saved(self, backend: str, training: bool, p: Any, shard: Shard) -> list[Tensor]:
        saved = self.saved.allocate(p, training, bool(shard.group)) if backend == "triton" else ()
        return [x for x in saved if x is not None]

    def _allocate(self, backend: str, training: bool, *args: Any) -> list[Tensor]:
        """The output and any final state. In training, any initial state and the `saved` follow."""
        p, shard, (output_final_state, _) = self._parse(args)
        outputs = [p.v.new_empty(p.v.shape)]
        if output_final_state:
            shape = state_shape(p.k, p.v, p.cu_seqlens, p.state_v_first)
            outputs.append(p.v.new_empty(shape, dtype=accumulator(p.v.dtype)))
        if training and p.initial_state is not None:
            # A cache may overwrite its state before the backward, which therefore reads a copy.
            outputs.append(p.initial_state.new_empty(p.initial_state.shape))
        return outputs + self._allocate_saved(backend, True, p, shard) if training else outputs

    def _run(self, backend: str, training: bool, *args: Any) -> list[Tensor]:
        """The work that reads values on the host, and then the planned forward."""
        p, shard, (output_final_state, call) = self._parse(args)
        if shard.group:
            flags = {"output_final_state": output_final_state, "requires_grad": training}
            _agree(shard, p, {"op": self._name, "backend": backend} | described(call) | flags)
        elif backend == "triton" and p.cu_seqlens is not None and p.cu_seqlens.is_cpu:
            p = p._replace(cu_seqlens=for_kernels(p.cu_seqlens, p.v.shape[1], p.v.device))
        return self._planned_forward(backend, training, *p, *shard, output_final_state, call)

    def _forward(self, backend: str, training: bool, *args: Any) -> list[Tensor]:
        p, shard, (output_final_state, _) = self._parse(args)
        self.load_backend(backend, p.v)  # it refuses a backend that cannot run, even with no tokens
        out, *rest = outputs = self._allocate(backend, training, *args)
        final_state = rest.pop(0) if output_final_state else None
        if training and p.initial_state is not None:
            rest.pop(0).copy_(p.initial_state)
        if has_tokens(p.v, p.cu_seqlens):
            saved = rest if training else self._allocate_saved(backend, False, p, shard)
            p, cp = _within_shard(shard, p)
            self.fill(
                backend, Forward(p, self.saved(*saved) if saved else None, cp, out, final_state)
            )
            if cp and final_state is not None:
                share_final(cp, final_state)
        else:
            fill_without_tokens(Forward(p, None, None, out, final_state))
        return outputs

    def _save(self, ctx: Any, outputs: list[Tensor], *args: Any) -> list[Tensor]:
        p, ctx.shard, (output_final_state, _) = self._parse(args)
        saved = list(outputs)
        results = [saved.pop(0) for _ in range(1 + output_final_state)]
        # The caller may edit these two before the backward, so the forward has copied them.
        if p.initial_state is not None:
            p = p._replace(initial_state=saved.pop(0))
        if saved and p.cu_seqlens is not None and not ctx.shard.group:
            p = p._replace(cu_seqlens=self.saved(*saved).cu_seqlens)
        save_problem(ctx, p, *saved)
        return results

    def _gradients(self, ctx: Any, *incoming: Tensor) -> Any:
        p, saved = saved_problem(ctx)
        if ctx.backend == "torch" and p.batch_invariant:
            return self.recomputed_gradients(p, ctx.backend, incoming)  # `p` is not yet activated
        d_out, d_final_state = incoming if len(incoming) > 1 else (*incoming, None)
        grads = self._backward_op(ctx.backend, *p, *ctx.shard, saved, d_out, d_final_state)
        return gradients_of(p, float_tensors(p), grads)

    def _allocate_grads(self, backend: str, *args: Any) -> list[Tensor]:
        return [
            dense_like(x) if x.dim() == 4 and name != "initial_state" else x.new_empty(x.shape)
            for name, x in float_tensors(take(self.problem, args)).items()
        ]

    def _backward(self, backend: str, *args: Any) -> list[Tensor]:
        p, shard, (saved, d_out, d_final_state) = self._parse(args)
        outputs = self._allocate_grads(backend, *args)
        grads = gradients_of(p, float_tensors(p), outputs)
        if has_tokens(p.v, p.cu_seqlens):
            module = self.load_backend(backend, p.v)
            p, cp = _within_shard(shard, p)
            if cp and d_final_state is not None:
                d_final_state = d_final_state.new_empty(d_final_state.shape).copy_(d_final_state)
                sum_over_ranks(cp, d_final_state)
            saved = self.saved(*saved) if saved else None
            module.backward(Backward(p, saved, cp, d_out, d_final_state, grads))
            if cp and grads.initial_state is not None:
                keep_own_starts(cp, grads.initial_state)
        else:
            for x in outputs:
                x.zero_()
            _copy_or_zero(grads.initial_state, d_final_state)
        return outputs
