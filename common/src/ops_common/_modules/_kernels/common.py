"""What the convolution's and the norms' kernels share."""

from typing import Any

from torch import Tensor

from ops_common._kernels.operands import aligned, pointer_operand
from ops_common._runtime.plans import opaque


def rows_operand(x: Tensor | None) -> Any:
    """A `[B, T, D]` tensor for `open_rows`, at head 0. It is copied if it is not aligned."""
    if x is None:
        return None
    (batch, *sizes), (per_batch, *strides) = x.shape, x.stride()
    return pointer_operand(aligned(x.as_strided((batch, 1, *sizes), (per_batch, 0, *strides))))


@opaque
def sum_partials(partials: Tensor, d_weight: Tensor | None, d_bias: Tensor | None) -> None:
    """From each program's `[W + 1, D]`: a row for each of the weight's W columns, then the bias."""
    total = partials.sum(0)
    if d_weight is not None:
        channels = d_weight.shape[0]
        d_weight.view(channels, -1).copy_(total[:-1, :channels].T)
    if d_bias is not None:
        d_bias.copy_(total[-1, : d_bias.shape[0]])
