"""A random model of any family that is small enough to run in a moment on the CPU."""

import importlib
from typing import Any

import torch

from wy_ops._integrations.transformers.families import Family
from wy_ops._integrations.transformers.packing import ngrams_take_documents

VOCABULARY = 64

# A family takes those that its config has. Every expert and every key is chosen, so that no
# rounding can change a choice.
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 32,
    "head_dim": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "sliding_window": 6,
    "hc_count": 2,
    "hc_lowrank": 8,
    "indexer_n_heads": 8,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 128,
    "indexer_compress_ratio": 4,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "eos_token_id": None,
}
_MOST_PARAMETERS = 10**7


def tiny_config(family: Family, **changes: Any) -> Any:
    kind = family.text_model.config_class
    settings: dict[str, Any] = {name: x for name, x in _SIZES.items() if hasattr(kind, name)}
    layers = ["linear_attention", "full_attention", "linear_attention"]
    if "sliding_window" in settings:
        layers.append("sliding_attention")
    if "num_experts" in settings:
        settings["experts_implementation"] = "eager"
    if hasattr(kind, "ple_layer_ids") and ngrams_take_documents():
        settings |= {"ple_layer_ids": [1], "eos_token_id": 0}
    settings |= {"layer_types": layers} | changes
    return kind(**settings, num_hidden_layers=len(settings["layer_types"]))


def remembering(model: Any) -> Any:
    """The initial decay forgets within a token or two, which would hide a wrong state."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.detach().fill_(-3)
    return model.eval()


def tiny_model(family: Family, **changes: Any) -> Any:
    """It has a language head, and draws its weights from the global generator."""
    build = importlib.import_module("transformers").AutoModelForCausalLM.from_config
    with torch.device("meta"):
        size = build(tiny_config(family, **changes)).num_parameters()
    if size > _MOST_PARAMETERS:
        raise RuntimeError(f"its config has sizes that are not known here: {size:,} parameters")
    model = build(tiny_config(family, **changes), dtype=torch.float32)
    model.generation_config.eos_token_id = None
    return remembering(model)
