"""The WY representation and the gated delta rule, as in Qwen3.5, Qwen3-Next and OLMo hybrid."""

from typing import TYPE_CHECKING

from ops_common._exports import lazy_exports

if TYPE_CHECKING:
    from wy_ops import compat
    from wy_ops._delta_rule import chunk_gated_delta_rule
    from wy_ops._prepare import wy_prepare
    from wy_ops._recurrent import fused_recurrent_gated_delta_rule
    from wy_ops._transformers import patch_transformers

__all__ = [
    "chunk_gated_delta_rule",
    "compat",
    "fused_recurrent_gated_delta_rule",
    "patch_transformers",
    "wy_prepare",
]

__getattr__, __dir__ = lazy_exports(
    globals(),
    chunk_gated_delta_rule="_delta_rule",
    fused_recurrent_gated_delta_rule="_recurrent",
    patch_transformers="_transformers",
    wy_prepare="_prepare",
)
