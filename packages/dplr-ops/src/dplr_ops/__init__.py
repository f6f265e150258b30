"""The diagonal-plus-low-rank delta rule, and RWKV-7."""

from typing import TYPE_CHECKING

from ops_common._runtime.exports import lazy_exports

if TYPE_CHECKING:
    from dplr_ops import compat
    from dplr_ops._ops.chunk import chunk_dplr_delta_rule, chunk_rwkv7
    from dplr_ops._ops.fused_recurrent import fused_recurrent_dplr_delta_rule, fused_recurrent_rwkv7

__all__ = [
    "chunk_dplr_delta_rule",
    "chunk_rwkv7",
    "compat",
    "fused_recurrent_dplr_delta_rule",
    "fused_recurrent_rwkv7",
]

__getattr__, __dir__ = lazy_exports(
    globals(),
    chunk_dplr_delta_rule="_ops.chunk",
    chunk_rwkv7="_ops.chunk",
    fused_recurrent_dplr_delta_rule="_ops.fused_recurrent",
    fused_recurrent_rwkv7="_ops.fused_recurrent",
)
