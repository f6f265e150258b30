import dataclasses

import pytest

from ops_common import override_config
from ops_common._runtime import gpu
from ops_common._runtime.configs import Config, Table, Tier
from ops_common._runtime.gpu import Device


def entries(size):
    return {(2, 64): {"k": Config(size, 16, 4, 1)}, (2, 256): {"k": Config(size, 32, 4, 1)}}


TABLE = Table(
    Tier(entries(128), archs=("sm_90",), shared_memory=200),
    Tier(entries(64), shared_memory=100),
    Tier(entries(16)),
)


@pytest.mark.parametrize(
    ("arch", "shared", "resident"),
    [("sm_90", 200, 128), ("sm_90", 199, 64), ("sm_200", 900, 64), ("gfx942", 99, 16)],
)
def test_the_tier_follows_architecture_and_shared_memory(monkeypatch, arch, shared, resident):
    monkeypatch.setattr(gpu, "current_device", lambda: Device(arch, shared, 1))
    assert TABLE.lookup("k", 2, 64) == Config(resident, 16, 4, 1)
    assert TABLE.lookup("k", 2, 65) == Config(resident, 32, 4, 1)


def test_overrides_nest_and_end():
    before = TABLE.lookup("k", 2, 64)
    with override_config("k", warps=8):
        with override_config("k", stages=3):
            assert TABLE.lookup("k", 2, 64) == dataclasses.replace(before, warps=8, stages=3)
        assert TABLE.lookup("k", 2, 64) == dataclasses.replace(before, warps=8)
    assert TABLE.lookup("k", 2, 64) == before


@pytest.mark.parametrize(
    ("gluon", "settings", "expected"),
    [(True, {"warps": 8}, False), (True, {"gluon": True}, True), (False, {"gluon": True}, False)],
)
def test_an_override_drops_a_gluon_twin_and_never_adds_one(gluon, settings, expected):
    table = Table(Tier({(2, 64): {"k": Config(16, 16, 4, 1, gluon=gluon)}}))
    with override_config("k", **settings):
        assert table.lookup("k", 2, 64).gluon == expected


@pytest.mark.parametrize(
    ("kernel", "settings", "error", "message"),
    [
        ("k", {"resident": 48}, ValueError, "resident .* 48"),
        ("k", {"stages": 0}, ValueError, "stages .* 0"),
        ("k", {"rows": 64}, TypeError, "rows"),
        ("eva.foward", {"warps": 4}, ValueError, r"eva\.forward.*eva\.foward"),
    ],
)
def test_a_bad_override_is_named(kernel, settings, error, message):
    with pytest.raises(error, match=message), override_config(kernel, **settings):
        pass
