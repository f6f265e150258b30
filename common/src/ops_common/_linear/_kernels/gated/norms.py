"""The l2 norm of q and k.

Their inverse norms are folded into each product's other operand, so no normalised copies are made.
"""

import triton
import triton.language as tl


@triton.jit
def sum_of_squares(x: tl.tensor) -> tl.tensor:
    return tl.sum(x.to(tl.float32) * x.to(tl.float32), 1)


@triton.jit
def inverse_norm(total: tl.tensor, L2NORM: tl.constexpr) -> tl.tensor:
    """From each row's sum of `sum_of_squares`."""
    return tl.rsqrt(total + 1e-6) if L2NORM else tl.full(total.shape, 1.0, tl.float32)


@triton.jit
def through_norm(
    grad: tl.tensor, x: tl.tensor, inverse: tl.tensor, L2NORM: tl.constexpr
) -> tl.tensor:
    """From the gradient of x / ‖x‖ to that of x."""
    if L2NORM:
        along = tl.sum(grad * x, 1) * inverse * inverse
        grad = (grad - x * along[:, None]) * inverse[:, None]
    return grad
