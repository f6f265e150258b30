"""The launch settings that Triton mishandles, which no package's table may hold."""

import pytest

from dplr_ops import _configs as dplr
from eva_ops import _configs as eva
from ops_common._runtime.gpu import Device
from wy_ops import _configs as wy

DELTA_RULES = {"wy": wy.TABLE, "dplr": dplr.TABLE, "kda": dplr.KDA_TABLE}
TABLES = DELTA_RULES | {"eva": eva.TABLE, "eva_steps": eva.STEP_TABLE}


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_float32_products_are_not_pipelined(table):
    """Triton 3.8 gives a pipelined tf32x3 product twice the shared memory: issue 11526."""
    entries = [x for tier in table.tiers for key, x in tier.entries.items() if key[0] == 4]
    assert {c.stages for entry in entries for name, c in entry.items() if name != "eva.pool"} == {1}


@pytest.mark.parametrize("arch", ["sm_100", "sm_103", "sm_110"])
@pytest.mark.parametrize("table", DELTA_RULES.values(), ids=DELTA_RULES)
def test_no_entry_takes_tcgen05(table, arch):
    """Triton uses it with 4 or 8 warps, and miscompiles it: issues 9871, 10590 and 10821."""
    entries = table.tier(Device(arch, 232_448, 148)).entries
    assert {config.warps for entry in entries.values() for config in entry.values()} <= {2, 16}
