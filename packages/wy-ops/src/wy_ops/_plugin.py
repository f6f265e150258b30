"""The registry's entry point. It must not import torch."""

from opregistry import OpSpec, hookimpl

_SUMMARIES = {
    "chunk_gated_delta_rule": "The gated delta rule, for training and prefill",
    "wy_prepare": "The WY representation of each chunk of a gated delta rule",
}


@hookimpl
def opregistry_ops() -> list[OpSpec]:
    return [
        OpSpec(
            name=name,
            summary=summary,
            target=f"wy_ops:{name}",
            reference=f"wy_ops._reference:{name}",
            example=f"wy_ops._examples:{name}",
        )
        for name, summary in _SUMMARIES.items()
    ]
