"""Long sequences, cut into segments. The decay is weak, so that a dropped state would show."""

import pytest
import torch

from ops_common._recurrence.plan import plan_scan

pytestmark = pytest.mark.usefixtures("short_segments")


def persistent(op, dtype=torch.bfloat16, **sizes):
    example = op.example(dtype, **sizes)
    return example.replace(g=example.arguments["g"] / 30, beta=example.arguments["beta"] / 8)


def cuts(example):
    return plan_scan(example.arguments["k"], example.arguments["v"]).split.cuts


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        (torch.bfloat16, {"length": 129}),
        (torch.bfloat16, {"length": 256, "batch": 2, "key": 96, "value": 24}),
        (torch.float32, {"length": 250, "group": 2}),
    ],
    ids=str,
)
def test_accurate(triton_rule, dtype, sizes):
    example = persistent(triton_rule, dtype, **sizes)
    assert cuts(example) >= 2
    triton_rule.check(example)


def test_with_no_states(triton_rule):
    example = persistent(triton_rule, length=260)
    triton_rule.check(example.replace(initial_state=None, output_final_state=False))


@pytest.mark.parametrize("offsets", [(0, 5, 5, 270, 300, 500), (0, 192, 384, 512)], ids=str)
def test_packed(triton_rule, offsets):
    example = persistent(triton_rule, length=512)
    assert cuts(example) == 7
    triton_rule.check(triton_rule.packed(example, *offsets))


def test_a_nan_stays_in_its_sequence(triton_rule):
    example = triton_rule.packed(persistent(triton_rule, length=420), 0, 200, 420)
    before = triton_rule.run(example)
    example.arguments["k"][:, :200] = torch.nan
    for name, x in triton_rule.run(example).items():
        part = (slice(None), slice(200, None)) if x.shape[1] == 420 else 1
        assert torch.equal(x[part], before[name][part])
