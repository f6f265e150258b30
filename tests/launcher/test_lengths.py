"""New sizes reuse a plan: they trace a bounded number of branches, and compile nothing."""

import random

import pytest
import torch

from ops_common._runtime.plans import plans
from ops_common.testing._accuracy import tensors
from ops_common.testing._op import Op

pytestmark = pytest.mark.offline


def traces():
    return sum(len(plan.traces) for plan in plans.values())


@pytest.mark.parametrize(
    ("name", "size"), [("chunk_gated_delta_rule", 128), ("chunk_rwkv7", 64), ("eva_attention", 128)]
)
def test_packed_calls_of_any_length(cuda, name, size):
    torch.use_deterministic_algorithms(False)
    op, choose = Op(name, "triton", "cpu", torch.bfloat16), random.Random(0)
    example = op.example(length=9000, heads=2, key=size, value=size)
    if name == "eva_attention":
        example = example.replace(window_size=96, chunk_size=8)

    def train(length):
        rows = {
            name: example.arguments[name].narrow(axes.index("t"), 0, length).requires_grad_()
            for name, axes in example.axes.items()
            if "t" in axes and example.arguments[name] is not None
        }
        ends = sorted(choose.choices(range(length), k=choose.randrange(20)))
        outs = tensors(op.call(**op.packed(example.replace(**rows), 0, *ends, length).arguments))
        torch.autograd.grad(outs, list(rows.values()), list(map(torch.empty_like, outs)))

    train(100)
    kernels = dict(cuda.modules)
    for length in [1, 2, *choose.sample(range(3, 9000), 150)]:
        train(length)
    assert len(plans) == 2
    assert traces() <= 16
    assert cuda.modules == kernels


@pytest.mark.parametrize("name", ["fused_recurrent_gated_delta_rule", "eva_decode"])
def test_steps_at_any_batch_size(cuda, name):
    op = Op(name, "triton", "cpu", torch.bfloat16)
    op.call(**op.example(batch=2, length=1).arguments)
    kernels = dict(cuda.modules)
    for batch in range(1, 70):
        op.call(**op.example(batch=batch, length=1).arguments)
    assert len(plans) == 1
    assert traces() <= 2
    assert cuda.modules == kernels
