"""The registry's entry point. It must not import torch."""

from opregistry import OpSpec, hookimpl
from ops_common._runtime.exports import op_specs

_SUMMARIES = {
    "chunk_gated_delta_rule": "The gated delta rule, for training and prefill",
    "fused_recurrent_gated_delta_rule": "The gated delta rule, for decoding",
    "wy_prepare": "The WY representation of each chunk of a gated delta rule",
}


@hookimpl
def opregistry_ops() -> list[OpSpec]:
    return op_specs("wy_ops", _SUMMARIES, head_size=128)
