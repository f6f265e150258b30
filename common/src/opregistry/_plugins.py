"""What a plugin provides, and asking one for it."""

import dataclasses
from collections.abc import Iterable

import pluggy

GROUP = "opregistry"

hookimpl = pluggy.HookimplMarker(GROUP)
_hookspec = pluggy.HookspecMarker(GROUP)


@dataclasses.dataclass(frozen=True, kw_only=True)
class OpSpec:
    """One op. Its functions are `"module:name"` strings, imported only when they are needed."""

    name: str
    summary: str
    target: str
    """The op."""
    reference: str
    """A plain implementation with the same arguments (but no `backend`), to be run in float64."""
    example: str
    """A function `(sizes, dtype) -> Example`; see `ops_common.testing`."""
    head_size: int = 64
    """The head size at which `check` runs the op on a GPU: the one that it is tuned for."""

    def __post_init__(self) -> None:
        for field, value in dataclasses.asdict(self).items():
            kind, named = (int, "an integer") if field == "head_size" else (str, "a string")
            if not isinstance(value, kind):
                raise TypeError(f"OpSpec.{field} must be {named}, got {type(value).__name__}")
            if field in ("target", "reference", "example") and ":" not in str(value):
                raise ValueError(f"OpSpec.{field} must look like 'module:name', got {value!r}")


class _Hooks:
    @_hookspec
    def opregistry_ops(self) -> Iterable[OpSpec]:  # type: ignore[empty-body]
        """The ops that this plugin provides."""


def collect(plugin: object) -> list[OpSpec]:
    """A plugin's ops. Each plugin gets a manager of its own, so that it fails alone."""
    manager = pluggy.PluginManager(GROUP)
    manager.add_hookspecs(_Hooks)
    manager.register(plugin)
    manager.check_pending()
    if not manager.hook.opregistry_ops.get_hookimpls():
        raise TypeError(f"a plugin needs `opregistry_ops` marked with @hookimpl, got {plugin!r}")
    specs = [spec for result in manager.hook.opregistry_ops() for spec in result]
    for spec in specs:
        if not isinstance(spec, OpSpec):
            raise TypeError(f"opregistry_ops must return OpSpecs, got {spec!r}")
    return specs
