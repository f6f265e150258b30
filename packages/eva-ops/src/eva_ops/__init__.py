"""EVA attention, as in EvaByte."""

from typing import TYPE_CHECKING

from ops_common._runtime.exports import lazy_exports

if TYPE_CHECKING:
    from eva_ops import compat, nn
    from eva_ops._cache import EvaCache
    from eva_ops._integrations.evabyte import patch_evabyte
    from eva_ops._ops.agg import eva_agg
    from eva_ops._ops.attention import eva_attention
    from eva_ops._ops.decode import eva_decode
    from eva_ops._ops.prep_kv import eva_prep_kv
    from eva_ops._ops.shards import cp_shard, cp_unshard

__all__ = [
    "EvaCache",
    "compat",
    "cp_shard",
    "cp_unshard",
    "eva_agg",
    "eva_attention",
    "eva_decode",
    "eva_prep_kv",
    "nn",
    "patch_evabyte",
]

__getattr__, __dir__ = lazy_exports(
    globals(),
    EvaCache="_cache",
    cp_shard="_ops.shards",
    cp_unshard="_ops.shards",
    eva_agg="_ops.agg",
    eva_attention="_ops.attention",
    eva_decode="_ops.decode",
    eva_prep_kv="_ops.prep_kv",
    patch_evabyte="_integrations.evabyte",
)
