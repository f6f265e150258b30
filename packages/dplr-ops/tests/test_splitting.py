"""Long sequences, split into segments. The decay is weak, so that a dropped state would show."""

import pytest
import torch

from ops_common._linear.split import scan_shape

pytestmark = pytest.mark.usefixtures("short_segments")


def persistent(op, dtype=torch.bfloat16, **sizes):
    """Some chunks are still hard."""
    example = op.example(dtype, **sizes)
    gk = example.arguments["gk"]
    return example.replace(gk=torch.where(gk > -1, gk / 10, gk), b=example.arguments["b"] / 8)


def splits(example):
    return scan_shape(example.arguments["k"], example.arguments["v"]).split.splits


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        (torch.bfloat16, {"length": 256, "batch": 2}),
        (torch.bfloat16, {"length": 200, "key": 96, "value": 24}),
        (torch.float32, {"length": 129}),
    ],
    ids=str,
)
def test_accurate(triton_rule, dtype, sizes):
    example = persistent(triton_rule, dtype, **sizes)
    assert splits(example) >= 2
    triton_rule.check(example)


def test_packed(triton_rule):
    example = persistent(triton_rule, length=512)
    assert splits(example) == 7
    triton_rule.check(triton_rule.packed(example, 0, 5, 5, 270, 300, 500))


def test_a_nan_stays_in_its_sequence(triton_rule):
    example = triton_rule.packed(persistent(triton_rule, length=300), 0, 140, 300)
    before = triton_rule.run(example)
    example.arguments["b"][:, :140] = torch.nan
    for name, x in triton_rule.run(example).items():
        part = (slice(None), slice(140, None)) if x.shape[1] == 300 else 1
        assert torch.equal(x[part], before[name][part])
