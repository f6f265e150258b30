"""A recurrence taken a token at a time, as one op on either backend.

Its problem is that of `operator`, with the caller's own tensors. Checking a step's arguments takes
longer than running its kernel, so in a plain call the checks are part of the plan. Other calls are
checked each time and pass through an operator. The gradients are the chunked op's.

The package's `_kernels` has `step(problem, out, final, indices, accepted)`, and its `_torch` has
`activated(problem)` and the `advance` of `run_in_torch`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ops_common._linear._torch.fused_recurrent import run_in_torch
from ops_common._linear.operator import state_shape
from ops_common._linear.pools import Requests, check_states
from ops_common._runtime.aliasing import guard_aliases
from ops_common._runtime.backends import choose_backend, either_backend, load_backend
from ops_common._runtime.checks import check_flag
from ops_common._runtime.custom_op import define_differentiable, define_update
from ops_common._runtime.dispatch import is_plain, needs_gradient
from ops_common._runtime.dtypes import accumulator, autocast, autocast_type, common_type
from ops_common._runtime.plans import opaque, planned
from ops_common._runtime.varlen import checked_offsets

Results = tuple[Tensor, Tensor | None]

_NO_GRADIENT = "there are no gradients with state_indices, since the pool is updated in place"

_mark_updated = opaque(torch.autograd.graph.increment_version)


class FusedRecurrent:
    def __init__(
        self,
        package: str,
        problem: Any,
        schema: str,
        *,
        operands: int,
        heads: str,
        check: Callable[..., Any],
        chunked: Callable[[Any, bool, str], Results],
    ) -> None:
        """The problem starts with q, k, v and any other `operands`. `heads` names v's head axis.

        `check(*tensors, *options)` makes a problem, and `chunked(problem, with_final, backend)`
        is the differentiable op.
        """
        self._package, self._problem, self._operands = package, problem, operands
        self._tensors = problem._fields.index("cu_seqlens") + 1
        self._heads, self._check, self._chunked = heads, check, chunked
        self._from_plan, self._fill = planned(self._check_and_launch), either_backend(self._step)
        name = f"{package.removesuffix('_ops')}_step"
        self._operator = define_differentiable(
            name,
            f"{schema}, bool with_final",
            lambda backend, _, *args: self._run(backend, problem(*args[:-1]), args[-1]),
            lambda backend, _, *args: self._allocate(problem(*args[:-1]), args[-1]),
            *(self._save, self._gradients),
        )
        self._pool_operator = define_update(
            f"{name}_pool",
            f"str backend, Tensor(a!) pool, Tensor indices, Tensor? accepted, {schema}",
            self._run_with_pool,
            lambda backend, pool, indices, accepted, *p: self._allocate(problem(*p), False)[0],
            _NO_GRADIENT,
        )

    def __call__(
        self, tensors: Sequence[Any], with_final: Any, backend: Any, *options: Any
    ) -> Results:
        """`tensors` are the problem's, then `state_indices` and `num_accepted_tokens`."""
        if is_plain(tensors) and not needs_gradient(tensors):
            settings = autocast_type(tensors[2]), with_final, backend, *options
            try:
                results = self._from_plan(settings, *tensors)
            except TypeError:
                results = None  # a bad argument, which the checks below name
            if results is not None:
                return results

        given, with_final, backend = self._settle(tensors, with_final, backend, options)
        operands, (indices, accepted) = map(autocast, given[: self._operands]), tensors[-2:]
        p = self._problem(*operands, *given[self._operands :])
        if indices is None:
            outputs = self._operator(backend, *p, with_final)
            return outputs[0], outputs[1] if with_final else None
        if needs_gradient([pool := p.initial]):
            raise ValueError(
                f"initial_state must not require a gradient, got one that does: {_NO_GRADIENT}"
            )
        guard_aliases(pool)
        out = self._pool_operator(backend, pool, indices, accepted, *p._replace(initial=None))
        return out, pool

    def _settle(
        self, tensors: Sequence[Any], with_final: Any, backend: Any, options: Sequence[Any]
    ) -> tuple[Any, bool, str]:
        p = self._check(*tensors[:-2], *options)
        check_states(p, tensors[-2], tensors[-1], self._heads)
        wide = [x for x in p[: self._operands] if x.dtype == torch.float64]
        chosen = choose_backend(backend, wide[0] if wide else p.v)
        return p, check_flag("output_final_state", with_final), chosen

    def _check_and_launch(self, settings: tuple[Any, ...], *tensors: Any) -> Results | None:
        """None, with nothing done, unless the kernel can take the tensors as they are."""
        cast, with_final, backend, *options = settings
        p, with_final, backend = self._settle(tensors, with_final, backend, options)
        indices, accepted = tensors[-2:]
        uncast = cast is None or all(x.dtype == cast for x in p[: self._operands])
        host_checks = any(x is not None and x.is_cpu for x in (p.cu_seqlens, indices))
        if backend != "triton" or not uncast or host_checks:
            return None
        outputs = self._step(backend, with_final, indices, accepted, *p)
        if indices is not None:
            return outputs[0], p.initial
        return outputs[0], outputs[1] if with_final else None

    def _allocate(self, p: Any, with_final: bool) -> list[Tensor]:
        outputs = [p.v.new_empty(p.v.shape)]
        if with_final:
            wide = accumulator(common_type(*p[: self._operands]))
            outputs.append(
                p.v.new_empty(state_shape(p.k, p.v, p.cu_seqlens, p.v_first), dtype=wide)
            )
        return outputs

    def _run(
        self, backend: str, p: Any, with_final: bool, indices: Any = None, accepted: Any = None
    ) -> list[Tensor]:
        """Check the values that the host can read, and take the step."""
        length = lengths = p.v.shape[1]
        if p.cu_seqlens is not None and (p.cu_seqlens.is_cpu or backend == "torch"):
            offsets = checked_offsets(p.cu_seqlens, length, p.v.device).clamp(0, length)
            p, lengths = p._replace(cu_seqlens=offsets), offsets.diff()
        if indices is not None and indices.is_cpu:
            Requests(p.initial.shape[0], indices, accepted, lengths).check()
        return self._fill(backend, with_final, indices, accepted, *p)

    def _run_with_pool(
        self, backend: str, pool: Tensor, indices: Tensor, accepted: Any, *fields: Any
    ) -> Tensor:
        p = self._problem(*fields)._replace(initial=pool)
        return self._run(backend, p, False, indices, accepted)[0]

    def _step(
        self, backend: str, with_final: bool, indices: Any, accepted: Any, *fields: Any
    ) -> list[Tensor]:
        p = self._problem(*fields)
        module = load_backend(self._package, backend, p.v)
        outputs = self._allocate(p, with_final and indices is None)
        out, final = [*outputs, None][:2]
        if backend == "torch":
            self._in_torch(module, p, out, final, indices, accepted)
        else:
            module.step(p, out, final, indices, accepted)
            if indices is not None:
                _mark_updated(p.initial)
        return outputs

    def _in_torch(
        self, module: Any, p: Any, out: Any, final: Any, indices: Any, accepted: Any
    ) -> None:
        if not (state_shape(p.k, p.v, p.cu_seqlens, p.v_first)[0] and p.v.shape[2]):
            out.zero_()
            return
        requests, pool, initial = None, None, p.initial
        if indices is not None:
            lengths = p.v.shape[1] if p.cu_seqlens is None else p.cu_seqlens.diff()
            requests, pool = Requests(p.initial.shape[0], indices, accepted, lengths), p.initial
            initial = requests.read(pool)
        wide = accumulator(common_type(*p[: self._operands]))
        p = module.activated(p._replace(v=p.v.to(wide), initial=initial))
        every_token = indices is not None and indices.dim() == 2
        values, states = run_in_torch(p, module.advance, self._chunked, requests, pool, every_token)
        out.copy_(values)
        if final is not None:
            final.copy_(states)

    def _save(self, ctx: Any, outputs: list[Tensor], *args: Any) -> list[Tensor]:
        *rows, initial, offsets = args[: self._tensors]
        # A cache may overwrite its state, and a caller the offsets, before the backward.
        ctx.save_for_backward(*rows, *(x if x is None else x.clone() for x in (initial, offsets)))
        ctx.settings = args[self._tensors : -1]
        return outputs

    def _gradients(self, ctx: Any, *incoming: Tensor) -> list[Tensor | None]:
        *floats, offsets = ctx.saved_tensors
        leaves = [x if x is None else x.detach().requires_grad_() for x in floats]
        p = self._problem(*leaves, offsets, *ctx.settings)
        with torch.enable_grad(), torch.autocast(p.v.device.type, enabled=False):
            results = self._chunked(p, len(incoming) > 1, ctx.backend)[: len(incoming)]
        given = [x for x in leaves if x is not None]
        grads = iter(torch.autograd.grad(results, given, incoming))  # type: ignore[arg-type]
        return [None if x is None else next(grads) for x in leaves]
