"""The plugin in vLLM's real engine, against the stock layer. `nox -s vllm` runs this."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.vllm_engine import engine

pytestmark = pytest.mark.vllm

# The kinds of step that each scenario must reach.
STEPS = {
    "plain": {"prefill", "prefill+decode", "decode"},
    "prefixes": {"prefill", "prefill+decode", "decode", "checkpoint"},
    "drafts": {"prefill", "prefill+draft", "draft", "checkpoint"},
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Stock vLLM, with wy-ops installed but not asked for, and vLLM with the plugin."""
    folder = tmp_path_factory.mktemp("vllm")
    engine.make_model(folder / "model")
    runs = {"stock": ("", ["plain"]), "ours": ("1", STEPS)}
    processes = [
        subprocess.Popen(
            [sys.executable, engine.__file__, folder / "model", folder / name, *scenarios],
            env=os.environ | {"WY_OPS_VLLM": wanted},
        )
        for name, (wanted, scenarios) in runs.items()
    ]
    assert [process.wait() for process in processes] == [0, 0]
    return {name: json.loads((folder / name).read_text()) for name in runs}


def test_installing_changes_nothing(results):
    (layer,) = results["stock"]["plain"]["layers"]
    assert layer.startswith("vllm.")


@pytest.mark.parametrize("scenario", STEPS)
def test_the_same_greedy_tokens_as_stock(results, scenario):
    ours, stock = results["ours"][scenario], results["stock"]["plain"]
    assert ours["layers"] == ["wy_ops._integrations.vllm.layer"]
    assert ours["steps"].keys() >= STEPS[scenario]
    assert ours["tokens"] == stock["tokens"]
    torch.testing.assert_close(ours["logprobs"], stock["logprobs"], rtol=0, atol=0.02)
    assert all(ours["cached"][-2:]) == (scenario != "plain")


def test_some_drafts_are_accepted(results):
    drafts, decodes = (results["ours"][x]["steps"] for x in ("drafts", "prefixes"))
    assert drafts["draft"] < decodes["decode"]


def test_several_requests_find_their_checkpoints():
    from wy_ops._integrations.vllm.layer import _checkpoint_rows

    offsets, lengths = [0, 256, 0, 128], [1, 400, 130, 300]
    assert _checkpoint_rows(offsets, lengths, 128) == [0, 1, 0, 4]
