"""Compiling an op's real launches for a GPU that is not there."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

from ops_common._runtime import backends
from ops_common._runtime.configs import Table
from ops_common._runtime.gpu import Device
from ops_common._runtime.plans import plans
from ops_common.testing._machine_code import miscompiled

CARDS = (
    Device("sm_80", shared_memory=166_912, sm_count=108),
    Device("sm_89", shared_memory=101_376, sm_count=128),
    Device("sm_90", shared_memory=232_448, sm_count=132),
    Device("sm_100", shared_memory=232_448, sm_count=148),
    Device("sm_120", shared_memory=101_376, sm_count=170),
    Device("gfx942", shared_memory=65_536, sm_count=304),
)


def offline_cases(table: Table, variants: Sequence[str]) -> dict[str, tuple[Device, int, int, str]]:
    """By name, the card, item size, head size and variant of each compilation to test.

    All of them would take over an hour. So unless SEQOPS_ALL_VARIANTS is set, an entry is compiled
    once. The variants, the cards that share it, and Triton before and from 3.8 all take turns.
    """
    import triton

    newer = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 8)
    cases = {}
    for i, card in enumerate(CARDS):
        tier = table.tier(card)
        sharers = [other for other in CARDS if table.tier(other) is tier]
        for j, (itemsize, width) in enumerate(tier.entries):
            lap, place = divmod(j, len(sharers))
            due = sharers[place] == card and (i + lap) % 2 == newer
            turn = [variants[(i + j // 2) % len(variants)]] if due else []
            for variant in variants if os.environ.get("SEQOPS_ALL_VARIANTS") else turn:
                cases[f"{card.arch}-{itemsize}x{width}-{variant}"] = card, itemsize, width, variant
    return cases


def _has_short_lived_barriers(kernel: Any) -> bool:
    """See `make_barriers`. Triton looks after those of plain kernels."""
    code = kernel.asm["ttgir"]
    made, kept = (
        len(re.findall(rf"ttg\.{op} .*memdesc<\d+x1xi64", code))
        for op in ("local_alloc", "local_dealloc")
    )
    return kernel.src.fn.is_gluon() and "ttg.warp_specialize" not in code and kept < made


def defects(kernels: Iterable[Any], card: Device) -> list[str]:
    """Why some of these compiled kernels would not run on the card, or would run wrongly."""
    found = []
    for kernel in {kernel.hash: kernel for kernel in kernels}.values():
        if kernel.metadata.shared > card.shared_memory:
            found.append(f"{kernel.name} takes {kernel.metadata.shared} bytes of shared memory")
        if _has_short_lived_barriers(kernel):
            found.append(f"{kernel.name} lets its barriers' memory be reused")
        found += [f"{kernel.name} {x}" for x in miscompiled(kernel)]
    return found


def _driver(card: Device) -> SimpleNamespace:
    from triton.backends.compiler import GPUTarget

    if card.arch.startswith("sm_"):
        target = GPUTarget("cuda", int(card.arch.removeprefix("sm_")), 32)
    else:
        target = GPUTarget("hip", card.arch, 64)
    properties = {"max_shared_mem": card.shared_memory, "multiprocessor_count": card.sm_count}
    return SimpleNamespace(
        get_current_target=lambda: target,
        # Triton and `gpu` cache by index, so each card gets one that no real GPU has.
        get_current_device=lambda: 1000 + CARDS.index(card),
        set_current_device=lambda index: None,
        get_current_stream=lambda index: 0,
        utils=SimpleNamespace(get_device_properties=lambda index: properties),
    )


@contextlib.contextmanager
def compiling_for(card: Device) -> Iterator[list[Any]]:
    """Inside, `backend="triton"` on CPU tensors compiles for `card` and runs nothing.

    Yields a list that gains the compiled kernel of each launch that a plan traces. It needs a
    process without `TRITON_INTERPRET`.
    """
    from triton.runtime import driver

    kernels: list[Any] = []

    def load(compiled: Any) -> Any:
        kernels.append(compiled)
        return compiled

    stand_ins: Any = {"load": load, "build_launcher": lambda _: None, "bind": lambda *args: "pass"}
    with (
        mock.patch.object(driver, "_active", _driver(card)),
        mock.patch.object(backends, "TRITON_DEVICES", ("cpu",)),
        mock.patch.multiple("ops_common._kernels.launcher", **stand_ins),
        mock.patch.dict(plans, clear=True),
    ):
        yield kernels
