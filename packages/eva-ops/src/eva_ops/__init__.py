"""EVA attention, as in EvaByte."""

from typing import TYPE_CHECKING

from ops_common._exports import lazy_exports

if TYPE_CHECKING:
    from eva_ops import compat
    from eva_ops._agg import eva_agg
    from eva_ops._attention import eva_attention
    from eva_ops._cache import EvaCache
    from eva_ops._decode import eva_decode
    from eva_ops._evabyte import patch_evabyte
    from eva_ops._prep_kv import eva_prep_kv

__all__ = [
    "EvaCache",
    "compat",
    "eva_agg",
    "eva_attention",
    "eva_decode",
    "eva_prep_kv",
    "patch_evabyte",
]

__getattr__, __dir__ = lazy_exports(
    globals(),
    EvaCache="_cache",
    eva_agg="_agg",
    eva_attention="_attention",
    eva_decode="_decode",
    eva_prep_kv="_prep_kv",
    patch_evabyte="_evabyte",
)
