"""The state of PyTorch in which a backend runs."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor


@contextlib.contextmanager
def working_on(x: Tensor) -> Iterator[None]:
    """With `x`'s device current, and autocast off."""
    with torch.cuda.device_of(x), torch._C._DisableAutocast():
        if x.is_cuda:
            # A new thread has no CUDA context until this, and Triton's descriptors need one.
            torch.cuda.set_device(x.get_device())
        yield
