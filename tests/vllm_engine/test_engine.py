"""The plugin in vLLM's real engine, against the stock layer. `nox -s vllm` runs this."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.vllm_engine import engine, small

pytestmark = pytest.mark.vllm

# The kinds of step that each scenario must reach. `resumed` prefills start from a state.
STEPS = {
    "plain": {"prefill", "resumed", "prefill+decode", "decode"},
    "prefixes": {"prefill", "resumed", "prefill+decode", "decode"},
    "drafts": {"prefill", "resumed", "prefill+draft", "draft"},
}
if engine.GPU:
    STEPS["compiled"] = STEPS["prefixes"]
OUR_KERNELS = ["_convolve", "_wy_", "_fused_recurrent"]
# Parts of the names of stock vLLM's kernels for the same work.
STOCK_KERNELS = ["causal_conv1d_fwd", "post_conv", "gated_delta_rule"]


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    """What an engine wrote. Stock vLLM has wy-ops installed, but has not asked for it."""

    def run(scenario, wanted, folder):
        with (folder / "log").open("w") as log:
            subprocess.run(
                [sys.executable, "-m", engine.__name__, scenario, folder],
                env=os.environ | {"WY_OPS_VLLM": wanted},
                stdout=log,
                stderr=log,
            )

    def read(name, part="report"):
        runs[name].result()
        path = folders[name] / f"{part}.json"
        if not path.exists():
            pytest.fail((folders[name] / "log").read_text()[-5000:], pytrace=False)
        return json.loads(path.read_text())

    settings = {"stock": ("plain", "")} | {name: (name, "1") for name in STEPS}
    folders = {name: tmp_path_factory.mktemp(name, numbered=False) for name in settings}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        runs = {name: pool.submit(run, *settings[name], folders[name]) for name in settings}
        yield read


def margin(logprobs):
    best, second, *_ = sorted(logprobs, reverse=True)
    return best - second


def divergences(ours, stock):
    """The first token that differs in each request, and by how much each side preferred its own."""
    for request, tokens in enumerate(zip(ours["tokens"], stock["tokens"], strict=True)):
        for place, (own, wanted) in enumerate(zip(*tokens, strict=True)):
            if own != wanted:
                leads = [margin(x["logprobs"][request][place]) for x in (ours, stock)]
                yield (
                    f"request {request}, token {place}: ours is {own} by {leads[0]:.3f}, "
                    f"and stock's is {wanted} by {leads[1]:.3f}"
                )
                break


def test_installing_changes_nothing(result):
    assert {x.split(".")[0] for x in result("stock")["layers"]} == {"vllm"}


def test_stock_has_no_near_ties(result):
    least = min(margin(x) for request in result("stock")["logprobs"] for x in request)
    print(f"stock's least margin is {least:.3f}")
    assert least > 2 * small.SIZE.tolerance


@pytest.mark.parametrize("scenario", STEPS)
def test_the_same_greedy_tokens_as_stock(result, scenario):
    ours, stock = result(scenario), result("stock")
    assert set(ours["layers"]) == {"wy_ops._integrations.vllm.layer"}
    assert ours["tokens"] == stock["tokens"], "\n".join(divergences(ours, stock))
    own, wanted = (torch.cat([torch.tensor(y) for y in x["logprobs"]]) for x in (ours, stock))
    error = (own - wanted).abs().max()
    print(f"{len(own)} equal tokens, with log-probabilities within {error:.3f}")
    assert error <= small.SIZE.tolerance


@pytest.mark.parametrize("scenario", STEPS)
def test_each_kind_of_step_is_reached(result, scenario):
    ours, caching = result(scenario), scenario != "plain"
    print({name: ours[name] for name in ("release", "steps", "cached")})
    assert ours["steps"].keys() >= STEPS[scenario]
    assert ("graph" in ours["steps"]) == engine.GPU
    assert ("checkpoint" in ours["steps"]) == (caching and not ours["release"].startswith("0.26."))
    assert [x > 0 for x in ours["cached"][-2:]] == [caching, caching]


def test_drafts_are_accepted_and_rejected(result):
    ours = result("drafts")
    print(f"{ours['accepted']} of {ours['drafted']} drafts were accepted")
    assert 0 < ours["accepted"] < ours["drafted"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["stock", *STEPS])
def test_the_gpu_runs_only_one_side_s_kernels(result, name):
    kernels = result(name, "kernels")
    ours = [x for x in OUR_KERNELS if any(y.startswith(x) for y in kernels)]
    stock = [x for x in STOCK_KERNELS if any(x in y for y in kernels)]
    assert (ours, stock) == (([], STOCK_KERNELS) if name == "stock" else (OUR_KERNELS, []))


def test_several_requests_find_their_checkpoints():
    from wy_ops._integrations.vllm.layer import _checkpoint_rows

    offsets, lengths = [0, 256, 0, 128], [1, 400, 130, 300]
    assert _checkpoint_rows(offsets, lengths, 128) == [0, 1, 0, 4]
