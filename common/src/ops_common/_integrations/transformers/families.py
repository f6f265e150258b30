"""The model families that use a delta rule, and which of their names are replaced."""

import functools
import importlib
import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from ops_common._integrations.patch import Change, wrapped
from ops_common._integrations.transformers import handlers, rollback
from ops_common._integrations.transformers.adapters import functions, norm_forward
from ops_common._integrations.transformers.calls import intercept
from ops_common._integrations.transformers.rule import Rule
from ops_common._runtime.backends import Backend


class Family(NamedTuple):
    rule: Rule
    name: str
    module: ModuleType
    text_model: type[Any]
    """The class that holds the decoder layers."""
    linear_layer: type[Any]


def tested_names(rule: Rule) -> list[str]:
    """Those of the tested families that the installed release has."""
    return [name for name in rule.tested if importlib.util.find_spec(f"transformers.models.{name}")]


def untested_names(rule: Rule) -> list[str]:
    """The installed release's other families whose source uses the rule."""
    folder = Path(importlib.import_module("transformers.models").__path__[0])
    files = [path for path in folder.glob("*/modeling_*.py") if path.parent.name not in rule.tested]
    marker = rule.functions[0].removeprefix("torch_").removeprefix("chunk_").encode()
    return sorted({path.parent.name for path in files if marker in path.read_bytes()})


def _require(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise RuntimeError(f"cannot patch transformers: {owner.__name__} has no {name}")
    return getattr(owner, name)


def _classes(module: ModuleType) -> list[type[Any]]:
    classes = [x for x in vars(module).values() if isinstance(x, type)]
    return [x for x in classes if x.__module__ == module.__name__]


def load(rule: Rule, name: str) -> Family:
    module = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    for function in functions(rule):
        _require(module, function)
    layers = [x for x in _classes(module) if x.__name__.endswith(rule.layer_names)]
    if len(layers) != 1:
        raise RuntimeError(
            f"cannot patch transformers: {module.__name__} has {len(layers)} linear layer classes"
        )
    prefix = re.sub(f"({'|'.join(rule.layer_names)})$", "", layers[0].__name__)
    text_model = getattr(module, f"{prefix}TextModel", None) or _require(module, f"{prefix}Model")
    return Family(rule, name, module, text_model, layers[0])


def _fused(family: Family, backend: Backend) -> Iterator[Change]:
    """It leaves alone a `forward` that other code has put in a class."""
    (norm,) = (x for x in _classes(family.module) if x.__name__.endswith("RMSNormGated"))

    def is_stock(method: Any) -> bool:
        """Or our own. The `kernels` package wraps it only to pick the functions that we replace."""
        package = getattr(method, "__globals__", {}).get("__name__", "").partition(".")[0]
        inner = not hasattr(method, "__wrapped__") or is_stock(method.__wrapped__)
        return inner and package in ("transformers", "kernels", "ops_common")

    if is_stock(norm.forward):
        ours = norm_forward(backend, norm.forward)
        yield norm, "forward", ours
        yield norm, "_seqops_norm", ours
        if family.rule.layer_forward and is_stock(family.linear_layer.forward):
            forward = functools.partial(family.rule.layer_forward, backend, norm)
            yield family.linear_layer, "_seqops_forward", staticmethod(forward)


def changes(families: list[Family], backend: Backend, fuse: bool = False) -> Iterator[Change]:
    """`fuse` skips the layers' own code, so it is only for releases whose code has been read."""
    caches = importlib.import_module("transformers.cache_utils")
    for name, wrap in [
        ("Cache", rollback.cache_crop),
        ("LinearAttentionCacheLayerMixin", rollback.layer_crop),
    ]:
        owner = _require(caches, name)
        yield owner, "crop", wrapped(_require(owner, "crop"), wrap)
    for family in families:
        yield family.module, "_seqops_functions", (adapters := functions(family.rule))
        for name, adapter in adapters.items():
            yield family.module, name, functools.partial(adapter, family.rule, backend)
        if fuse:
            yield from _fused(family, backend)
        yield from intercept(family.text_model, handlers.text_model)
        yield from intercept(family.linear_layer, handlers.linear_layer)
        for owner in _classes(family.module):
            if owner.__name__.endswith("DecoderLayer"):
                yield from intercept(owner, handlers.decoder_layer)
            if method := vars(owner).get("compute_3d_position_ids"):
                yield owner, "compute_3d_position_ids", wrapped(method, handlers.image_positions)
