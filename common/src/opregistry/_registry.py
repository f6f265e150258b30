"""The process's table of ops, filled from entry points at first use."""

import contextlib
import difflib
import functools
import pkgutil
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

from opregistry._plugins import GROUP, OpSpec, collect

_OUR_PACKAGES = {
    **dict.fromkeys(["eva_agg", "eva_attention", "eva_decode", "eva_prep_kv"], "eva-ops"),
    **dict.fromkeys(["chunk_gated_delta_rule", "wy_prepare"], "wy-ops"),
    "fused_recurrent_gated_delta_rule": "wy-ops",
    **dict.fromkeys(["chunk_dplr_delta_rule", "chunk_rwkv7"], "dplr-ops"),
    **dict.fromkeys(["fused_recurrent_dplr_delta_rule", "fused_recurrent_rwkv7"], "dplr-ops"),
    **dict.fromkeys(["fused_mul_recurrent_rwkv7", "chunk_kda", "fused_recurrent_kda"], "dplr-ops"),
}


def _how_to_get(name: str) -> str:
    # A bare package name would send the user to a public index, where anyone can register it.
    return f"install {_OUR_PACKAGES[name]} from the seqops repository"


@dataclass
class Registry:
    offers: dict[str, list[tuple[str, OpSpec]]] = field(default_factory=dict)
    """For each name, every provider with its spec. More than one is a conflict."""
    broken: list[str] = field(default_factory=list)
    """What went wrong with each distribution or plugin that could not be loaded."""

    def add(self, provider: str, specs: list[OpSpec]) -> None:
        for op in specs:
            offers = self.offers.setdefault(op.name, [])
            if all(op != known for _, known in offers):
                offers.append((provider, op))

    @contextlib.contextmanager
    def noting(self, problem: str) -> Iterator[None]:
        """Record an error under `broken` instead of raising it."""
        try:
            yield
        except (Exception, SystemExit) as error:
            self.broken.append(f"{problem} ({type(error).__name__}: {error})")

    def explain_missing(self, name: str) -> str:
        reasons = [f"no op is named {name!r}"]
        if name in _OUR_PACKAGES:
            reasons.append(f"{_how_to_get(name)} to get it")
        elif close := difflib.get_close_matches(name, {*self.offers, *_OUR_PACKAGES}):
            hints = [n if n in self.offers else f"{n} ({_how_to_get(n)})" for n in close]
            reasons.append(f"close matches: {', '.join(hints)}")
        return "; ".join(reasons + self.broken)


def _distributions() -> Iterator[tuple[str, metadata.Distribution]]:
    """Each with its name. Of two with one name, only the first on `sys.path` counts."""
    seen = set()
    for distribution in metadata.distributions():
        try:
            name = distribution.name
            key = re.sub(r"[-_.]+", "-", name).lower()
        except Exception:
            yield f"a nameless distribution in {distribution.locate_file('')}", distribution
            continue
        if key not in seen:
            seen.add(key)
            yield name, distribution


@functools.cache
def installed() -> Registry:
    registry = Registry()
    # `metadata.entry_points()` would raise if any distribution's file is malformed.
    for name, distribution in _distributions():
        with registry.noting(f"the entry_points.txt of {name} cannot be read"):
            for entry in distribution.entry_points.select(group=GROUP):
                with registry.noting(f"the plugin of {name} failed to load"):
                    registry.add(name, collect(entry.load()))
    return registry


def names() -> list[str]:
    """The names of all registered ops, sorted."""
    return sorted(installed().offers)


def spec(name: str) -> OpSpec:
    """An op's description. Raises `LookupError` if no plugin provides `name`, or several do."""
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, got {type(name).__name__}")
    offers = installed().offers.get(name)
    if not offers:
        raise LookupError(installed().explain_missing(name))
    if len(offers) > 1:
        providers = " and ".join(provider for provider, _ in offers)
        raise LookupError(f"the op {name!r} is provided by {providers}; uninstall one")
    return offers[0][1]


def get(name: str) -> Callable[..., Any]:
    """The op itself, with no wrapper around it."""
    target = spec(name).target
    try:
        return pkgutil.resolve_name(target)
    except (Exception, SystemExit) as error:
        provider = installed().offers[name][0][0]
        # A malformed entry_points.txt also stops torch's import, with an error that names no file.
        reasons = [f"the op {name!r} of {provider} failed to load: {error}", *installed().broken]
        raise ImportError("; ".join(reasons)) from error


def register(plugin: object) -> None:
    """Add the ops of a module or object that has an `opregistry_ops` hook, to this process.

    If one of their names is taken, this raises `ValueError` and adds none.
    """
    provider = getattr(plugin, "__name__", type(plugin).__name__)
    specs = collect(plugin)
    trial = Registry({name: list(offers) for name, offers in installed().offers.items()})
    trial.add(provider, specs)
    for op in specs:
        if len(offers := trial.offers[op.name]) > 1:
            raise ValueError(f"{provider} offers {op.name!r}, which {offers[0][0]} provides")
    installed().add(provider, specs)
