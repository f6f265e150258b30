"""Launch settings by architecture and shared memory: the stand-in for run-time autotuning."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import opregistry
from ops_common._runtime import gpu


@dataclass(frozen=True)
class Config:
    resident: int
    """Rows of the tile that a program keeps."""
    streamed: int
    """Rows of each tile that its loop goes through."""
    warps: int
    stages: int
    descriptors: bool = False
    """Load through tensor descriptors (TMA, on sm_90 and later), not pointers."""
    registers: int | None = None
    """A limit for each thread on NVIDIA cards, so that more programs share an SM."""
    gluon: bool = False
    """Prefer the kernel's Gluon twin, which has its own tiles, for the calls that it can take."""

    def __post_init__(self) -> None:
        for name, least in (("resident", 16), ("streamed", 16), ("warps", 1)):
            value = getattr(self, name)
            if not isinstance(value, int) or value < least or value & (value - 1):
                raise ValueError(f"{name} must be a power of two from {least}, got {value!r}")
        if not isinstance(self.stages, int) or self.stages < 1:
            raise ValueError(f"stages must be an integer from 1, got {self.stages!r}")
        if self.registers is not None and self.registers not in range(24, 256):
            raise ValueError(f"registers must be None or from 24 to 255, got {self.registers!r}")

    def pointers(self, condition: bool = True) -> "Config":
        """The same settings with no descriptors, if `condition`."""
        return dataclasses.replace(self, descriptors=False) if condition else self

    @property
    def options(self) -> dict[str, int]:
        # Fusion is the default, but Triton 3.9 warns unless it is asked for.
        options = {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}
        if self.registers is not None and gpu.current_device().arch.startswith("sm_"):
            options["maxnreg"] = self.registers
        return options


@dataclass(frozen=True)
class Tier:
    """The settings for one class of devices."""

    entries: Mapping[tuple[int, int], Mapping[str, Config]]
    """(bytes per element, largest head size) -> kernel name -> settings."""
    archs: tuple[str, ...] = ()
    """The architectures served; empty for all."""
    shared_memory: int = 0
    """The least that a device must have."""

    def serves(self, device: gpu.Device) -> bool:
        named = not self.archs or device.arch in self.archs
        return named and device.shared_memory >= self.shared_memory


class Table:
    """A package's tiers, most particular first. The last one must serve every device."""

    def __init__(self, *tiers: Tier) -> None:
        self.tiers = tiers
        self._entry = functools.cache(self._find_entry)
        _kernels.update(name for entry in tiers[-1].entries.values() for name in entry)

    def tier(self, device: gpu.Device) -> Tier:
        return next(tier for tier in self.tiers if tier.serves(device))

    def _find_entry(self, device: gpu.Device, itemsize: int, size: int) -> Mapping[str, Config]:
        entries = self.tier(device).entries
        return entries[min(key for key in entries if key[0] == itemsize and key[1] >= size)]

    def lookup(self, kernel: str, itemsize: int, head_size: int) -> Config:
        config = self._entry(gpu.current_device(), itemsize, int(head_size))[kernel]
        if kernel not in _overrides:
            return config
        gluon = config.gluon and _overrides[kernel].get("gluon", False)
        return dataclasses.replace(config, **_overrides[kernel] | {"gluon": gluon})


# Not a context variable: autograd runs the backward on threads of its own.
_overrides: dict[str, dict[str, Any]] = {}
_kernels: set[str] = set()
overrides_key = ""
"""The overrides in force, as a part of every plan's key."""


def _set_overrides(overrides: dict[str, dict[str, Any]]) -> None:
    global _overrides, overrides_key
    _overrides, overrides_key = overrides, repr(overrides) if overrides else ""


@contextlib.contextmanager
def override_config(kernel: str, **settings: Any) -> Iterator[None]:
    """Replace some launch settings of one kernel, in all threads, until the block ends.

    `kernel` is a name such as `"eva.forward"`; the settings are `resident`, `streamed`, `warps`,
    `stages`, `descriptors` and `registers`. Any of them, or `gluon=False`, turns a Gluon twin off.
    """
    for name in opregistry.names():
        # An op's package declares its table when the op is loaded. A broken one has no kernels.
        with contextlib.suppress(LookupError, ImportError):
            opregistry.get(name)
    if kernel not in _kernels:
        raise ValueError(f"kernel must be one of {sorted(_kernels)}, got {kernel!r}")
    dataclasses.replace(Config(16, 16, 1, 1), **settings)  # refuses bad settings now
    before = _overrides
    _set_overrides(before | {kernel: before.get(kernel, {}) | settings})
    try:
        yield
    finally:
        _set_overrides(before)
