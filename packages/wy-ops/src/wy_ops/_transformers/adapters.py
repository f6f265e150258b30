"""Our ops, with the signatures that transformers' layers call. The patch binds `backend`.

A layer passes on every keyword that its model was given, and most of them are for something else.
"""

import importlib
import math
from typing import Any

import torch
from torch import Tensor

from ops_common._backend import Backend
from ops_common._checks import refuse_option
from wy_ops._delta_rule import chunk_gated_delta_rule
from wy_ops._recurrent import fused_recurrent_gated_delta_rule
from wy_ops._transformers.convolution import short_convolution
from wy_ops._transformers.packing import NO_CACHE, named_documents

# The keywords that change the rule's result, and so are the op's to obey or refuse.
_OPTIONS = (
    "g",
    "beta",
    "scale",
    "initial_state",
    "output_final_state",
    "use_qk_l2norm_in_kernel",
    "state_v_first",
    "transpose_state_layout",
    "use_gate_in_kernel",
    "A_log",
    "dt_bias",
    "use_beta_sigmoid_in_kernel",
    "allow_neg_eigval",
    "cp_context",
)


def _options(rows: Tensor, keywords: dict[str, Any]) -> dict[str, Any]:
    options = {name: keywords[name] for name in _OPTIONS if name in keywords}
    # The convolution and the full attention layers would not cross shards.
    refuse_option("cp_group", keywords.get("cp_group"))
    documents = named_documents(rows, keywords.get("seq_idx"), keywords.get("cu_seqlens"))
    if documents is not None:
        if options.get("initial_state") is not None or options.get("output_final_state"):
            raise ValueError(NO_CACHE)
        # A total decay empties the state. Unlike offsets, that takes any number of rows, and the
        # host need not learn how many documents there are.
        first = documents != documents.roll(1, 1)
        options["g"] = options["g"].masked_fill(first[..., None], -math.inf)
    return options


def chunked_rule(
    backend: Backend, q: Tensor, k: Tensor, v: Tensor, /, **keywords: Any
) -> tuple[Tensor, Tensor | None]:
    return chunk_gated_delta_rule(q, k, v, **_options(v, keywords), backend=backend)


def recurrent_rule(
    backend: Backend, q: Tensor, k: Tensor, v: Tensor, /, **keywords: Any
) -> tuple[Tensor, Tensor | None]:
    options = _options(v, keywords)
    cached = options.get("initial_state") is not None and options.get("output_final_state")
    if cached and not torch.is_grad_enabled():
        # The cache is about to copy the new state over the old. Updating it as a pool leaves the
        # cache copying a tensor onto itself, which is free.
        options["state_indices"] = torch.arange(v.shape[0], dtype=torch.int32, device=v.device)
    return fused_recurrent_gated_delta_rule(q, k, v, **options, backend=backend)


def convolution(
    backend: Backend,
    x: Tensor,
    /,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **keywords: Any,
) -> Tensor:
    """`x` and the result are `[B, C, T]` views of tensors whose channels are adjacent.

    That is the projection's layout and also the rule's, so neither side copies.
    """
    x = x.transpose(1, 2)
    documents = named_documents(x, keywords.get("seq_idx"), keywords.get("cu_seq_lens_q"))
    fused = bias is None and activation in ("silu", "swish")
    y = short_convolution(x, weight, documents, fused, backend)
    if bias is not None:
        y = y + bias.to(y.dtype)
    if activation is not None and not fused:
        y = importlib.import_module("transformers.activations").ACT2FN[activation](y)
    return y.transpose(1, 2)
