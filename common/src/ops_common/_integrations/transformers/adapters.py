"""Our ops, with the signatures that transformers' layers call.

The patch binds `rule` and `backend`. A layer passes on every keyword that its model was given, and
most of them are for something else.
"""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ops_common._integrations.transformers.documents import NO_CACHE
from ops_common._integrations.transformers.packing import layer_call
from ops_common._integrations.transformers.rollback import Past
from ops_common._integrations.transformers.rule import Op, Rule
from ops_common._modules.conv import MAX_WIDTH, causal_conv1d
from ops_common._modules.norm import rms_norm_gated
from ops_common._runtime.backends import Backend
from ops_common._runtime.checks import refuse_option
from ops_common._runtime.dtypes import accumulator

NORM_GATES = "silu", "swish", "sigmoid"
VISIT = "seqops_visit"


class Visit:
    """One call of a linear layer. It reaches the adapters as the keyword `VISIT`."""

    def __init__(self, past: Past | None = None, in_place: bool = False) -> None:
        self.past = past
        # Whether nothing will read the cache's state again once the rule has.
        self.in_place = in_place
        self.reached_convolution = False
        self.reached_rule = False


def _rule(
    rule: Rule,
    op: Op,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keywords: dict[str, Any],
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    options |= {name: keywords[name] for name in rule.options if name in keywords}
    # The convolution and the full attention layers would not cross shards.
    for name in ("cp_group", "cp_context"):
        refuse_option(name, keywords.get(name))
    visit = keywords.get(VISIT) or Visit()
    visit.reached_rule = True
    if visit.past is not None:
        visit.past.add(rule, q, k, v, options)
    marks = layer_call(v, keywords)
    offsets = marks.get("cu_seq_lens_q", marks.get("cu_seqlens"))
    if offsets is None:
        return op(q, k, v, **options)
    if options.get("initial_state") is not None or options.get("output_final_state"):
        raise ValueError(NO_CACHE)
    joined = [x.flatten(0, 1)[None] for x in (q, k, v, options.pop("g"), options.pop("beta"))]
    return op(*joined, **options, cu_seqlens=offsets.to(v.device))[0].reshape(v.shape), None


def chunked_rule(
    rule: Rule, backend: Backend, q: Tensor, k: Tensor, v: Tensor, /, **keywords: Any
) -> tuple[Tensor, Tensor | None]:
    return _rule(rule, rule.chunked, q, k, v, keywords, backend=backend)


def recurrent_rule(
    rule: Rule, backend: Backend, q: Tensor, k: Tensor, v: Tensor, /, **keywords: Any
) -> tuple[Tensor, Tensor | None]:
    options: dict[str, Any] = {"backend": backend}
    in_place = VISIT in keywords and keywords[VISIT].in_place
    if in_place and keywords.get("initial_state") is not None and not torch.is_grad_enabled():
        # The cache is about to copy the new state over the old. Updating it as a pool leaves the
        # cache copying a tensor onto itself, which is free.
        options["state_indices"] = torch.arange(v.shape[0], dtype=torch.int32, device=v.device)
    return _rule(rule, rule.recurrent, q, k, v, keywords, **options)


def _dilated(x: Tensor, weight: Tensor, dilation: int, ids: Tensor | None) -> Tensor:
    """The convolutions that `causal_conv1d` does not take, such as that of Qwen4's embeddings."""
    y = x.to(accumulator(x.dtype)) * weight[:, -1]
    for back in range(1, weight.shape[1]):
        shift = back * dilation
        earlier = pad(x, (0, 0, shift, 0))[:, : x.shape[1]]
        if ids is not None:
            earlier = earlier.where((ids.roll(shift, 1) == ids)[..., None], 0)
        y = y.addcmul(earlier, weight[:, -1 - back])
    return y


def convolution(
    rule: Rule,
    backend: Backend,
    x: Tensor,
    /,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **keywords: Any,
) -> Tensor:
    """`x` and the result are `[B, C, T]` views of tensors whose channels are adjacent.

    That is the projection's layout and also the rule's, so neither side copies.
    """
    x = x.transpose(1, 2)
    if VISIT in keywords:
        keywords[VISIT].reached_convolution = True
    marks = layer_call(x, keywords)
    ids, offsets = marks.get("seq_idx"), marks.get("cu_seq_lens_q")
    fused = activation in ("silu", "swish")
    if dilation == 1 and weight.shape[1] <= MAX_WIDTH:
        y, _ = causal_conv1d(
            *(x if offsets is None else x.flatten(0, 1)[None], weight, bias),
            activation="silu" if fused else None,
            cu_seqlens=None if offsets is None else offsets.to(x.device),
            backend=backend,
        )
        y = y.view(x.shape)
    else:
        y, fused = _dilated(x, weight, dilation, None if ids is None else ids.to(x.device)), False
        y = (y if bias is None else y + bias).to(x.dtype)
    if activation is not None and not fused:
        y = importlib.import_module("transformers.activations").ACT2FN[activation](y)
    return y.transpose(1, 2)


def functions(rule: Rule) -> dict[str, Callable[..., Any]]:
    """By the names that the layers look up on every call.

    Transformers' choice of fla, causal-conv1d or a hub kernel is made inside those functions, so it
    is replaced too.
    """
    chunked, recurrent = rule.functions
    return {chunked: chunked_rule, recurrent: recurrent_rule, "causal_conv1d_fn": convolution}


def is_adapted(module: Any) -> bool:
    """Whether a patched family's `functions` are still ours."""
    ours = module._seqops_functions.items()
    return all(getattr(getattr(module, name), "func", None) is x for name, x in ours)


def norm_forward(backend: Backend, stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The gated norm's `forward`, for the calls that run the stock layer's code."""

    def forward(self: Any, hidden_states: Tensor, gate: Tensor) -> Tensor:
        if self.activation not in NORM_GATES or type(self.weight) not in (
            torch.nn.Parameter,
            Tensor,
        ):
            return stock(self, hidden_states, gate)
        return rms_norm_gated(
            *(hidden_states, gate, self.weight, None, self.activation),
            eps=self.variance_epsilon,
            backend=backend,
        )

    return forward
