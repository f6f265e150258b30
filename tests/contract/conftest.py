"""What every op promises, checked on whatever is registered: a third party's ops too."""

import functools
import inspect

import pytest
import torch

import opregistry
from ops_common.testing._op import Op


def _takes(name, parameter):
    return parameter in inspect.signature(opregistry.get(name)).parameters


# An op that updates its arguments has no gradients, and gives another result when it is repeated.
PURE = [
    name
    for name in opregistry.names()
    if not Op(name, "torch", "cpu", torch.float32).example(length=1).updated
]


@pytest.fixture(params=opregistry.names())
def any_op(request, backend, device):
    return Op(request.param, backend, device, torch.float32)


@pytest.fixture(params=PURE)
def op(request, backend, device):
    return Op(request.param, backend, device, torch.float32)


@pytest.fixture(params=PURE)
def triton_op(request, device):
    return Op(request.param, "triton", device, torch.float32)


@pytest.fixture(params=PURE)
def torch_op(request, device):
    return Op(request.param, "torch", device, torch.float32)


@pytest.fixture(params=[name for name in opregistry.names() if _takes(name, "cu_seqlens")])
def packed_op(request, backend, device):
    return Op(request.param, backend, device, torch.float32)


@pytest.fixture
def pack():
    def pack(example, offsets, dtype=torch.int32):
        """The example with these offsets, and a different state for each sequence."""
        device = example.arguments[example.value].device
        count = torch.arange(1, len(offsets), device=device)
        states = {
            name: x[:1] / count.view(-1, *[1] * (x.dim() - 1))
            for name, x in example.floats.items()
            if name in example.states
        }
        offsets = torch.tensor(offsets, dtype=dtype, device=device)
        return example.replace(cu_seqlens=offsets, **states)

    return pack


@pytest.fixture
def same_bits():
    return functools.partial(torch.testing.assert_close, rtol=0, atol=0)
