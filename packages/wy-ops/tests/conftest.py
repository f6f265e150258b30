import functools

import pytest
import torch

import wy_ops
from ops_common._recurrence import plan
from ops_common.testing import Sizes, assert_accurate, make_example
from ops_common.testing._accuracy import differentiate
from wy_ops import _examples, _reference


class Op:
    """One of the package's ops, on one backend."""

    def __init__(self, name, backend, device):
        self.name, self.backend, self.device = name, backend, device
        self.call = functools.partial(getattr(wy_ops, name), backend=backend)
        self.reference = getattr(_reference, name)

    def example(self, dtype=torch.bfloat16, seed=0, **sizes):
        return make_example(getattr(_examples, self.name), Sizes(**sizes), dtype, self.device, seed)

    def packed(self, example, *offsets):
        example = example.replace(cu_seqlens=torch.tensor(offsets, device=self.device))
        if (state := example.arguments.get("initial_state")) is None:
            return example
        states = [state[0].roll(n, 1) for n in range(len(offsets) - 1)]
        return example.replace(initial_state=torch.stack(states))

    def run(self, example, **options):
        return differentiate(self.call, example.arguments, **options)

    def check(self, example):
        assert_accurate(self.call, self.reference, example)


@pytest.fixture(scope="session")
def rule(backend, device):
    return Op("chunk_gated_delta_rule", backend, device)


@pytest.fixture(scope="session")
def triton_rule(device):
    return Op("chunk_gated_delta_rule", "triton", device)


@pytest.fixture(scope="session")
def prepare(backend, device):
    return Op("wy_prepare", backend, device)


@pytest.fixture
def short_segments(monkeypatch):
    """Cut sequences from 129 tokens, so that short tests reach the code for long ones."""
    monkeypatch.setattr(plan, "SHORTEST_SPAN", 64)
    monkeypatch.setattr(plan, "LONGEST_UNCUT", 64)
    monkeypatch.setattr(plan, "_processors", lambda device: 132)


@pytest.fixture(scope="session")
def correlated():
    def keys(like, cosine):
        """Unit vectors, any two of which have about this cosine."""
        generator = torch.Generator().manual_seed(1)
        noise = torch.randn(like.shape, generator=generator) * like.shape[-1] ** -0.5
        shared = torch.nn.functional.normalize(noise[:, :1], dim=-1)
        mixed = cosine**0.5 * shared + (1 - cosine) ** 0.5 * noise
        return torch.nn.functional.normalize(mixed, dim=-1).to(like)

    return keys
