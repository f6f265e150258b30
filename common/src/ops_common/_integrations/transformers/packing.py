"""Rewriting a call so that every layer knows where the documents are.

Each kind of layer reads its own mark. The convolution takes `seq_idx`. The rule, FlashAttention and
Qwen4's sparse attention take `cu_seq_lens_q`, and other attention takes a mask. So the documents
are found once, and the call is given all three in place of whatever marked them.
"""

import sys
from typing import Any

import torch
from torch import Tensor

from ops_common._integrations.transformers.documents import (
    NO_CACHE,
    OFFSET_NAMES,
    Documents,
    find_documents,
)
from ops_common._integrations.transformers.masks import without_ids
from ops_common._integrations.transformers.values import readable

# A call with this keyword has been rewritten. Transformers hands it down to every layer.
READ = "seqops_read"

_MARKS = ("seq_idx", *OFFSET_NAMES, "max_length_q", "max_length_k")


def cache_of(call: dict[str, Any]) -> Any:
    for name in ("cache", "past_key_values", "cache_params"):
        if call.get(name) is not None:
            return call[name]
    return None


def _marked(call: dict[str, Any], documents: Documents | None) -> dict[str, Any]:
    call = {name: value for name, value in call.items() if name not in _MARKS} | {READ: True}
    if documents is not None:
        return call | {
            "seq_idx": documents.ids,
            "cu_seq_lens_q": documents.offsets,
            "attention_mask": None,
        }
    return call


def _plain(call: dict[str, Any], rows: Tensor) -> dict[str, Any]:
    call = _marked(call, None)
    if call.get("attention_mask") is not None and rows.shape[1] > 1:
        call["attention_mask"] = without_ids(call["attention_mask"])
    return call


def layer_call(rows: Tensor, call: dict[str, Any]) -> dict[str, Any]:
    """The arguments for a linear layer, or a part of one, that is called without its model."""
    if call.get(READ):
        return call
    cache = cache_of(call)
    documents = find_documents(rows, call, cache, may_assume=cache is None)
    return _plain(call, rows) if documents is None else _marked(call, documents)


def _counted(first: Tensor) -> Tensor:
    """Positions that start from 0 wherever `first [B, T]` is True."""
    index = torch.arange(first.shape[1], device=first.device)
    return index - (index * first).cummax(1).values


def _mask_makers(config: Any) -> dict[str, Any]:
    makers = sys.modules["transformers.masking_utils"].LAYER_PATTERN_TO_MASK_FUNCTION_MAPPING
    return {kind: makers[kind] for kind in config.layer_types if kind != "linear_attention"}


def _takes_offsets(maker: Any) -> bool:
    """Whether this makes Qwen4's or GLM's sparse attention mask, which reads no positions."""
    masking = sys.modules["transformers.masking_utils"]
    return maker is getattr(masking, "create_compression_mask", None)


def has_compression_mask() -> bool:
    """From 5.26. Only then do Qwen4's n-grams and GLM's sparse attention see documents."""
    return hasattr(sys.modules["transformers.masking_utils"], "create_compression_mask")


def obstacle(model: Any, call: dict[str, Any], batch: int) -> str | None:
    """Why a part of this model would mix packed documents, if one would."""
    config = model.config
    masked = sys.modules["transformers.masking_utils"].ALL_MASK_ATTENTION_FUNCTIONS
    if config._attn_implementation not in masked._global_mapping:
        return f"the attention {config._attn_implementation!r} has no mask function registered"
    if call.get("is_causal") is False or getattr(config, "is_causal", True) is False:
        return "is_causal is False"
    if hasattr(config, "index_kpool") and not has_compression_mask():
        return "its sparse attention mixes them before transformers 5.26"
    if batch > 1 and any(_takes_offsets(maker) for maker in _mask_makers(config).values()):
        return "its sparse attention separates them only in a batch of 1, so join the rows"
    if getattr(config, "ple_layer_ids", None) and not has_compression_mask():
        return "its n-gram embeddings (ple_layer_ids) mix them before transformers 5.26"
    return None


def _attention_masks(model: Any, documents: Documents, positions: Tensor) -> dict[str, Any]:
    # Only its first two sizes, its type and its device are read.
    like = positions.new_empty((*positions.shape, 0), dtype=model.embed_tokens.weight.dtype)
    masks = {"linear_attention": None}
    for kind, maker in _mask_makers(model.config).items():
        if _takes_offsets(maker):
            masks[kind] = maker(model.config, like, None, cu_seq_lens_q=documents.offsets)
        else:
            masks[kind] = maker(model.config, like, None, None, position_ids=positions)
    return masks


def _caches(model: Any, call: dict[str, Any]) -> bool:
    if model.gradient_checkpointing and model.training and torch.is_grad_enabled():
        return False
    return model.config.use_cache if call.get("use_cache") is None else call["use_cache"]


def model_call(model: Any, call: dict[str, Any]) -> dict[str, Any]:
    """The arguments for `model`, which holds the decoder layers."""
    rows = call.get("inputs_embeds") if call.get("input_ids") is None else call["input_ids"]
    if rows is None or call.get(READ):
        return call
    cache = cache_of(call)
    uncached = cache is None and not _caches(model, call)
    # GLM's sparse attention branches on the number of documents, which a graph would not know.
    may_assume = (
        uncached
        and not hasattr(model.config, "index_kpool")
        and torch.compiler.is_compiling()
        and not obstacle(model, call, rows.shape[0])
    )
    window = getattr(model.config, "sliding_window", None)
    documents = find_documents(rows, call, cache, window, may_assume)
    if documents is None:
        return _plain(call, rows)
    if call.get("use_cache") and not uncached:
        raise ValueError(NO_CACHE)
    if reason := obstacle(model, call, rows.shape[0]):
        raise ValueError(f"{type(model).__name__} cannot take packed documents: {reason}")

    positions, first = call.get("position_ids"), documents.first
    if positions is None:
        positions = _counted(first)
    elif uncached and call.get("attention_mask") is None:
        # In such a call transformers' masks also stop at a jump in the text's positions. They
        # would for the document alone, so they do here.
        text = positions[0] if positions.dim() == 3 and positions.shape[0] == 4 else positions
        if text.dim() == 2:
            first = first | torch.nn.functional.pad(text.to(first.device).diff() != 1, (1, 0))
    longest = int(documents.offsets.diff().max()) if readable(first) else rows.shape[1]
    return _marked(call, documents) | {
        "attention_mask": _attention_masks(model, documents, _counted(first)),
        "position_ids": positions,
        "use_cache": False,
        "cu_seq_lens_k": documents.offsets,
        "max_length_q": longest,
        "max_length_k": longest,
    }
