"""A Gated DeltaNet layer between its projections, for `nn` and for the transformers patch."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ops_common._modules.conv import causal_conv1d
from ops_common._modules.layer import Call
from ops_common._modules.norm import rms_norm_gated
from ops_common._runtime.aliasing import guard_aliases
from ops_common._runtime.backends import Backend, choose_backend
from ops_common._runtime.checks import (
    FLOAT,
    MAX_HEAD_SIZE,
    MAX_VALUE_SIZE,
    check_integer,
    check_shape,
    check_type,
)
from ops_common._runtime.custom_op import has_tokens
from ops_common._runtime.distributed import Group
from ops_common._runtime.dtypes import autocast
from ops_common._runtime.sizes import ALIGNMENT
from wy_ops._ops.chunk import chunk_gated_delta_rule
from wy_ops._ops.fused_layer import conv_rule, layer_step
from wy_ops._ops.fused_recurrent import fused_recurrent_gated_delta_rule
from wy_ops._problems import Mixer

States = tuple[Tensor, Tensor]
"""The convolution's and the rule's."""


def _fits_registers(key: int, value: int) -> bool:
    """The fused step holds a head's whole state in one program, as a tile of up to 128 × 256."""
    return max(key, value) <= 256 and min(key, value) <= 128


def _check(p: Mixer) -> None:
    """The projections and parameters are the user's to replace, and the fused ops check nothing."""
    (batch, length, channels), heads, value = p.qkv.shape, p.g.shape[-1], p.value
    expected: list[tuple[str, Tensor, str, tuple[int, ...]]] = [
        ("the convolution's weight", p.conv_weight, "D, W", (channels, p.conv_weight.shape[-1])),
        ("the projection of the decay", p.g, "B, T, HV", (batch, length, heads)),
        ("the projection of beta", p.beta, "B, T, HV", (batch, length, heads)),
        ("A_log", p.A_log, "HV", (heads,)),
        ("dt_bias", p.dt_bias, "HV", (heads,)),
        ("the norm's weight", p.norm_weight, "V", (value,)),
    ]
    for name, x, layout, shape in expected:
        if x.shape != shape or x.device != p.qkv.device:
            check_type(name, x, FLOAT, p.qkv.device)
            check_shape(name, x, layout, shape)
    check_integer("the key size", p.key, 1, MAX_HEAD_SIZE)
    check_integer("the value size", value, 1, MAX_VALUE_SIZE)
    key_heads = p.key_heads
    if key_heads < 1 or heads % key_heads or channels != 2 * key_heads * p.key + heads * value:
        raise ValueError(
            f"the projection of q, k and v must have 2 H x {p.key} + {heads} x {value} channels, "
            f"where H divides {heads}, got {channels}"
        )


def _gate(p: Mixer, project: Callable[[], Tensor]) -> Tensor:
    z, (batch, length, heads, value) = project(), p.out_shape
    if z.shape != (shape := (batch, length, heads * value)) or z.device != p.qkv.device:
        check_type("the projection of the gate", z, FLOAT, p.qkv.device)
        check_shape("the projection of the gate", z, "B, T, HV V", shape)
    return z.unflatten(2, (heads, value))


def _separate_ops(
    p: Mixer, states: States | None, few: bool, cp_group: Group | None, backend: Backend
) -> Tensor:
    conv_state: Any
    state: Any
    conv_state, state = states or (None, None)
    convolved, conv_state = causal_conv1d(
        *(p.qkv, p.conv_weight, None, None, conv_state, states is not None, "silu"),
        cu_seqlens=p.cu_seqlens,
        cp_group=cp_group,
        backend=backend,
    )
    width, (heads, value) = p.key_heads * p.key, p.out_shape[2:]
    q, k, v = convolved.split([width, width, heads * value], 2)
    rule: Any = fused_recurrent_gated_delta_rule if few else chunk_gated_delta_rule
    out: Tensor
    out, state = rule(
        *(x.unflatten(2, (p.key_heads, p.key)) for x in (q, k)),
        *(v.unflatten(2, (heads, value)), p.g, p.beta),
        initial_state=state,
        output_final_state=states is not None,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=p.cu_seqlens,
        use_gate_in_kernel=True,
        A_log=p.A_log,
        dt_bias=p.dt_bias,
        use_beta_sigmoid_in_kernel=True,
        allow_neg_eigval=p.allow_neg_eigval,
        backend=backend,
        **({} if few else {"cp_group": cp_group}),
    )
    for old, new in zip(states or (), (conv_state, state), strict=False):
        old.copy_(new.detach())
    return out


def mix(
    p: Mixer,
    project_gate: Callable[[], Tensor],
    states: States | None,
    cp_group: Group | None,
    backend: Backend,
) -> Tensor:
    """The input of the output projection. The `states`, which the caller checks, are updated."""
    p = p._replace(qkv=autocast(p.qkv))
    _check(p)
    # Without states the gate is projected last. Autograd then takes its gradient first, and frees
    # it before the rule's backward allocates.
    z, value = None if states is None else _gate(p, project_gate), p.value
    fused = choose_backend(backend, p.qkv) == "triton" and cp_group is None
    fused = (
        fused and has_tokens(p.qkv, p.cu_seqlens) and p.key % ALIGNMENT == value % ALIGNMENT == 0
    )
    few = Call(states, p.cu_seqlens, cp_group).has_few_tokens(p.qkv)
    if fused and few and states and z is not None and _fits_registers(p.key, value):
        for state in states:
            guard_aliases(state)
        return layer_step(p, z, *states).flatten(2)
    if fused and states is None:
        out = conv_rule(p)
    else:
        out = _separate_ops(p, states, few, cp_group, backend)
    activation: Any = "swish" if p.swish else "sigmoid"
    z = _gate(p, project_gate) if z is None else z
    y = rms_norm_gated(out, z, p.norm_weight, None, activation, eps=p.eps, backend=backend)
    return y.flatten(2)
