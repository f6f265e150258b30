"""The WY representation and the gated delta rule, as in Qwen3.5, Qwen3-Next and OLMo hybrid."""

from typing import TYPE_CHECKING

from ops_common._runtime.exports import lazy_exports

if TYPE_CHECKING:
    from ops_common._modules.conv import causal_conv1d
    from ops_common._modules.norm import l2norm, rms_norm_gated
    from wy_ops import compat, nn
    from wy_ops._integrations.fla import patch_fla
    from wy_ops._integrations.transformers import patch_transformers
    from wy_ops._ops.chunk import chunk_gated_delta_rule
    from wy_ops._ops.fused_recurrent import fused_recurrent_gated_delta_rule
    from wy_ops._ops.prepare import wy_prepare

__all__ = [
    "causal_conv1d",
    "chunk_gated_delta_rule",
    "compat",
    "fused_recurrent_gated_delta_rule",
    "l2norm",
    "nn",
    "patch_fla",
    "patch_transformers",
    "rms_norm_gated",
    "wy_prepare",
]

__getattr__, __dir__ = lazy_exports(
    globals(),
    chunk_gated_delta_rule="_ops.chunk",
    fused_recurrent_gated_delta_rule="_ops.fused_recurrent",
    patch_fla="_integrations.fla",
    patch_transformers="_integrations.transformers",
    wy_prepare="_ops.prepare",
)
