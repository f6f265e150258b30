"""Against fla-core 0.6.0: its reference functions, and the keywords of its own op."""

import importlib
import inspect

import pytest
import torch

import wy_ops
from ops_common.testing._accuracy import assert_alike, differentiate

pytestmark = pytest.mark.filterwarnings("ignore:Triton is not supported on current platform")


def fla(module, name):
    return getattr(importlib.import_module(f"fla.ops.{module}"), name)


@pytest.mark.parametrize("name", ["recurrent", "chunk"])
def test_its_gated_references(rule, name):
    naive = fla("gated_delta_rule.naive", f"naive_{name}_gated_delta_rule")
    arguments = dict(rule.example(torch.float32, length=75, heads=2, value=24).arguments, scale=0.3)
    arguments["k"] = torch.nn.functional.normalize(arguments["k"], dim=-1)
    del arguments["use_qk_l2norm_in_kernel"]
    assert_alike(differentiate(rule.call, arguments), differentiate(naive, arguments))


def test_its_gate(rule):
    arguments = rule.example(torch.float32, length=20, group=2).arguments
    A_log, dt_bias = torch.tensor([[0.5, -1.0], [-2.0, 1.0]], device=rule.device)
    g = fla("gated_delta_rule.gate", "naive_gdn_gate")(arguments["g"], A_log, dt_bias)
    fused = rule.call(**arguments, use_gate_in_kernel=True, A_log=A_log, dt_bias=dt_bias)
    torch.testing.assert_close(fused, rule.call(**arguments | {"g": g}))


def test_its_plain_reference(rule):
    naive = fla("delta_rule.naive", "delta_rule_recurrence")

    def theirs(**rows):
        o, _ = naive(**{name: x.transpose(1, 2) for name, x in rows.items()})
        return o.transpose(1, 2)

    example = rule.example(torch.float32, length=75)
    arguments = {name: example.arguments[name] for name in ("q", "k", "v", "beta")}
    arguments["k"] = torch.nn.functional.normalize(arguments["k"], dim=-1)
    assert_alike(differentiate(rule.call, arguments), differentiate(theirs, arguments))


@pytest.mark.parametrize("name", ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"])
def test_every_keyword_that_it_names_is_ours_too(name):
    theirs = inspect.signature(fla("gated_delta_rule", name))
    names = theirs.parameters.keys() - {"kwargs"}
    assert "cu_seqlens" in names
    assert names <= inspect.signature(getattr(wy_ops, name)).parameters.keys()


def test_its_hints_and_older_names_change_nothing(rule):
    example = rule.packed(rule.example(length=40), 0, 9, 40)
    hinted = example.replace(
        chunk_size=32,
        cu_seqlens_cpu=torch.tensor([0, 9, 40]),
        chunk_indices=torch.tensor([[0, 0], [1, 0]]),
        cp_context=None,
        transpose_state_layout=True,
    )
    expected = rule.call(**example.arguments, state_v_first=True)
    torch.testing.assert_close(rule.call(**hinted.arguments), expected, rtol=0, atol=0)
