"""`causal_conv1d`."""

from typing import Literal

import torch
from torch import Tensor

from ops_common._linear.pools import (
    PoolIndices,
    check_indices,
    check_pool,
    on_local_problem,
    pool_indices,
    updatable,
)
from ops_common._modules._problems import Convolution
from ops_common._modules.conv_operator import convolve, convolve_with_pool
from ops_common._modules.halo import convolve_shard
from ops_common._runtime.backends import Backend, choose_backend
from ops_common._runtime.checks import (
    FLOAT,
    check_flag,
    check_length,
    check_shape,
    check_type,
    refuse_option,
)
from ops_common._runtime.distributed import Group, failing_together, own_shard
from ops_common._runtime.dtensor import any_dtensor
from ops_common._runtime.dtypes import autocast
from ops_common._runtime.varlen import check_cu_seqlens

MAX_WIDTH = 8

# To `on_local_shards`, the channels are heads.
_AXES = {"x": "bth", "weight": "hw", "bias": "h", "residual": "bth"}
_AXES |= {"initial_state": "bhw", "cu_seqlens": "n"}


def _check(p: Convolution, indices: PoolIndices) -> None:
    x, state = p.x, p.initial_state
    check_type("x", x, FLOAT)
    check_shape("x", x, "B, T, D", [None] * 3)
    check_length("x", x.shape[1])
    check_type("weight", p.weight, FLOAT, x.device)
    check_shape("weight", p.weight, "D, W", [x.shape[2], None])
    channels, width = p.weight.shape
    if not 1 <= width <= MAX_WIDTH:
        raise ValueError(f"weight must have a width W from 1 to {MAX_WIDTH}, got {width}")
    if p.bias is not None:
        check_type("bias", p.bias, FLOAT, x.device)
        check_shape("bias", p.bias, "D", [channels])
    if p.residual is not None:
        check_type("residual", p.residual, FLOAT, x.device)
        check_shape("residual", p.residual, "B, T, D", x.shape)
    if p.cu_seqlens is not None:
        check_cu_seqlens(p.cu_seqlens, x.shape[0], x.device)
    check_indices(indices, x, p.cu_seqlens)
    if indices.state_indices is not None:
        check_pool(state, x.device, "D, W or W - 1", [channels, None])
    elif state is not None:
        check_type("initial_state", state, FLOAT, x.device)
        check_shape("initial_state", state, "N, D, W or W - 1", [p.sequences, channels, None])
    if state is not None and state.shape[2] != width and state.shape[2] != width - 1:
        raise ValueError(
            f"initial_state must hold the last {width} or {width - 1} inputs on its last axis, "
            f"got shape {list(state.shape)}"
        )


def _run(
    p: Convolution,
    indices: PoolIndices,
    output_final_state: bool,
    backend: str,
    group: Group | None,
) -> tuple[Tensor, Tensor | None]:
    if any_dtensor((*p, *indices)):
        return on_local_problem(
            lambda p, indices: _run(p, indices, output_final_state, backend, group),
            *(p, indices, _AXES, "x"),
        )
    p = p._replace(x=autocast(p.x), residual=None if p.residual is None else autocast(p.residual))
    widest = p.residual if p.residual is not None and p.residual.dtype == torch.float64 else p.x
    backend, shard = choose_backend(backend, widest), own_shard(group, p.x.shape[1])
    if indices.state_indices is not None and (pool := p.initial_state) is not None:
        if shard.group:
            raise ValueError("state_indices cannot be used with cp_group, got both")
        return convolve_with_pool(
            backend, updatable(pool), *p._replace(initial_state=None), *indices
        ), pool
    if shard.group:
        y, *final_state = convolve_shard(backend, p, output_final_state, shard)
    else:
        y, *final_state = convolve(backend, *p, output_final_state)
    return y, final_state[0] if output_final_state else None


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    activation: Literal["silu", "swish"] | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    pad_slot_id: int | None = None,
    parents: Tensor | None = None,
    cp_group: Group | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: None = None,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor | None]:
    """A short causal convolution of each channel. One token is a decode step.

        y[t] = act(bias + Σⱼ weight[:, j] x[t − W + 1 + j]) + residual[t]

    Args:
        x, residual: `[B, T, D]`.
        weight: `[D, W]`, for W from 1 to 8, and of any float type like `bias [D]`.
        initial_state: `[N, D, W]` or `[N, D, W − 1]`: the inputs before each of the N sequences,
            oldest first. None is zeros.
        output_final_state: whether to return each sequence's last inputs.
        activation: act. `"silu"` and `"swish"` are both z · sigmoid(z).
        cu_seqlens: `[N + 1]` offsets of the sequences packed in a batch of 1.
        state_indices: `initial_state` is a pool, which is updated in place with no gradients. This
            and the next four are as in `fused_recurrent_gated_delta_rule`.
        cp_group: a process group whose ranks hold equal, consecutive shards of the tokens.
            `cu_seqlens` and both states are then those of the whole.
        cu_seqlens_cpu, chunk_indices: fla's hints, which change nothing here.
        cp_context: fla's context parallelism. Only None is accepted: use `cp_group`.
        backend: `"auto"` is Triton on a GPU and PyTorch elsewhere.

    Returns:
        `y` in `x`'s type, and the final state or None. That has the shape and type of
        `initial_state`, or else is `[N, D, W]` in `x`'s type. With a pool, it is always the pool.
    """
    with failing_together(cp_group):
        if activation not in (None, "silu", "swish"):
            raise ValueError(f"activation must be None, 'silu' or 'swish', got {activation!r}")
        refuse_option("cp_context", cp_context)
        output_final_state = check_flag("output_final_state", output_final_state)
        p = Convolution(
            x, weight, bias, residual, initial_state, cu_seqlens, activation is not None
        )
        _check(
            p,
            indices := pool_indices(
                state_indices, num_accepted_tokens, has_initial_state, parents, pad_slot_id
            ),
        )
        return _run(p, indices, output_final_state, backend, cp_group)
