"""The l2 norm of q and k.

Their inverse norms are folded into each product's other operand, which spares normalised copies.
An inverse norm can reach 1000, which float16 lacks the range for, so that type gets the copies.
"""

import triton
import triton.language as tl

from ops_common._launch import pointer_operand
from ops_common._launcher import launch
from ops_common._recurrence.chunks import chunk_at
from ops_common._tile import Value, load_tile, open_rows, store_tile
from wy_ops._kernels.operands import Operands


@triton.jit
def squares(x: tl.tensor) -> tl.tensor:
    return tl.sum(x.to(tl.float32) * x.to(tl.float32), 1)


@triton.jit
def inverse_norm(total: tl.tensor, L2NORM: tl.constexpr) -> tl.tensor:
    """From each row's sum of `squares`."""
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


@triton.jit(do_not_specialize=["length", "heads"])
def _wy_normalise(
    sources: Value,
    targets: Value,
    table: Value,
    length: tl.tensor,
    heads: tl.tensor,
    CHUNK: tl.constexpr,
    K: tl.constexpr,
) -> None:
    slot, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    batch, start, stop = chunk_at(slot, table, length, CHUNK)
    for i in tl.static_range(2):
        x = load_tile(open_rows(sources[i], batch, head), start, stop, CHUNK, K)
        unit = x * inverse_norm(squares(x), True)[:, None]
        store_tile(open_rows(targets[i], batch, head), start, stop, unit)


def normalise(x: Operands) -> None:
    """Fill the copies, if there are any."""
    if x.l2norm and not x.folded:
        heads = x.k.shape[1]
        launch(
            _wy_normalise,
            (x.chunks.slots * heads,),
            (pointer_operand(x.raw_q), pointer_operand(x.raw_k)),
            (pointer_operand(x.q), pointer_operand(x.k)),
            heads=heads,
            K=x.width,
            **x.chunks.arguments,
        )
