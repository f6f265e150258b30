"""What the patch does around a call of a text model, a decoder layer and a linear layer."""

from collections.abc import Callable
from typing import Any

from ops_common._integrations.transformers import rollback
from ops_common._integrations.transformers.adapters import VISIT, Visit
from ops_common._integrations.transformers.documents import find_documents
from ops_common._integrations.transformers.masks import without_ids
from ops_common._integrations.transformers.packing import READ, cache_of, layer_call, model_call

_Run = Callable[[dict[str, Any]], Any]

_POSITIONS = "seqops_position_ids"
_FLASH_OFFSETS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def text_model(model: Any, run: _Run, call: dict[str, Any]) -> Any:
    return run(model_call(model, call))


def _require_separation(layer: Any, call: dict[str, Any]) -> None:
    """Given no mask, only FlashAttention keeps documents apart, and only by these marks."""
    rows = call["hidden_states"]
    if "flash" in str(layer.self_attn.config._attn_implementation):
        by_offsets = all(call.get(name) is not None for name in _FLASH_OFFSETS)
        if by_offsets or (rows.shape[0] == 1 and call.get("position_ids") is not None):
            return
    if find_documents(rows, call, may_assume=False) is not None:
        raise ValueError(
            f"{type(layer).__name__} is called without its model, so it needs an attention_mask "
            "that separates the packed documents"
        )


def decoder_layer(layer: Any, run: _Run, call: dict[str, Any]) -> Any:
    """There is something to do only if it is called without its model, as in a pipeline."""
    if READ in call:
        return run(call)
    if hasattr(layer, "linear_attn") or getattr(layer, "block_type", None) == "linear_attention":
        # A linear layer is not otherwise shown the positions.
        return run(call | {_POSITIONS: call.get("position_ids")})
    if call.get("attention_mask") is None:
        _require_separation(layer, call)
    return run(call)


def linear_layer(layer: Any, run: _Run, call: dict[str, Any]) -> Any:
    if VISIT in call:
        return run(call)
    if call.get(_POSITIONS) is not None:
        call = call | {"position_ids": call[_POSITIONS]}
    call, cache = layer_call(call["hidden_states"], call), cache_of(call)
    cached = None if cache is None else cache.layers[layer.layer_idx]
    past = None if cached is None else rollback.resume(cached)
    visit = Visit(past, in_place=cached is not None and past is None)
    if past is None or cached is None:
        output = run(call | {VISIT: visit})
    else:
        with rollback.keeping_inputs(cached, layer.conv_kernel_size, call["hidden_states"]):
            output = run(call | {VISIT: visit})
        past.conv_state = cached.conv_states[0] if visit.reached_rule else None
    if call.get("seq_idx") is not None and not (visit.reached_convolution and visit.reached_rule):
        raise ValueError(
            f"{type(layer).__name__} cannot take packed documents: other code has replaced its "
            "forward or its convolution, as a hub kernel does with use_kernels=True"
        )
    return output


def image_positions(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a multimodal model's `compute_3d_position_ids`, which counts by summing the mask."""

    def compute(self: Any, *args: Any, **keywords: Any) -> Any:
        if "attention_mask" in keywords:
            keywords["attention_mask"] = without_ids(keywords["attention_mask"])
        return stock(self, *args, **keywords)

    return compute
