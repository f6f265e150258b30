"""One plan serves every length, batch size and count of sequences."""

import pytest
import torch

import opregistry
from ops_common._runtime.plans import plans
from ops_common.testing._op import Op, unplanned


@pytest.fixture(params=opregistry.names())
def planned_op(request, device):
    return Op(request.param, "triton", device, torch.bfloat16)


def misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


@pytest.mark.parametrize("order", [1, -1], ids=["rising", "falling"])
def test_a_plan_gives_the_bits_of_ordinary_launches(planned_op, order, same_bits):
    op = planned_op
    size, longest = (128 if "gated" in op.name or "eva" in op.name else 64, 8193)
    if op.device == "cpu":
        size, longest = 16, 33
    for length in [1, 16, 17, longest][::order]:
        example = op.example(length=length, key=size, value=size, seed=length)
        views = {name: misaligned(x) for name, x in example.floats.items()}
        for call in [example, example.replace(**views)] if length == 17 else [example]:
            with unplanned():
                expected = op.run(call)
            same_bits(op.run(call), expected)
    assert plans
