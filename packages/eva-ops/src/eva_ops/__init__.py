"""EVA attention, as in EvaByte."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from eva_ops import compat
    from eva_ops._agg import eva_agg
    from eva_ops._attention import eva_attention
    from eva_ops._prep_kv import eva_prep_kv

__all__ = ["compat", "eva_agg", "eva_attention", "eva_prep_kv"]

# Loaded at first use, so that the registry can list the ops without importing torch.
_MODULES = {"eva_agg": "_agg", "eva_attention": "_attention", "eva_prep_kv": "_prep_kv"}


def __getattr__(name: str) -> Any:
    if name == "compat":
        return importlib.import_module("eva_ops.compat")
    if name not in _MODULES:
        raise AttributeError(f"module 'eva_ops' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"eva_ops.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
