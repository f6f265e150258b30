"""A recurrence as one differentiable operator, on either backend.

Its problem is a named tuple: float tensors that end with `initial`, then `cu_seqlens` from
`own_offsets`, then settings. Among them are `k` and `v`, as `[B, T, H, …]`, and `v_first`.
A backend module has two functions, which fill the outputs:

    name(problem, out, final, kept, relay)
    name_backward(problem, kept, d_out, d_final, grads, relay)

`grads` has an entry for each float tensor, which is None where that is. `relay` is None without
context parallelism.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ops_common._backend import load_backend
from ops_common._checks import FLOAT, check_shape, check_type
from ops_common._dtypes import accumulator
from ops_common._library import define, dense_like, has_tokens, refuse_second_derivative
from ops_common._recurrence.relay import Relay
from ops_common._sequences import check_cu_seqlens
from ops_common._shards import agree, agree_on_offsets, described, find_group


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


def _agree(name: str, p: Any, settings: dict[str, Any]) -> None:
    group = find_group(name)
    given = {"k": p.k, "v": p.v, "cu_seqlens": p.cu_seqlens}
    shapes = {f"the shape of {n}": list(x.shape) for n, x in given.items() if x is not None}
    agree(group, p.v.device, **settings, **shapes, scale=p.scale)
    if p.cu_seqlens is not None:
        agree_on_offsets(group, p.cu_seqlens + group.rank() * p.v.shape[1])


def _within_shard(group: str, p: Any) -> tuple[Any, Relay | None]:
    if not group:
        return p, None
    relay = Relay(find_group(group), p.v, p.cu_seqlens)
    return p._replace(cu_seqlens=relay.offsets), relay


def define_recurrence(
    package: str, name: str, problem: Any, schema: str, allocate_kept: Callable[..., Any]
) -> Any:
    """A Function of `(backend, group, call, with_final, training, *problem)`, with two results.

    With a group, `call` is what `describe` made of the caller's flags and types.
    `allocate_kept(problem, training, sharded)` makes what the Triton forward leaves its backward.
    """
    fields, floats = len(problem._fields), problem._fields.index("cu_seqlens")

    def allocate(
        backend: str, group: str, call: str, with_final: bool, training: bool, *args: Any
    ) -> list[Tensor]:
        p = problem(*args)
        outputs = [p.v.new_empty(p.v.shape)]
        if with_final:
            shape = state_shape(p.k, p.v, p.cu_seqlens, p.v_first)
            outputs.append(p.v.new_empty(shape, dtype=accumulator(p.v.dtype)))
        if training and p.initial is not None:
            # A cache may overwrite its state before the backward, which therefore reads a copy.
            outputs.append(p.initial.new_empty(p.initial.shape))
        if backend == "triton":
            outputs += [x for x in allocate_kept(p, training, bool(group)) if x is not None]
        return outputs

    def fill(
        outputs: list[Tensor],
        backend: str,
        group: str,
        call: str,
        with_final: bool,
        training: bool,
        *args: Any,
    ) -> None:
        p = problem(*args)
        run = getattr(load_backend(package, backend, p.v), name)
        if group:
            flags = {"output_final_state": with_final, "requires_grad": training}
            _agree(group, p, {"op": label, "backend": backend} | described(call) | flags)
        out, *rest = outputs
        final = rest.pop(0) if with_final else None
        if training and p.initial is not None:
            rest.pop(0).copy_(p.initial)
        if has_tokens(p.v, p.cu_seqlens):
            p, relay = _within_shard(group, p)
            run(p, out, final, rest, relay)
            if relay and final is not None:
                relay.share_final(final)
        else:
            out.zero_()
            _pass_through(final, p.initial)

    def allocate_grads(backend: str, group: str, *args: Any) -> list[Tensor]:
        return [
            dense_like(x) if x.dim() == 4 and i < floats - 1 else x.new_empty(x.shape)
            for i, x in enumerate(args[:floats])
            if x is not None
        ]

    def fill_grads(outputs: list[Tensor], backend: str, group: str, *args: Any) -> None:
        p, (kept, d_out, d_final) = problem(*args[:fields]), args[fields:]
        grads = _spread(outputs, p[:floats])
        if has_tokens(p.v, p.cu_seqlens):
            run = getattr(load_backend(package, backend, p.v), f"{name}_backward")
            p, relay = _within_shard(group, p)
            if relay and d_final is not None:
                d_final = relay.summed(d_final)
            run(p, kept, d_out, d_final, grads, relay)
            if relay and grads[-1] is not None:
                relay.keep_own_starts(grads[-1])
        else:
            for x in outputs:
                x.zero_()
            _pass_through(grads[-1], d_final)

    label = f"{package.removesuffix('_ops')}_{name}"
    flags = "str call, bool with_final, bool training"
    forward_op = define(label, f"str backend, str group, {flags}, {schema}", allocate, fill)
    extras = "Tensor[] kept, Tensor d_out, Tensor? d_final"
    backward_op = define(
        f"{label}_backward",
        f"str backend, str group, {schema}, {extras}",
        allocate_grads,
        fill_grads,
    )

    class Recurrence(torch.autograd.Function):
        @staticmethod
        def forward(
            ctx: Any, backend: str, group: str, call: str, with_final: bool, training: bool, *p: Any
        ) -> tuple[Tensor, Tensor | None]:
            results = list(forward_op(backend, group, call, with_final, training, *p))
            out = results.pop(0)
            final = results.pop(0) if with_final else None
            initial = results.pop(0) if training and p[floats - 1] is not None else None
            ctx.save_for_backward(*p[: floats - 1], initial, p[floats], *results)
            ctx.where, ctx.settings = (backend, group), p[floats + 1 :]
            return out, final

        @staticmethod
        def backward(ctx: Any, d_out: Tensor, d_final: Tensor | None) -> tuple[Tensor | None, ...]:
            refuse_second_derivative()
            tensors, kept = (saved := ctx.saved_tensors)[: floats + 1], list(saved[floats + 1 :])
            grads = backward_op(*ctx.where, *tensors, *ctx.settings, kept, d_out, d_final)
            return *[None] * 5, *_spread(grads, tensors[:floats]), *[None] * (fields - floats)

    return Recurrence
