"""The delta rules' settings for Blackwell's data-centre GPUs, which avoid tcgen05.

With 4 or 8 warps Triton multiplies through tensor memory there, and miscompiles the forms that the
delta rules are made of. A product that feeds the next step races (Triton issues 9871 and 10590),
and two products in a loop that share an accumulator are wrong (10821). With 2 or 16 warps it uses
Ampere's instructions.
"""

import dataclasses
from collections.abc import Mapping

from ops_common._runtime.configs import Config, Tier

ARCHS = "sm_100", "sm_101", "sm_103", "sm_110"


def _without_tcgen05(config: Config) -> Config:
    """Half or twice the warps, each with all the registers that it can have."""
    warps, registers = (2, 255) if config.warps <= 4 else (16, 128)
    return dataclasses.replace(config, warps=warps, registers=registers)


def blackwell_tier(entries: Mapping[tuple[int, int], Mapping[str, Config]]) -> Tier:
    changed = {
        key: {name: _without_tcgen05(config) for name, config in entry.items()}
        for key, entry in entries.items()
    }
    return Tier(changed, archs=ARCHS, shared_memory=160 * 1024)
