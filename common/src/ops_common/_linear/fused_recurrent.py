"""A delta rule's recurrent op: a token at a time, on either backend.

Checking a step's arguments takes longer than running its kernel, so in a plain call the checks are
part of the plan. Other calls are checked each time and go through an operator. The gradients are
the chunked op's.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ops_common._linear._torch.fused_recurrent import run_in_torch
from ops_common._linear.chunk import Chunked
from ops_common._linear.pools import (
    NO_GRADIENT,
    NO_POOL,
    PoolIndices,
    check_slots,
    check_states,
    on_local_problem,
    updatable,
)
from ops_common._linear.problem import state_shape, tensor_axes
from ops_common._runtime.aliasing import mark_updated
from ops_common._runtime.backends import choose_backend, either_backend
from ops_common._runtime.checks import FLOAT, check_flag, check_shape, check_type
from ops_common._runtime.custom_op import define_differentiable, define_update
from ops_common._runtime.dispatch import is_plain, needs_gradient
from ops_common._runtime.dtensor import Results, any_dtensor
from ops_common._runtime.dtypes import accumulator, autocast, autocast_type, common_type
from ops_common._runtime.out import check_out, copy_out, is_direct
from ops_common._runtime.plans import planned
from ops_common._runtime.problems import (
    save_problem,
    saved_problem,
    schema,
    take,
)
from ops_common._runtime.varlen import host_checked


class FusedRecurrent:
    """Call it with the caller's own arguments, for the output and the final state.

    Args:
        chunked: the same rule's chunked op. Its package's `_kernels` also has
            `step(problem, out, final_state, pool_indices)`, and its `_torch` has the `advance` of
            `run_in_torch`.
        check: `check(tensors, options)` makes a problem.
    """

    def __init__(self, chunked: Chunked, check: Callable[..., Any]) -> None:
        self._chunked, self._check, self._problem = chunked, check, chunked.problem
        self._from_plan, self._fill = planned(self._check_and_launch), either_backend(self._step)
        name, problem = f"{chunked.prefix}_step", chunked.problem
        self._operator = define_differentiable(
            name,
            f"bool output_final_state, {schema(problem)}",
            lambda backend, _, final, *p: self._run(backend, problem(*p), final, NO_POOL),
            lambda backend, _, final, *p: self._allocate(problem(*p), final),
            *(self._save, self._gradients),
        )
        self._pool_operator = define_update(
            f"{name}_pool",
            f"str backend, Tensor(a!) pool, {schema(PoolIndices)}, {schema(problem)}",
            self._run_with_pool,
            lambda backend, pool, *rest: self._allocate(problem(*rest[len(NO_POOL) :]), False)[0],
            NO_GRADIENT,
        )

    def __call__(
        self,
        tensors: Sequence[Any],
        indices: PoolIndices,
        options: Any,
        output_final_state: Any,
        backend: Any,
        out: Any,
    ) -> Results:
        """`tensors` are the problem's, in its order. `options` is a named tuple."""
        everything = *indices, *tensors
        if out is None:
            direct = is_plain(everything) and not needs_gradient(everything)
        else:
            v = tensors[self._problem._fields.index("v")]
            check_type("v", v, FLOAT)
            check_shape("v", v, "B, T, H, V", [None] * 4)
            check_out(out, v, everything)
            direct = is_direct(out, everything)
        if direct:
            settings = autocast_type(tensors[0]), output_final_state, backend
            try:
                results = self._from_plan(settings, options, out, *everything)
            except TypeError:
                results = None  # a bad argument, which the checks below name
            if results is not None:
                return results

        p, backend = self._checked(tensors, indices, backend, options)
        output_final_state = check_flag("output_final_state", output_final_state)
        result, state = self._dispatch(p, indices, output_final_state, backend)
        return result if out is None else copy_out(out, result), state

    def _dispatch(
        self, p: Any, indices: PoolIndices, output_final_state: bool, backend: str
    ) -> Results:
        """Send a checked call through its operator."""
        if any_dtensor((*p, *indices)):
            return on_local_problem(
                lambda p, indices: self._dispatch(p, indices, output_final_state, backend),
                *(p, indices, tensor_axes(p), "v"),
            )
        p = p._replace(**{name: autocast(getattr(p, name)) for name in self._chunked.operands})
        if indices.state_indices is None:
            out, *final_state = self._operator(backend, output_final_state, *p)
            return out, final_state[0] if output_final_state else None
        pool = updatable(p.initial_state)
        return self._pool_operator(backend, pool, *indices, *p._replace(initial_state=None)), pool

    def _operands(self, p: Any) -> list[Tensor]:
        return [getattr(p, name) for name in self._chunked.operands]

    def _checked(
        self, tensors: Sequence[Any], indices: PoolIndices, backend: Any, options: Any
    ) -> tuple[Any, str]:
        p = self._check(tensors, options)
        check_states(p, indices, self._chunked.heads)
        wide = [x for x in self._operands(p) if x.dtype == torch.float64]
        return p, choose_backend(backend, wide[0] if wide else p.v)

    def _check_and_launch(
        self, settings: tuple[Any, ...], options: Any, given: Tensor | None, *everything: Any
    ) -> Results | None:
        """None, with nothing done, unless the kernel can take the tensors as they are."""
        cast, output_final_state, backend = settings
        rest = iter(everything)
        indices = take(PoolIndices, rest)
        p, backend = self._checked(tuple(rest), indices, backend, options)
        output_final_state = check_flag("output_final_state", output_final_state)
        uncast = cast is None or all(x.dtype == cast for x in self._operands(p))
        host_checks = any(x is not None and x.is_cpu for x in (p.cu_seqlens, indices.state_indices))
        if backend != "triton" or not uncast or host_checks:
            return None
        out, *final_state = self._step(backend, output_final_state, given, *indices, *p)
        if given is not None:
            mark_updated(given)
        if indices.state_indices is not None:
            return out, p.initial_state
        return out, final_state[0] if output_final_state else None

    def _allocate(
        self, p: Any, output_final_state: bool, out: Tensor | None = None
    ) -> list[Tensor]:
        outputs = [p.v.new_empty(p.v.shape) if out is None else out]
        if output_final_state:
            shape = state_shape(p.k, p.v, p.cu_seqlens, p.state_v_first)
            outputs.append(p.v.new_empty(shape, dtype=accumulator(common_type(*self._operands(p)))))
        return outputs

    def _run(
        self, backend: str, p: Any, output_final_state: bool, indices: PoolIndices
    ) -> list[Tensor]:
        """Check the values that the host can read, and take the step."""
        p = p._replace(cu_seqlens=host_checked(p.cu_seqlens, p.v, backend))
        check_slots(p.initial_state, indices, p.v, p.cu_seqlens)
        return self._fill(backend, output_final_state, None, *indices, *p)

    def _run_with_pool(self, backend: str, pool: Tensor, *args: Any) -> Tensor:
        rest = iter(args)
        indices, p = take(PoolIndices, rest), take(self._problem, rest)
        return self._run(backend, p._replace(initial_state=pool), False, indices)[0]

    def _step(
        self, backend: str, output_final_state: bool, given: Tensor | None, *args: Any
    ) -> list[Tensor]:
        rest = iter(args)
        indices, p = take(PoolIndices, rest), take(self._problem, rest)
        module = self._chunked.load_backend(backend, p.v)
        pooled = indices.state_indices is not None
        out, *others = outputs = self._allocate(p, output_final_state and not pooled, given)
        final_state = others[0] if others else None
        if backend == "triton":
            module.step(p, out, final_state, indices)
            if pooled:
                mark_updated(p.initial_state)
        elif state_shape(p.k, p.v, p.cu_seqlens, p.state_v_first)[0] and p.v.shape[2]:
            p = p._replace(v=p.v.to(accumulator(common_type(*self._operands(p)))))
            values, states = run_in_torch(p, indices, module.advance, self._chunked)
            out.copy_(values)
            if final_state is not None:
                final_state.copy_(states)
        else:
            out.zero_()
        return outputs

    def _save(self, ctx: Any, outputs: list[Tensor], _: bool, *fields: Any) -> list[Tensor]:
        p = self._problem(*fields)
        # A cache may overwrite its state, and a caller its `cu_seqlens`, before the backward.
        mutable = {"initial_state": p.initial_state, "cu_seqlens": p.cu_seqlens}
        copies = {name: x.clone() for name, x in mutable.items() if x is not None}
        save_problem(ctx, p._replace(**copies))
        return outputs

    def _gradients(self, ctx: Any, *incoming: Tensor) -> list[Tensor | None]:
        p, _ = saved_problem(ctx)
        return [None, *self._chunked.recomputed_gradients(p, ctx.backend, incoming)]
