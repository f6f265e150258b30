"""The diagonal-plus-low-rank delta rule, and RWKV-7."""

from typing import TYPE_CHECKING

from ops_common._runtime.exports import lazy_exports

if TYPE_CHECKING:
    from dplr_ops import compat, nn
    from dplr_ops._integrations.fla import patch_fla
    from dplr_ops._ops.chunk import chunk_dplr_delta_rule, chunk_rwkv7
    from dplr_ops._ops.fused_recurrent import (
        fused_mul_recurrent_rwkv7,
        fused_recurrent_dplr_delta_rule,
        fused_recurrent_rwkv7,
    )
    from ops_common._modules.conv import causal_conv1d
    from ops_common._modules.norm import l2norm, rms_norm_gated

__all__ = [
    "causal_conv1d",
    "chunk_dplr_delta_rule",
    "chunk_rwkv7",
    "compat",
    "fused_mul_recurrent_rwkv7",
    "fused_recurrent_dplr_delta_rule",
    "fused_recurrent_rwkv7",
    "l2norm",
    "nn",
    "patch_fla",
    "rms_norm_gated",
]

__getattr__, __dir__ = lazy_exports(
    globals(),
    chunk_dplr_delta_rule="_ops.chunk",
    chunk_rwkv7="_ops.chunk",
    fused_mul_recurrent_rwkv7="_ops.fused_recurrent",
    fused_recurrent_dplr_delta_rule="_ops.fused_recurrent",
    fused_recurrent_rwkv7="_ops.fused_recurrent",
    patch_fla="_integrations.fla",
)
