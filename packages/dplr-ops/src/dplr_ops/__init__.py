"""The diagonal-plus-low-rank delta rule, RWKV-7 and Kimi Delta Attention."""

from typing import TYPE_CHECKING

from ops_common._runtime.exports import lazy_exports

if TYPE_CHECKING:
    from dplr_ops import compat, nn
    from dplr_ops._integrations.fla import patch_fla
    from dplr_ops._integrations.transformers import patch_transformers
    from dplr_ops._ops.chunk import chunk_dplr_delta_rule, chunk_rwkv7
    from dplr_ops._ops.fused_recurrent import (
        fused_mul_recurrent_rwkv7,
        fused_recurrent_dplr_delta_rule,
        fused_recurrent_rwkv7,
    )
    from dplr_ops._ops.kda import chunk_kda, fused_recurrent_kda
    from ops_common._modules.conv import causal_conv1d
    from ops_common._modules.norm import l2norm, rms_norm_gated

__all__ = [
    "causal_conv1d",
    "chunk_dplr_delta_rule",
    "chunk_kda",
    "chunk_rwkv7",
    "compat",
    "fused_mul_recurrent_rwkv7",
    "fused_recurrent_dplr_delta_rule",
    "fused_recurrent_kda",
    "fused_recurrent_rwkv7",
    "l2norm",
    "nn",
    "patch_fla",
    "patch_transformers",
    "rms_norm_gated",
]

__getattr__, __dir__ = lazy_exports(
    globals(),
    chunk_dplr_delta_rule="_ops.chunk",
    chunk_rwkv7="_ops.chunk",
    fused_mul_recurrent_rwkv7="_ops.fused_recurrent",
    fused_recurrent_dplr_delta_rule="_ops.fused_recurrent",
    fused_recurrent_rwkv7="_ops.fused_recurrent",
    chunk_kda="_ops.kda",
    fused_recurrent_kda="_ops.kda",
    patch_fla="_integrations.fla",
    patch_transformers="_integrations.transformers",
)
