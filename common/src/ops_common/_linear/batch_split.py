"""Running a large batch's backward in two halves, one after the other, to halve its scratch memory.

Everything that the forward saved is in batch order, so it can be halved like the inputs. A batch
this large fills the GPU, so none of its sequences is split.
"""

from typing import Any

from torch import Tensor

from ops_common._linear.problem import Backward
from ops_common._linear.split import worth_halving
from ops_common._runtime.plans import is_tensor


def batch_parts(call: Backward) -> int:
    """How many parts the backward runs in: 1 or 2."""
    p = call.p
    return 2 if call.cp is None and p.cu_seqlens is None and worth_halving(p.k, p.v) else 1


def batch_part(x: Any, index: int, parts: int) -> Any:
    """A part of a tensor, or of each in a record. Per-head parameters and settings stay whole."""
    if parts > 1 and isinstance(x, tuple):
        return type(x)(*(batch_part(field, index, parts) for field in x))
    if parts == 1 or not is_tensor(x) or x.dim() < 2:
        return x
    return x.narrow(0, index * (x.shape[0] // parts), x.shape[0] // parts)


def scratch_like(x: Tensor, parts: int = 1) -> Tensor:
    """Dense scratch memory for one part of `x`."""
    return x.new_empty(x.shape[0] // parts, *x.shape[1:])
