import functools

import pytest
import torch

import eva_ops
from eva_ops import _examples, _reference
from ops_common.testing import Sizes, assert_accurate, make_example


@pytest.fixture(scope="session")
def example(device):
    """`example(name, dtype, **sizes)`: a call of that op with window 48 and chunk 4."""

    def make(name, dtype=torch.float32, **sizes):
        return make_example(getattr(_examples, name), Sizes(**sizes), dtype, device)

    return make


@pytest.fixture(scope="session")
def check(backend):
    """`check(name, example)`: the op on each backend against its reference."""

    def run(name, example):
        function = functools.partial(getattr(eva_ops, name), backend=backend)
        assert_accurate(function, getattr(_reference, name), example)

    return run
