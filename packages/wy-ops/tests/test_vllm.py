"""When the vLLM plugin acts. `tests/vllm_engine` tests what it does."""

import importlib.metadata
import sys
from types import SimpleNamespace

import pytest


@pytest.fixture
def register(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0.3.6"))
    (entry,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="wy_ops")
    return entry.load()


@pytest.mark.parametrize("value", [None, "", "0"])
def test_nothing_is_imported_until_the_user_opts_in(register, monkeypatch, value):
    monkeypatch.delenv("WY_OPS_VLLM", raising=False)
    if value is not None:
        monkeypatch.setenv("WY_OPS_VLLM", value)
    register()
    assert "wy_ops._integrations.vllm.layer" not in sys.modules


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        ("1", RuntimeError, r"needs vLLM 0\.26 or 0\.36, got 0\.3\.6"),
        ("yes", ValueError, "must be 0 or 1"),
    ],
)
def test_start_up_fails_by_name(register, monkeypatch, value, error, message):
    monkeypatch.setenv("WY_OPS_VLLM", value)
    with pytest.raises(error, match=message):
        register()
