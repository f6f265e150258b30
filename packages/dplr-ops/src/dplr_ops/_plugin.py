"""The registry's entry point. It must not import torch."""

from opregistry import OpSpec, hookimpl
from ops_common._runtime.exports import op_specs

_SUMMARIES = {
    "chunk_dplr_delta_rule": "The diagonal-plus-low-rank delta rule, for training and prefill",
    "chunk_rwkv7": "RWKV-7's time mixing, for training and prefill",
    "fused_mul_recurrent_rwkv7": "RWKV-7 for decoding, from a unit key and a rate",
    "fused_recurrent_dplr_delta_rule": "The diagonal-plus-low-rank delta rule, for decoding",
    "fused_recurrent_rwkv7": "RWKV-7's time mixing, for decoding",
}
_KDA = {
    "chunk_kda": "Kimi Delta Attention, for training and prefill",
    "fused_recurrent_kda": "Kimi Delta Attention, for decoding",
}


@hookimpl
def opregistry_ops() -> list[OpSpec]:
    return op_specs("dplr_ops", _SUMMARIES, head_size=64) + op_specs(
        "dplr_ops", _KDA, head_size=128
    )
