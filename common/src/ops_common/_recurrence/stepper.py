"""A recurrence taken a token at a time, as one op on either backend.

Its problem is that of `operator`, with the caller's own tensors. A plain call goes straight to a
remembered `_Plan`. The others pass through an operator, which `torch.compile` takes whole. The
gradients are the chunked op's.

The package's `_kernels` has `step(problem, out, final, indices, accepted)`, and its `_torch` has
`activated(problem)` and the `advance` of `loop`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ops_common._backend import choose_backend, load_backend
from ops_common._checks import check_flag
from ops_common._context import working_on
from ops_common._dtypes import accumulator, autocast, autocast_type, common_type
from ops_common._gradients import needs_gradient, with_gradient_of, without_gradient
from ops_common._library import define_update
from ops_common._memo import Memo, is_plain
from ops_common._recurrence.loop import run_in_torch
from ops_common._recurrence.operator import state_shape
from ops_common._recurrence.pools import Requests, check_states
from ops_common._sequences import checked_offsets

Results = tuple[Tensor, Tensor | None]

_NO_GRADIENT = "there are no gradients with state_indices, since the pool is updated in place"


class _Plan:
    """A call with its checks done. Its tensors are the problem's, the indices and the counts."""

    def __init__(self, op: "Stepper", p: Any, pooled: bool, with_final: bool, backend: str) -> None:
        self._op, self._settings = op, p[op.tensors :]
        self._module = load_backend(op.package, backend, p.v)
        self._out = p.v.shape
        self._wide = accumulator(common_type(*p[: op.operands]))
        self._final = None
        if with_final and not pooled:
            self._final = state_shape(p.k, p.v, p.cu_seqlens, p.v_first)
        # `empty_like` is the quickest way to allocate, where there is such a tensor.
        self._like_v = p.v.is_contiguous()
        self._like_initial = p.initial is not None and p.initial.is_contiguous()
        self._like_initial &= getattr(p.initial, "dtype", None) == self._wide
        self._repeat = None
        if backend == "triton":
            from ops_common._replay import Repeater

            self._repeat = Repeater()
        self._index = p.v.get_device()
        self._direct = p.v.is_cuda and not (p.cu_seqlens is not None and p.cu_seqlens.is_cpu)
        """Whether no value is on the CPU, where it must be checked."""

    def _problem(self, tensors: Sequence[Any]) -> Any:
        return self._op.problem(*tensors[:-2], *self._settings)

    def __call__(self, tensors: Sequence[Any]) -> Results:
        if self._direct and self._repeat and self._index == torch._C._cuda_getDevice():
            return self._launch(tensors)
        p, (indices, accepted) = self._problem(tensors), tensors[-2:]
        length, lengths, requests = p.v.shape[1], p.v.shape[1], None
        with working_on(p.v):
            if p.cu_seqlens is not None and not (self._direct and self._repeat):
                offsets = checked_offsets(p.cu_seqlens, length, p.v.device).clamp(0, length)
                p, lengths = p._replace(cu_seqlens=offsets), offsets.diff()
            if indices is not None and (indices.is_cpu or not self._repeat):
                requests = Requests(p.initial.shape[0], indices, accepted, lengths)
                if indices.is_cpu:
                    requests.check()
            if self._repeat:
                return self._launch([*p[: self._op.tensors], indices, accepted])
            return self._in_torch(p, indices, requests)

    def _launch(self, tensors: Any) -> Results:
        v, indices = tensors[2], tensors[-2]
        out, final = torch.empty_like(v) if self._like_v else v.new_empty(self._out), None
        if self._final is not None and self._like_initial:
            final = torch.empty_like(tensors[-4])
        elif self._final is not None:
            final = v.new_empty(self._final, dtype=self._wide)

        def run() -> None:
            self._module.step(self._problem(tensors), out, final, *tensors[-2:])

        self._repeat(run, (out, final, *tensors))  # type: ignore[misc]
        if indices is None:
            return out, final
        torch.autograd.graph.increment_version(pool := tensors[-4])
        return out, pool

    def _in_torch(self, p: Any, indices: Tensor | None, requests: Requests | None) -> Results:
        out, pool = p.v.new_zeros(self._out), p.initial if requests else None
        final = None if self._final is None else p.v.new_zeros(self._final, dtype=self._wide)
        if state_shape(p.k, p.v, p.cu_seqlens, p.v_first)[0] and p.v.shape[2]:
            initial = requests.read(p.initial) if requests else p.initial
            p = self._module.activated(p._replace(v=p.v.to(self._wide), initial=initial))
            every_token = indices is not None and indices.dim() == 2
            rule = self._module.advance, self._op.chunked
            values, states = run_in_torch(p, *rule, requests, pool, every_token)
            out.copy_(values)
            if final is not None:
                final.copy_(states)
        return out, pool if requests else final


