import torch
from torch import Tensor

from ops_common.testing import Example, Sizes


def running_mean(v: Tensor, *, backend: str = "auto") -> Tensor:
    """The mean of `v [B, T, D]` over the tokens so far."""
    if backend not in ("auto", "torch"):
        raise ValueError(f"backend must be 'auto' or 'torch', got {backend!r}")
    wide = v.to(torch.promote_types(v.dtype, torch.float32))
    counts = torch.arange(1, v.shape[1] + 1, device=v.device)
    return (wide.cumsum(1) / counts[:, None]).to(v.dtype)


def reference(v: Tensor) -> Tensor:
    return torch.stack([v[:, : t + 1].mean(1) for t in range(v.shape[1])], 1)


def example(sizes: Sizes, dtype: torch.dtype) -> Example:
    v = torch.randn(sizes.batch, sizes.length, sizes.value, dtype=dtype)
    return Example({"v": v}, axes={"v": "btd"}, output_axes=("btd",))
