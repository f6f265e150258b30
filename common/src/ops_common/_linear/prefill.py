"""What servers ask of a chunked op: a state pool, checkpoints, `out` and batch invariance.

The first three have no gradients, and share one operator. A call without them is `Chunked`'s.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ops_common._linear._torch.prefill import forward_with_pool
from ops_common._linear.chunk import Chunked, fill_without_tokens
from ops_common._linear.pools import (
    PoolIndices,
    check_slots,
    check_states,
    on_local_problem,
    pool_indices,
    updatable,
)
from ops_common._linear.problem import Checkpoints, Forward, state_shape, tensor_axes, token_inputs
from ops_common._linear.split import LARGEST_CHUNK
from ops_common._runtime.aliasing import mark_updated
from ops_common._runtime.backends import either_backend
from ops_common._runtime.checks import MAX_LENGTH, check_flag, check_integer, check_length
from ops_common._runtime.custom_op import define_update, has_tokens
from ops_common._runtime.dispatch import is_plain, needs_gradient
from ops_common._runtime.distributed import Group
from ops_common._runtime.dtensor import any_dtensor
from ops_common._runtime.dtypes import accumulator, autocast
from ops_common._runtime.out import check_out, copy_out, is_direct
from ops_common._runtime.problems import schema, take
from ops_common._runtime.varlen import host_checked

Results = tuple[Any, ...]
"""The output and the final state or None, and then the checkpoints if they were asked for."""


class Serving(NamedTuple):
    """A chunked op's keywords, as the caller gave them."""

    state_indices: Any
    has_initial_state: Any
    pad_slot_id: Any
    checkpoint_every: Any
    out: Any
    batch_invariant: Any


_NONE = Serving(None, None, None, None, None, batch_invariant=False)


def _check_interval(every: Any) -> int | None:
    if every is None:
        return None
    if (every := check_integer("checkpoint_every", every, 1, MAX_LENGTH)) % LARGEST_CHUNK:
        raise ValueError(f"checkpoint_every must be a multiple of {LARGEST_CHUNK}, got {every}")
    return every


def _batch_invariant(p: Any) -> Any:
    """The problem as one packed row, so that any batch runs the same compiled kernels."""
    if p.cu_seqlens is None:
        batch, length = p.v.shape[:2]
        check_length("a batch with batch_invariant", batch * length)
        rows = {name: x.flatten(0, 1)[None] for name, x in token_inputs(p).items()}
        cu_seqlens = torch.arange(batch + 1, dtype=torch.int32, device=p.v.device) * length
        p = p._replace(**rows, cu_seqlens=cu_seqlens)
    return p._replace(batch_invariant=True)


