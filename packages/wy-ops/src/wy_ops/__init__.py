"""The WY representation and the gated delta rule, as in Qwen3.5, Qwen3-Next and OLMo hybrid."""

from typing import TYPE_CHECKING

from ops_common._runtime.exports import lazy_exports

if TYPE_CHECKING:
    from wy_ops import compat
    from wy_ops._integrations.transformers import patch_transformers
    from wy_ops._ops.chunk import chunk_gated_delta_rule
    from wy_ops._ops.fused_recurrent import fused_recurrent_gated_delta_rule
    from wy_ops._ops.prepare import wy_prepare

__all__ = [
    "chunk_gated_delta_rule",
    "compat",
    "fused_recurrent_gated_delta_rule",
    "patch_transformers",
    "wy_prepare",
]

__getattr__, __dir__ = lazy_exports(
    globals(),
    chunk_gated_delta_rule="_ops.chunk",
    fused_recurrent_gated_delta_rule="_ops.fused_recurrent",
    patch_transformers="_integrations.transformers",
    wy_prepare="_ops.prepare",
)
