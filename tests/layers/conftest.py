import pytest
import torch

from tests.layers.small import LAYERS, WIDTH, build


@pytest.fixture(params=LAYERS)
def name(request):
    return request.param


@pytest.fixture
def make(device):
    return lambda name, **options: build(name, **options).to(device)


@pytest.fixture
def layer(make, name, backend):
    return make(name, backend=backend)


@pytest.fixture
def rows(device):
    def draw(batch, length, dtype=torch.float32):
        generator = torch.Generator().manual_seed(1)
        return torch.randn(batch, length, WIDTH, generator=generator).to(device, dtype)

    return draw


@pytest.fixture
def train():
    def train(layer, x, function=None, **keywords):
        """The output, and the gradients of x and of every parameter."""
        # The backward of fla's RWKV-7 layer overwrites its input.
        x, parameters = x.detach().clone().requires_grad_(), dict(layer.named_parameters())
        y = (layer if function is None else function)(x, **keywords)
        grads = torch.autograd.grad(y.float().sin().sum(), [x, *parameters.values()])
        return {"y": y.detach()} | dict(zip(["dx", *parameters], grads, strict=True))

    return train
