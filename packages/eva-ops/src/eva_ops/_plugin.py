"""The registry's entry point. It must not import torch."""

from opregistry import OpSpec, hookimpl
from ops_common._runtime.exports import op_specs

_SUMMARIES = {
    "eva_prep_kv": "Pool each chunk of keys and values into one EVA summary",
    "eva_agg": "Attend to a causal window and to the summaries of earlier windows",
    "eva_attention": "EVA attention as one fused op, with packed documents",
    "eva_decode": "EVA attention with a cache, for prompts and generation",
}


@hookimpl
def opregistry_ops() -> list[OpSpec]:
    return op_specs("eva_ops", _SUMMARIES, head_size=128)
