"""A random model of any family that is small enough to run in a moment on the CPU."""

import importlib
from typing import Any

import torch

from ops_common._integrations.transformers.families import Family
from ops_common._integrations.transformers.packing import has_compression_mask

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
# For the families whose full attention is multi-head latent attention.
_LATENT_SIZES = {
    "num_key_value_heads": 2,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "linear_num_heads": 2,
    "linear_head_dim": 16,
    "num_local_experts": 2,
    "n_routed_experts": 2,
    "n_group": 1,
    "topk_group": 1,
    "num_mtp_layers": 0,
    "hc_mult": 2,
    "index_n_heads": 8,
    "index_head_dim": 16,
    "index_topk": 128,
    "index_kpool": 4,
    "bos_token_id": None,
}
_VISION_SIZES = {"depth": 1, "num_heads": 2} | dict.fromkeys(
    ["hidden_size", "out_hidden_size", "intermediate_size", "projection_intermediate_size"], 32
)
_MOST_PARAMETERS = 10**7


def tiny_config(family: Family, **changes: Any) -> Any:
    kind = family.text_model.config_class
    sizes = _SIZES | _LATENT_SIZES if hasattr(kind, "kv_lora_rank") else _SIZES
    settings: dict[str, Any] = {name: x for name, x in sizes.items() if hasattr(kind, name)}
    layers = ["linear_attention", "full_attention", "linear_attention"]
    if "sliding_window" in settings:
        layers.append("sliding_attention")
    if "moe_intermediate_size" in settings:
        settings["experts_implementation"] = "eager"
    if hasattr(kind, "ple_layer_ids") and has_compression_mask():
        settings |= {"ple_layer_ids": [1], "eos_token_id": 0}
    settings |= {"layer_types": layers} | changes
    return kind(**settings, num_hidden_layers=len(settings["layer_types"]))


def _is_bounded(model: Any, parameter: str) -> bool:
    """Whether this parameter belongs to a gate of KDA that has a lower bound."""
    gate = model.get_submodule(parameter.rpartition(".")[0])
    return bool(getattr(gate, "safe_gate", None) or getattr(gate, "safe_gate_lower_bound", None))


def remembering(model: Any) -> Any:
    """The initial decay forgets within a token or two, which would hide a wrong state."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.detach().fill_(-3)
        if name.endswith("forget_gate.dt_bias"):
            parameter.detach().fill_(-60 if _is_bounded(model, name) else 0)
    return model.eval()


def _with_head(family: Family, config: Any, **options: Any) -> Any:
    """GLM-5-Next has a language head only on its multimodal model."""
    transformers = importlib.import_module("transformers")
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM.from_config(config, **options)
    whole = transformers.AutoConfig.for_model(
        family.name, text_config=config, vision_config=dict(_VISION_SIZES)
    )
    return transformers.AutoModelForImageTextToText.from_config(whole, **options)


def tiny_model(family: Family, **changes: Any) -> Any:
    """It has a language head, and draws its weights from the global generator."""
    with torch.device("meta"):
        size = _with_head(family, tiny_config(family, **changes)).num_parameters()
    if size > _MOST_PARAMETERS:
        raise RuntimeError(f"its config has sizes that are not known here: {size:,} parameters")
    model = _with_head(family, tiny_config(family, **changes), dtype=torch.float32)
    model.generation_config.eos_token_id = None
    return remembering(model)
