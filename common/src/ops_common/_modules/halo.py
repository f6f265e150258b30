"""Context parallelism for the convolution: a shard's first tokens read the last ones before it.

Each rank turns that halo into its sequences' initial states, and convolves its shard as usual.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ops_common._modules._problems import Convolution
from ops_common._modules.conv_operator import convolve
from ops_common._runtime.custom_op import define, define_differentiable
from ops_common._runtime.distributed import (
    Shard,
    agree,
    agree_on_cu_seqlens,
    describe,
    described,
    find_group,
)
from ops_common._runtime.varlen import own_cu_seqlens


def _all_reduce(x: Tensor, group: str) -> list[Tensor]:
    total = x.new_empty(x.shape).copy_(x)
    torch.distributed.all_reduce(total, group=find_group(group))
    return [total]


def _run(backend: str, training: bool, x: Tensor, group: str, *call: Any) -> list[Tensor]:
    """This is a call's first collective, so it also checks that all ranks agree on the call."""
    settings, rows, weight, state, cu_seqlens = call
    tensors = {"x": rows, "weight": weight, "initial_state": state, "cu_seqlens": cu_seqlens}
    flags = {"op": "causal_conv1d", "backend": backend, "requires_grad": training}
    agree(find_group(group), x.device, **flags, **tensors, **described(settings))
    if cu_seqlens is not None:
        agree_on_cu_seqlens(find_group(group), cu_seqlens)
    return _all_reduce(x, group)


def _save(ctx: Any, outputs: list[Tensor], x: Tensor, group: str, *rest: Any) -> list[Tensor]:
    ctx.group = group
    return outputs


_sum_gradients = define(
    "sum_gradients", "Tensor x, str group", _all_reduce, lambda x, group: [x.new_empty(x.shape)]
)
_share_halo = define_differentiable(
    "share_halo",
    "Tensor x, str group, str settings, Tensor rows, Tensor weight, Tensor state, Tensor? offsets",
    _run,
    lambda backend, training, x, *rest: [x.new_empty(x.shape)],
    _save,
    lambda ctx, grad: _sum_gradients(grad, ctx.group),
)
# y passes through this too, so that a rank whose loss ignores the state still joins its backward.
_share_state = define_differentiable(
    "share_state",
    "Tensor state, str group, Tensor y",
    lambda backend, training, state, group, y: [*_all_reduce(state, group), y.clone()],
    lambda backend, training, state, group, y: [state.new_empty(state.shape), torch.empty_like(y)],
    _save,
    lambda ctx, d_state, dy: [*_sum_gradients(d_state, ctx.group), None, dy],
)


def convolve_shard(
    backend: str, p: Convolution, output_final_state: bool, shard: Shard
) -> list[Tensor]:
    """As `convolve`. `cu_seqlens` and both states are those of the whole row."""
    length, state = p.x.shape[1], p.initial_state
    if state is None:
        state = p.x.new_zeros(p.sequences, *p.weight.shape)
    kept, whole = state.shape[2], None
    # From here on, offsets count from the start of this shard.
    offsets = own_cu_seqlens(p.cu_seqlens, p.x, shard)
    if offsets is None:
        offsets = (torch.arange(2, device=p.x.device) * shard.ranks - shard.rank) * length
    else:
        whole = offsets + shard.rank * length
    starts, ends = offsets[:-1, None, None], offsets[1:, None, None]

    # Each rank puts its last tokens in its own place, so the sum holds them all, in order.
    sent = torch.sym_min(length, kept)
    around = kept + shard.rank * sent, (shard.ranks - 1 - shard.rank) * sent
    own = pad(p.x.narrow(1, length - sent, sent), (0, 0, *around))
    settings = describe({"activation": p.silu, "output_final_state": output_final_state})
    call = settings, p.x.detach(), p.weight.detach(), state.detach(), whole
    (everyones,) = _share_halo(backend, own, shard.group, *call)
    halo = everyones.narrow(1, shard.rank * sent, kept).mT

    # The halo pushes out as many of a state's columns as its sequence has earlier tokens.
    column = torch.arange(kept, device=p.x.device) + (-starts).relu()
    older = state.gather(2, column.clamp(max=kept - 1).expand(state.shape))
    state = torch.where(column < kept, older, halo.to(state.dtype))
    local = None if whole is None else offsets.clamp(0, length)
    y, *final_state = convolve(
        backend, *p._replace(initial_state=state, cu_seqlens=local), output_final_state
    )
    if not output_final_state:
        return [y]
    ends_here = (ends <= length) & ((ends > 0) | (shard.rank == 0))
    state, y = _share_state(backend, final_state[0].where(ends_here, 0), shard.group, y)
    return [y, state]
