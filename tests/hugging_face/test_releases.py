"""What the patch covers, how it treats an untested release, and its undo."""

import importlib
import random
import re
import sys
from pathlib import Path

import pytest
import torch

import dplr_ops
import wy_ops
from ops_common._integrations.transformers import adapters, families, handlers, rollback
from ops_common.testing._accuracy import relative_error

from .conftest import GATED, KDA, assert_same, solo

pytestmark = pytest.mark.transformers


@pytest.fixture
def snapshot(installed):
    modules = [x.module for x in installed.values()] + [sys.modules["transformers.cache_utils"]]
    classes = [x for module in modules for x in vars(module).values() if isinstance(x, type)]
    # The first instance of a class leaves caches in it, under names like these.
    return lambda: [
        {name: x for name, x in vars(owner).items() if not re.match("__slot|_abc|__annot", name)}
        for owner in (*modules, *classes)
    ]


@pytest.fixture
def newer(monkeypatch):
    """A later release, with one family to keep the self-check short."""
    monkeypatch.setattr("transformers.__version__", "5.170.0")
    monkeypatch.setattr("ops_common._integrations.transformers.tested_names", lambda _: ["qwen3_5"])


def test_the_handle_lists_every_family(transformers):
    sources = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    expected = sorted(x.parent.name for x in sources if b"GatedDeltaNet(" in x.read_bytes())
    with wy_ops.patch_transformers() as patch:
        assert list(patch.families) == expected
        assert "qwen4_exp" in repr(patch)


def test_the_kda_handle_lists_every_family(transformers):
    sources = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    expected = sorted(x.parent.name for x in sources if b'"chunk_kda"' in x.read_bytes())
    with dplr_ops.patch_transformers() as patch:
        assert list(patch.families) == expected != []


@pytest.mark.parametrize("order", [1, -1])
@torch.no_grad()
def test_two_patches_and_their_undo(snapshot, qwen, packed, order):
    call = {name: packed[name] for name in ("input_ids", "position_ids")}
    leaky, expected = qwen(**call).logits, solo(qwen, packed["input_ids"])
    before = snapshot()
    patches = [wy_ops.patch_transformers("torch") for _ in range(2)][::order]
    while patches:
        with patches.pop():
            assert_same(qwen(**call).logits, expected)
    assert snapshot() == before
    assert torch.equal(qwen(**call).logits, leaky)
    assert relative_error(leaky, expected) > 0.1


@pytest.mark.parametrize("version", ["4.57.1", "5.9.0", "5.16.2"])
def test_an_older_release_is_refused(snapshot, monkeypatch, version):
    monkeypatch.setattr("transformers.__version__", version)
    before = snapshot()
    with pytest.raises(RuntimeError, match=f"needs transformers 5.17 or later, got {version}"):
        wy_ops.patch_transformers()
    assert snapshot() == before


@pytest.mark.parametrize(
    ("package", "rule"), [(wy_ops, GATED), (dplr_ops, KDA)], ids=["gated", "kda"]
)
def test_a_newer_release_is_patched_in_any_mode(transformers, monkeypatch, package, rule):
    def settings():
        return (
            torch.get_rng_state().tolist(),
            random.getstate(),
            torch.get_default_device(),
            torch.get_default_dtype(),
            torch.is_inference_mode_enabled(),
            torch.is_grad_enabled(),
            torch.is_autocast_enabled("cpu"),
            torch.backends.mkldnn.enabled,
            transformers.logging.get_verbosity(),
        )

    monkeypatch.setattr("transformers.__version__", "5.170.0.dev0")
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"), torch.inference_mode(), torch.autocast("cpu"):
            before = settings()
            with package.patch_transformers("triton") as patch:
                assert settings() == before
    finally:
        torch.set_default_dtype(torch.float32)
    assert patch.families == tuple(families.tested_names(rule))


@pytest.mark.usefixtures("newer")
@pytest.mark.parametrize(
    "check", ["forward", "packed documents", "left-padded generation", "taking tokens back"]
)
def test_a_failed_check_is_named_and_changes_nothing(snapshot, monkeypatch, release, qwen, check):
    def rescaled(op):
        return lambda *args, **options: op(*args, **options | {"scale": -1.0})

    if check == "forward":
        monkeypatch.setattr(adapters, "causal_conv1d", lambda x, *_, **__: (x, None))
    elif check == "packed documents":
        monkeypatch.setattr(
            handlers, "model_call", lambda model, call: call | {handlers.READ: True}
        )
    elif check == "left-padded generation":
        monkeypatch.setattr(GATED, "recurrent", rescaled(GATED.recurrent))
    else:
        whole = rollback.Past.state_after
        monkeypatch.setattr(rollback.Past, "state_after", lambda past, _: whole(past, past.tokens))
        check = "assisted decoding" if release >= (5, 25) else "rollback"
    before = snapshot()
    with pytest.raises(RuntimeError, match=f"5.170.0: qwen3_5 fails the self-check '{check}'"):
        wy_ops.patch_transformers()
    assert snapshot() == before


@pytest.mark.usefixtures("newer")
def test_a_new_family_is_patched_if_it_passes(installed, monkeypatch):
    new = ("olmo_hybrid", "qwen3_next")
    monkeypatch.setattr(GATED, "tested", tuple(set(GATED.tested) - set(new)))
    monkeypatch.setattr(installed["qwen3_next"].module, "causal_conv1d_fn", lambda x, *_, **__: x)
    with pytest.warns(UserWarning, match="leaves qwen3_next as it is.*self-check 'forward'"):
        patch = wy_ops.patch_transformers()
    patch.undo()
    assert patch.families == ("olmo_hybrid", "qwen3_5")


@pytest.mark.parametrize("name", [*adapters.functions(GATED), "OlmoHybridModel"])
def test_missing_name(snapshot, monkeypatch, name):
    module = importlib.import_module("transformers.models.olmo_hybrid.modeling_olmo_hybrid")
    monkeypatch.delattr(module, name)
    before = snapshot()
    with pytest.raises(RuntimeError, match=f"modeling_olmo_hybrid has no {name}"):
        wy_ops.patch_transformers()
    assert snapshot() == before


def test_unknown_backend():
    with pytest.raises(ValueError, match="backend must be"):
        wy_ops.patch_transformers("cuda")
