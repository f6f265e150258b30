"""A linear layer's `forward`, with everything between its projections replaced by `mix`.

The projections are still called as modules, so LoRA, quantisation and their hooks work. A call that
this does not cover runs the stock `forward`, in which `adapters` replace the ops one by one.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ops_common._integrations.transformers.adapters import NORM_GATES, VISIT, is_adapted
from ops_common._integrations.transformers.packing import cache_of
from ops_common._integrations.transformers.rule import OPTIONS
from ops_common._modules.conv import MAX_WIDTH
from ops_common._runtime.aliasing import is_expanded
from ops_common._runtime.backends import Backend
from wy_ops._ops.mixer import States, mix
from wy_ops._problems import Mixer


class _Projected(NamedTuple):
    qkv: Tensor
    beta: Tensor
    g: Tensor
    project_gate: Callable[[], Tensor]


def _project(layer: Any, x: Tensor) -> _Projected:
    if hasattr(layer, "in_proj_qkv"):
        qkv, b, a = layer.in_proj_qkv(x), layer.in_proj_b(x), layer.in_proj_a(x)
        return _Projected(qkv, b, a, lambda: layer.in_proj_z(x))
    # Qwen3-Next interleaves its projections by head, and OLMo has three, so both must be joined.
    if hasattr(layer, "in_proj_qkvz"):
        *parts, z, b, a = layer.fix_query_key_value_ordering(
            layer.in_proj_qkvz(x), layer.in_proj_ba(x)
        )
        qkv = torch.cat([part.flatten(2) for part in parts], 2)
        return _Projected(qkv, b, a, lambda: z.flatten(2))
    qkv = torch.cat([layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)], 2)
    return _Projected(qkv, layer.b_proj(x), layer.a_proj(x), lambda: layer.g_proj(x))


def _only_holds_a_weight(module: Any) -> bool:
    """Whether reading its weight, in place of calling it, skips nobody's code."""
    hooked = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
    plain = type(module.weight) in (nn.Parameter, Tensor)
    return plain and not (hooked or module._backward_pre_hooks or "forward" in module.__dict__)


def _still_ours(module: Any, norm_class: Any) -> bool:
    """Whether nobody has since wrapped what the stock `forward` would call."""
    everywhere = nn.modules.module
    if everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks:
        return False
    return is_adapted(module) and norm_class.forward is norm_class._seqops_norm


def _is_stock(layer: Any, norm: Any, norm_class: Any) -> bool:
    conv = layer.conv1d
    if type(conv) is not nn.Conv1d or type(norm) is not norm_class:
        return False
    fits = conv.bias is None and conv.kernel_size[0] <= MAX_WIDTH and norm.activation in NORM_GATES
    unhooked = _only_holds_a_weight(conv) and _only_holds_a_weight(norm)
    return fits and layer.activation in ("silu", "swish") and unhooked


def _step_states(layer: Any, x: Tensor, cache: Any) -> States | None:
    """The cache's states, if this is a decode step that may update them in place."""
    cached = cache.layers[layer.layer_idx]
    own = all(type(y).__module__ == "transformers.cache_utils" for y in (cache, cached))
    if x.shape[1] != 1 or torch.is_grad_enabled() or not own or cached.record_past:
        return None
    if not cached.has_previous_state[0]:
        return None
    conv_state, state = cached.conv_states[0], cached.recurrent_states[0]
    heads = layer.num_v_heads, layer.head_k_dim, layer.head_v_dim
    channels, _, width = layer.conv1d.weight.shape
    fits = state is not None and state.shape == (x.shape[0], *heads)
    fits = fits and conv_state.shape == (x.shape[0], channels, width)
    fits = fits and not is_expanded(conv_state) and not is_expanded(state)
    return (conv_state, state) if fits and conv_state.device == state.device == x.device else None


def layer_forward(
    backend: Backend, norm_class: type, layer: Any, stock: Callable[[], Any], call: dict[str, Any]
) -> Any:
    """`call` has been through `handlers.linear_layer`."""
    x, cache = call["hidden_states"], cache_of(call)
    norm = layer.norm if hasattr(layer, "norm") else layer.o_norm
    states = None if cache is None else _step_states(layer, x, cache)
    unusual = (
        any(name in call for name in (*OPTIONS, "cp_group", "cp_context")) or VISIT not in call
    )
    if unusual or (cache is not None and states is None) or not _is_stock(layer, norm, norm_class):
        return stock()
    if not _still_ours(module := sys.modules[norm_class.__module__], norm_class):
        return stock()

    call[VISIT].reached_convolution = call[VISIT].reached_rule = True
    x, offsets = (
        module.apply_mask_to_padding_states(x, call.get("attention_mask")),
        call.get("cu_seq_lens_q"),
    )

    def packed(part: Tensor) -> Tensor:
        return part if offsets is None else part.flatten(0, 1)[None]

    rows = _project(layer, x)
    p = Mixer(
        qkv=packed(rows.qkv),
        conv_weight=layer.conv1d.weight.squeeze(1),
        g=packed(rows.g),
        beta=packed(rows.beta),
        A_log=layer.A_log,
        dt_bias=layer.dt_bias,
        norm_weight=norm.weight,
        cu_seqlens=None if offsets is None else offsets.to(x.device),
        key=layer.head_k_dim,
        value=layer.head_v_dim,
        allow_neg_eigval=bool(getattr(layer, "allow_neg_eigval", False)),
        eps=float(norm.variance_epsilon),
        swish=norm.activation != "sigmoid",
    )
    y = mix(p, lambda: packed(rows.project_gate()), states, None, backend)
    if hasattr(cache, "increase_count"):  # from 5.25, the cache counts its tokens
        cache.increase_count(layer.layer_idx, 0)
    out_proj = layer.out_proj if hasattr(layer, "out_proj") else layer.o_proj
    return out_proj(y if offsets is None else y[0].unflatten(0, x.shape[:2]))