class Stepper:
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
        self.package, self.problem, self.operands = package, problem, operands
        self.tensors = problem._fields.index("cu_seqlens") + 1
        self._heads, self._check, self.chunked = heads, check, chunked
        self._plain, self._checked = Memo(self._plan_plain), Memo(self._plan_checked)
        pool = "Tensor(a!)? pool, Tensor? indices, Tensor? accepted"
        self._operator = define_update(
            f"{package.removesuffix('_ops')}_step",
            f"(str backend, bool with_final, {pool}, {schema}) -> (Tensor, Tensor)",
            self._run_operator,
            self._allocate,
        )

    def __call__(
        self, tensors: Sequence[Any], with_final: Any, backend: Any, *options: Any
    ) -> Results:
        """`tensors` are the problem's, then `state_indices` and `num_accepted_tokens`."""
        if is_plain(tensors):
            plan = self._plain(tensors, (autocast_type(), with_final, backend, *options))
            if plan is not None:
                return plan(tensors)

        given, with_final, backend = self._settle(tensors, with_final, backend, options)
        indices, accepted = tensors[-2:]
        p = self.problem._make([*map(autocast, given[: self.operands]), *given[self.operands :]])
        pool, rest = (None, p) if indices is None else (p.initial, p._replace(initial=None))
        if needs_gradient([pool]):
            raise ValueError(
                f"initial_state must not require a gradient, got one that does: {_NO_GRADIENT}"
            )
        with torch.no_grad():
            out, final = self._operator(backend, with_final, pool, indices, accepted, *rest)
        if pool is not None:
            return without_gradient(out, p[: self.tensors], _NO_GRADIENT), pool
        if needs_gradient(tensors):
            twins = self.chunked(given, with_final, backend)
            out = with_gradient_of(out, twins[0])
            final = final if twins[1] is None else with_gradient_of(final, twins[1])
        return out, final if with_final else None

    def _settle(
        self, tensors: Sequence[Any], with_final: Any, backend: Any, options: Sequence[Any]
    ) -> tuple[Any, bool, str]:
        p = self._check(*tensors[:-2], *options)
        check_states(p, tensors[-2], tensors[-1], self._heads)
        wide = [x for x in p[: self.operands] if x.dtype == torch.float64]
        chosen = choose_backend(backend, wide[0] if wide else p.v)
        return p, check_flag("output_final_state", with_final), chosen

    def _plan_plain(self, tensors: Sequence[Any], settings: Sequence[Any]) -> _Plan | None:
        """None unless the tensors are on a GPU, and go to the backend as they are."""
        cast, with_final, backend, *options = settings
        p, with_final, backend = self._settle(tensors, with_final, backend, options)
        as_given = all(x is y for x, y in zip(p[: self.tensors], tensors, strict=False))
        uncast = cast is None or all(x.dtype == cast for x in p[: self.operands])
        if p.v.is_cuda and as_given and uncast:
            return _Plan(self, p, tensors[-2] is not None, with_final, backend)
        return None

    def _plan_checked(self, tensors: Sequence[Any], settings: Sequence[Any]) -> _Plan:
        p = self.problem(*tensors[:-2], *settings[2:])
        return _Plan(self, p, tensors[-2] is not None, *settings[:2])

    def _run_operator(
        self, backend: str, with_final: bool, pool: Any, indices: Any, accepted: Any, *fields: Any
    ) -> tuple[Tensor, Tensor]:
        p = self.problem(*fields)
        p = p if pool is None else p._replace(initial=pool)
        tensors = *p[: self.tensors], indices, accepted
        out, final = self._checked(tensors, (with_final, backend, *p[self.tensors :]))(tensors)
        return out, out.new_empty(0) if final is None or pool is not None else final

    def _allocate(
        self, backend: str, with_final: bool, pool: Any, indices: Any, accepted: Any, *fields: Any
    ) -> tuple[Tensor, Tensor]:
        p = self.problem(*fields)
        final = p.v.new_empty(0)
        if with_final and pool is None:
            wide = accumulator(common_type(*p[: self.operands]))
            final = p.v.new_empty(state_shape(p.k, p.v, p.cu_seqlens, p.v_first), dtype=wide)
        return p.v.new_empty(p.v.shape), final
