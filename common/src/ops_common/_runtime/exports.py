"""How a package offers its ops, so that the registry can list them without importing torch."""

import importlib
from collections.abc import Callable
from typing import Any

from opregistry import OpSpec

COMMON_OPS = {
    "causal_conv1d": "ops_common._modules.conv",
    "l2norm": "ops_common._modules.norm",
    "rms_norm_gated": "ops_common._modules.norm",
}


def op_specs(package: str, summaries: dict[str, str], head_size: int) -> list[OpSpec]:
    """For ops whose reference and example have the op's name, in `_reference` and `_examples`."""
    return [
        OpSpec(
            name=name,
            summary=summary,
            target=f"{package}:{name}",
            reference=f"{package}._reference:{name}",
            example=f"{package}._examples:{name}",
            head_size=head_size,
        )
        for name, summary in summaries.items()
    ]


def lazy_exports(
    namespace: dict[str, Any], **modules: str
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`, given the module that holds each function.

    The other names in its `__all__` are submodules, or the common ops.
    """
    package = namespace["__name__"]

    def load(name: str) -> Any:
        if name not in namespace["__all__"]:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        path = COMMON_OPS.get(name) or f"{package}.{modules.get(name, name)}"
        module = importlib.import_module(path)
        namespace[name] = getattr(module, name) if name in modules | COMMON_OPS else module
        return namespace[name]

    return load, lambda: sorted({*namespace, *namespace["__all__"]})
