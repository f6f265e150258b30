"""Long sequences, split into segments. The decay is weak, so that a dropped state would show."""

import math

import pytest
import torch

from ops_common._linear import split
from ops_common._linear.split import scan_shape
from ops_common.testing._accuracy import relative_error

pytestmark = pytest.mark.usefixtures("short_segments")


def persistent(op, dtype=torch.bfloat16, **sizes):
    example = op.example(dtype, **sizes)
    return example.replace(g=example.arguments["g"] / 30, beta=example.arguments["beta"] / 8)


def splits(example):
    return scan_shape(example.arguments["k"], example.arguments["v"]).split.splits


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
    assert splits(example) >= 2
    triton_rule.check(example)


@pytest.mark.parametrize("packed", [False, True])
def test_maps_skip_only_what_is_forgotten(triton_rule, monkeypatch, packed):
    """Segments of four chunks. One token wipes the state early in some, and late in others."""
    monkeypatch.setattr(split, "SHORTEST_SPAN", 128)
    example = persistent(triton_rule, torch.float32, length=500, group=2)
    example.arguments["g"][0, [70, 140, 370], 0] = -50
    example.arguments["g"][0, [10, 200, 420], 1] = -50
    triton_rule.check(triton_rule.packed(example, 0, 3, 490) if packed else example)


def test_unnormalised_keys_may_outgrow_the_decay(triton_rule, monkeypatch):
    """Each step multiplies the state by −2 and its decay by a half, so nothing is forgotten."""
    monkeypatch.setattr(split, "SHORTEST_SPAN", 256)
    example = triton_rule.example(torch.float32, length=600, key=1, value=4)
    ones = torch.ones_like(example.arguments["g"])
    example = example.replace(k=2 * ones[..., None], beta=0.75 * ones, g=-math.log(2) * ones)
    assert splits(example) == 2
    out, expected = (f(**example.arguments)[0] for f in (triton_rule.call, triton_rule.reference))
    assert relative_error(out, expected) < 1e-3


def test_with_no_states(triton_rule):
    example = persistent(triton_rule, length=260)
    triton_rule.check(example.replace(initial_state=None, output_final_state=False))


@pytest.mark.parametrize("offsets", [(0, 5, 5, 270, 300, 500), (0, 192, 384, 512)], ids=str)
def test_packed(triton_rule, offsets):
    example = persistent(triton_rule, length=512)
    assert splits(example) == 7
    triton_rule.check(triton_rule.packed(example, *offsets))


def test_a_nan_stays_in_its_sequence(triton_rule):
    example = triton_rule.packed(persistent(triton_rule, length=420), 0, 200, 420)
    before = triton_rule.run(example)
    example.arguments["k"][:, :200] = torch.nan
    for name, x in triton_rule.run(example).items():
        part = (slice(None), slice(200, None)) if x.shape[1] == 420 else 1
        assert torch.equal(x[part], before[name][part])