class Prefill:
    """Call it as `chunked`, with the caller's `Serving` keywords after the problem."""

    def __init__(self, chunked: Chunked) -> None:
        self._chunked, self._fill = chunked, either_backend(self._forward)
        self._operator = define_update(
            f"{chunked.prefix}_prefill",
            "str backend, Tensor(a!)? pool, bool output_final_state, SymInt? every, "
            f"{schema(PoolIndices)}, {schema(chunked.problem)}",
            lambda backend, *args: tuple(self._run(backend, None, *args)),
            lambda backend, pool, *args: tuple(self._allocate(None, *args)),
            "there are no gradients with state_indices or checkpoint_every",
            results="(Tensor, Tensor, Tensor)",
        )

    def __call__(
        self,
        p: Any,
        serving: Serving,
        output_final_state: Any,
        backend: str,
        cp_group: Group | None,
        names: Mapping[str, str] | None = None,
    ) -> Results:
        if all(x is default for x, default in zip(serving, _NONE, strict=True)):
            return self._chunked(p, output_final_state, backend, cp_group, names)
        output_final_state = check_flag("output_final_state", output_final_state)
        indices, every = self._check(p, serving, cp_group)
        if any_dtensor((*p, *indices)):
            if every is not None:
                raise ValueError("checkpoint_every cannot be used with DTensors, got both")

            def run(p: Any, local: PoolIndices) -> Results:
                own = serving._replace(
                    state_indices=local.state_indices, has_initial_state=local.has_initial_state
                )
                return self(p, own, output_final_state, backend, cp_group, names)

            return on_local_problem(run, p, indices, tensor_axes(p), "v")

        shape, out = p.v.shape, serving.out
        direct = out is not None and cp_group is None and is_direct(out, (*p, *indices))
        if serving.batch_invariant:
            p = _batch_invariant(p)
        if direct or every or indices.state_indices is not None:
            target = out.view(p.v.shape) if direct else None
            result, *states = self._serve(p, indices, every, target, output_final_state, backend)
            if result is target:
                return out, *states
        else:
            result, *states = self._chunked(p, output_final_state, backend, cp_group, names)
        result = result.view(shape)
        return result if out is None else copy_out(out, result), *states

    def _check(
        self, p: Any, serving: Serving, cp_group: Group | None
    ) -> tuple[PoolIndices, int | None]:
        slots = serving.state_indices
        if isinstance(slots, Tensor) and slots.dim() != 1:
            raise ValueError(
                f"state_indices must have shape [N] in a chunked op, got {list(slots.shape)}; "
                "the recurrent ops take a slot for each token"
            )
        indices = pool_indices(slots, None, serving.has_initial_state, None, serving.pad_slot_id)
        check_states(p, indices, self._chunked.heads)
        every = _check_interval(serving.checkpoint_every)
        whole = {
            "state_indices": slots is not None,
            "checkpoint_every": every is not None,
            "batch_invariant": check_flag("batch_invariant", serving.batch_invariant),
        }
        for name, used in whole.items():
            if used and cp_group is not None:
                raise ValueError(f"{name} cannot be used with cp_group, got both")
        if serving.out is not None:
            check_out(serving.out, p.v, (*p, *indices))
        return indices, every

    def _serve(
        self,
        p: Any,
        indices: PoolIndices,
        every: int | None,
        out: Tensor | None,
        output_final_state: bool,
        backend: str,
    ) -> Results:
        """The first result is `out` itself, unless the op computes in another type."""
        dtype, pool = autocast(p.v).dtype, None
        p, backend = self._chunked.promoted(p, backend)
        if indices.state_indices is not None:
            p, pool = p._replace(initial_state=None), updatable(p.initial_state)
        args: tuple[Any, ...] = pool, output_final_state and pool is None, every, *indices, *p
        if is_plain(args) and not needs_gradient(args):
            results = self._run(backend, out if dtype == p.v.dtype else None, *args)
        else:
            results = self._operator(backend, *args)
        result, final_state, checkpoints = results
        state = pool if pool is not None else final_state if output_final_state else None
        return (result.to(dtype), state, checkpoints) if every else (result.to(dtype), state)

    def _parse(self, args: tuple[Any, ...]) -> tuple[PoolIndices, Any]:
        rest = iter(args)
        return take(PoolIndices, rest), take(self._chunked.problem, rest)

    def _allocate(
        self, out: Tensor | None, output_final_state: bool, every: int | None, *args: Any
    ) -> list[Tensor]:
        """The output, the final states and the checkpoints. Those not asked for have no rows."""
        _, p = self._parse(args)
        sequences, *state = state_shape(p.k, p.v, p.cu_seqlens, p.state_v_first)
        counts = (
            sequences * output_final_state,
            p.v.shape[0] * p.v.shape[1] // every if every else 0,
        )
        states = [p.v.new_empty(n, *state, dtype=accumulator(p.v.dtype)) for n in counts]
        return [p.v.new_empty(p.v.shape) if out is None else out, *states]

    def _run(
        self,
        backend: str,
        out: Tensor | None,
        pool: Tensor | None,
        output_final_state: bool,
        every: int | None,
        *args: Any,
    ) -> list[Tensor]:
        """Check the values that the host can read, and run the planned forward."""
        indices, p = self._parse(args)
        p = p._replace(cu_seqlens=host_checked(p.cu_seqlens, p.v, backend))
        check_slots(pool, indices, p.v, p.cu_seqlens)
        p = p if pool is None else p._replace(initial_state=pool)
        results = self._fill(backend, out, output_final_state, every, *indices, *p)
        mark_updated([x for x in (out, pool) if x is not None])
        return results

    def _forward(
        self,
        backend: str,
        out: Tensor | None,
        output_final_state: bool,
        every: int | None,
        *args: Any,
    ) -> list[Tensor]:
        indices, p = self._parse(args)
        self._chunked.load_backend(backend, p.v)
        out, final_state, checkpoints = results = self._allocate(
            out, output_final_state, every, *args
        )
        call = Forward(p, None, None, out, final_state if output_final_state else None)
        if every is not None:
            call = call._replace(checkpoints=Checkpoints(checkpoints, every))
        if not has_tokens(p.v, p.cu_seqlens):
            fill_without_tokens(call)
            return results
        if indices.state_indices is not None:
            call = call._replace(final_state=p.initial_state, indices=indices)
        if backend == "triton":
            saved = self._chunked.saved.allocate(p, training=False, sharded=False)
            self._chunked.fill(backend, call._replace(saved=saved))
        elif call.indices is None:
            self._in_torch(call)
        else:
            forward_with_pool(call, self._in_torch)
        return results

    def _in_torch(self, call: Forward) -> None:
        p = call.p if call.p.batch_invariant else self._chunked.activated(call.p)
        self._chunked.fill("torch", call._replace(p=p))
