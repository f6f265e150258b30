import pytest
import torch

from ops_common.testing._op import Op


@pytest.fixture(scope="session")
def rule(backend, device):
    return Op("chunk_dplr_delta_rule", backend, device, torch.bfloat16)


@pytest.fixture(scope="session")
def triton_rule(device):
    return Op("chunk_dplr_delta_rule", "triton", device, torch.bfloat16)


@pytest.fixture(scope="session")
def rwkv7(backend, device):
    return Op("chunk_rwkv7", backend, device, torch.bfloat16)
