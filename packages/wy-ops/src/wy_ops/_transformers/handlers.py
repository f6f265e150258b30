"""What the patch does around a call of a text model, a decoder layer and a linear layer."""

from collections.abc import Callable
from typing import Any

from wy_ops._transformers import rollback
from wy_ops._transformers.adapters import VISIT, Visit
from wy_ops._transformers.masks import without_ids
from wy_ops._transformers.packing import READ, cache_of, layer_call, model_call

_Run = Callable[[dict[str, Any]], Any]

_POSITIONS = "wy_ops_position_ids"


def text_model(model: Any, run: _Run, call: dict[str, Any]) -> Any:
    return run(model_call(model, call))


def decoder_layer(layer: Any, run: _Run, call: dict[str, Any]) -> Any:
    """Called without its model, as in a pipeline, it would not show its linear layer positions."""
    if READ not in call and hasattr(layer, "linear_attn"):
        call = call | {_POSITIONS: call.get("position_ids")}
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
    output = run(call | {VISIT: visit})
    if past is not None and cached is not None:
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
