"""The two operators that fuse a Gated DeltaNet layer on the Triton backend.

For training, one takes the convolution and the rule. It does not keep the convolution's output,
but recomputes it in the backward, where the rule writes dq, dk and dv into one buffer. The norm
stays a separate op, so that autograd frees its tensors before the rule's backward allocates.

For decoding, the other takes the whole layer and updates both states in place.
"""

from typing import Any

from torch import Tensor

from ops_common._linear.pools import NO_POOL
from ops_common._linear.problem import Backward, Forward
from ops_common._runtime.aliasing import mark_updated
from ops_common._runtime.backends import load_backend
from ops_common._runtime.custom_op import define, define_differentiable, define_update
from ops_common._runtime.dispatch import is_plain
from ops_common._runtime.plans import planned
from ops_common._runtime.problems import gradients_of, save_problem, saved_problem, schema, take
from ops_common._runtime.varlen import for_kernels
from wy_ops._problems import Mixer, Saved

_INPUTS = "qkv", "conv_weight", "g", "beta", "A_log", "dt_bias"


def _kernels(package: str, p: Mixer) -> Any:
    return load_backend(package, "triton", p.qkv)


def _convolved(p: Mixer) -> Tensor:
    y = p.qkv.new_empty(p.qkv.shape)
    _kernels("ops_common._modules", p).convolve(p.convolution, y, None, NO_POOL)
    return y


def _on_device(p: Mixer) -> Mixer:
    return p._replace(cu_seqlens=for_kernels(p.cu_seqlens, p.qkv.shape[1], p.qkv.device))


def _allocate(p: Mixer, training: bool) -> list[Tensor]:
    """The rule's output, and its `Saved`. Only the sizes of `qkv`'s views are read."""
    saved = Saved.allocate(p.rule(p.qkv), training=training, sharded=False)
    return [p.qkv.new_empty(p.out_shape), *(x for x in saved if x is not None)]


@planned
def _forward(training: bool, *args: Any) -> list[Tensor]:
    p = Mixer(*args)
    out, *saved = outputs = _allocate(p, training)
    _kernels("wy_ops", p).forward(Forward(p.rule(_convolved(p)), Saved(*saved), None, out, None))
    return outputs


def _allocate_grads(*args: Any) -> list[Tensor]:
    p = take(Mixer, args)
    return [(x := getattr(p, name)).new_empty(x.shape) for name in _INPUTS]


@planned
def _fill_grads(*args: Any) -> list[Tensor]:
    rest = iter(args)
    p, (saved, d_out) = take(Mixer, rest), rest
    outputs = _allocate_grads(*args)
    grads, modules = gradients_of(p, _INPUTS, outputs), _kernels("ops_common._modules", p)
    # The convolution's output is last read before its input's gradient is written, in its place.
    modules.convolve(p.convolution, grads.qkv, None, NO_POOL)
    rule, d_convolved = p.rule(grads.qkv), p.qkv.new_empty(p.qkv.shape)
    gates = "g", "beta", "A_log", "dt_bias"
    rule_grads = [*p.heads_of(d_convolved), *(getattr(grads, name) for name in gates)]
    rule_grads = gradients_of(rule, ("q", "k", "v", *gates), rule_grads)
    _kernels("wy_ops", p).backward(Backward(rule, Saved(*saved), None, d_out, None, rule_grads))
    conv_grads = gradients_of(p.convolution, ("x", "weight"), (grads.qkv, grads.conv_weight))
    modules.convolve_backward(p.convolution, d_convolved, None, conv_grads)
    return outputs


_backward = define(
    "wy_conv_rule_backward",
    f"{schema(Mixer)}, Tensor[] saved, Tensor d_out",
    _fill_grads,
    _allocate_grads,
)


def _save(ctx: Any, outputs: list[Tensor], *args: Any) -> list[Tensor]:
    p, (out, *saved) = Mixer(*args), outputs
    # The caller may edit its offsets before the backward, so that reads the forward's copy.
    save_problem(ctx, p._replace(cu_seqlens=Saved(*saved).cu_seqlens), *saved)
    return [out]


def _gradients(ctx: Any, d_out: Tensor) -> Any:
    p, saved = saved_problem(ctx)
    return gradients_of(p, _INPUTS, _backward(*p, saved, d_out))


_conv_rule = define_differentiable(
    "wy_conv_rule",
    schema(Mixer),
    lambda _, training, *p: _forward(training, *_on_device(Mixer(*p)))[: None if training else 1],
    lambda _, training, *p: _allocate(Mixer(*p), training)[: None if training else 1],
    _save,
    _gradients,
)


def conv_rule(p: Mixer) -> Tensor:
    """The rule's output, before the norm. There are tokens, and 16 divides both head sizes."""
    return _conv_rule("triton", *p)[0]


@planned
def _step(conv_state: Tensor, state: Tensor, z: Tensor, *args: Any) -> Tensor:
    p = Mixer(*args)
    out = p.qkv.new_empty(z.shape)
    _kernels("wy_ops", p).layer_step(p, z, conv_state, state, out)
    mark_updated((conv_state, state))
    return out


def _run_step(conv_state: Tensor, state: Tensor, z: Tensor, *args: Any) -> Tensor:
    p = Mixer(*args)
    return _step(conv_state, state, z, *(p if p.cu_seqlens is None else _on_device(p)))


_step_operator = define_update(
    "wy_layer_step",
    f"Tensor(a!) conv_state, Tensor(b!) state, Tensor z, {schema(Mixer)}",
    _run_step,
    lambda conv_state, state, z, *p: Mixer(*p).qkv.new_empty(z.shape),
    "a fused decode step has no gradients",
)


def layer_step(p: Mixer, z: Tensor, conv_state: Tensor, state: Tensor) -> Tensor:
    """The norm's output. There are tokens, and no gradients."""
    args = conv_state, state, z, *p
    return (_run_step if is_plain(args) else _step_operator)(*args)
