"""The operators' arguments."""

from typing import NamedTuple

from torch import Tensor

from ops_common._runtime.varlen import sequence_count


class Convolution(NamedTuple):
    x: Tensor
    """`[B, T, D]`, like `residual`."""
    weight: Tensor
    """`[D, W]`. The last column weighs a token itself."""
    bias: Tensor | None
    residual: Tensor | None
    initial_state: Tensor | None
    """`[N, D, W]` or `[N, D, W − 1]`."""
    cu_seqlens: Tensor | None
    silu: bool

    @property
    def sequences(self) -> int:
        return sequence_count(self.x, self.cu_seqlens)


class Norm(NamedTuple):
    """y = (x / sqrt(Σx² + eps) · weight + bias) · act(g), with Σ a mean if there is a gate."""

    x: Tensor
    """`[R, H, D]`, like `g`. Two axes of rows let it be a slice of a wider projection."""
    g: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    swish: bool
    """Whether act is swish, and not the sigmoid."""
