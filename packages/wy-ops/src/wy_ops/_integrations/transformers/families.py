"""The model families that use the gated delta rule, and which of their names are replaced."""

import functools
import importlib
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from ops_common._integrations.patch import Change, wrapped
from ops_common._runtime.backends import Backend
from wy_ops._integrations.transformers import fusion, handlers, rollback
from wy_ops._integrations.transformers.adapters import FUNCTIONS
from wy_ops._integrations.transformers.calls import intercept

TESTED = (
    "lara_mini",
    "olmo_hybrid",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_next",
    "qwen4",
    "qwen4_exp",
    "qwen4_moe",
)


class Family(NamedTuple):
    name: str
    module: ModuleType
    text_model: type[Any]
    """The class that holds the decoder layers."""
    linear_layer: type[Any]


def tested_names() -> list[str]:
    """Those of the tested families that the installed release has."""
    return [name for name in TESTED if importlib.util.find_spec(f"transformers.models.{name}")]


def untested_names() -> list[str]:
    """The installed release's other families whose source uses the rule."""
    folder = Path(importlib.import_module("transformers.models").__path__[0])
    files = [path for path in folder.glob("*/modeling_*.py") if path.parent.name not in TESTED]
    return sorted({path.parent.name for path in files if b"gated_delta_rule" in path.read_bytes()})


def _require(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise RuntimeError(f"cannot patch transformers: {owner.__name__} has no {name}")
    return getattr(owner, name)


def _classes(module: ModuleType) -> list[type[Any]]:
    classes = [x for x in vars(module).values() if isinstance(x, type)]
    return [x for x in classes if x.__module__ == module.__name__]


def load(name: str) -> Family:
    module = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    for function in FUNCTIONS:
        _require(module, function)
    layers = [x for x in _classes(module) if x.__name__.endswith("GatedDeltaNet")]
    if len(layers) != 1:
        raise RuntimeError(
            f"cannot patch transformers: {module.__name__} has {len(layers)} GatedDeltaNet classes"
        )
    prefix = layers[0].__name__.removesuffix("GatedDeltaNet")
    text_model = getattr(module, f"{prefix}TextModel", None) or _require(module, f"{prefix}Model")
    return Family(name, module, text_model, layers[0])


def _fused(family: Family, backend: Backend) -> Iterator[Change]:
    """It leaves alone a `forward` that other code has put in a class."""
    (norm,) = (x for x in _classes(family.module) if x.__name__.endswith("RMSNormGated"))

    def is_stock(method: Any) -> bool:
        """Or our own. The `kernels` package wraps it only to pick the functions that we replace."""
        package = getattr(method, "__globals__", {}).get("__name__", "").partition(".")[0]
        inner = not hasattr(method, "__wrapped__") or is_stock(method.__wrapped__)
        return inner and package in ("transformers", "kernels", "wy_ops")

    if is_stock(norm.forward):
        ours = fusion.norm_forward(backend, norm.forward)
        yield norm, "forward", ours
        yield norm, "_wy_ops_norm", ours
        if is_stock(family.linear_layer.forward):
            forward = functools.partial(fusion.layer_forward, backend, norm)
            yield family.linear_layer, "_wy_ops_forward", staticmethod(forward)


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
        for name, adapter in FUNCTIONS.items():
            yield family.module, name, functools.partial(adapter, backend)
        if fuse:
            yield from _fused(family, backend)
        yield from intercept(family.text_model, handlers.text_model)
        yield from intercept(family.linear_layer, handlers.linear_layer)
        for owner in _classes(family.module):
            if owner.__name__.endswith("DecoderLayer"):
                yield from intercept(owner, handlers.decoder_layer)
            if method := vars(owner).get("compute_3d_position_ids"):
                yield owner, "compute_3d_position_ids", wrapped(method, handlers.image_positions)
