"""Taking a large batch's backward in two halves, which halves its scratch memory.

All that the forward kept lies in row order, so it halves like the inputs. Such a batch has no cuts.
"""

from typing import Any

from torch import Tensor

from ops_common._linear.context_parallel import ContextParallel
from ops_common._linear.split import worth_halving
from ops_common._runtime.plans import is_tensor


def halves(p: Any, cp: ContextParallel | None) -> tuple[int | None, ...]:
    """The halves to take in turn, or None alone for the whole batch."""
    halved = cp is None and p.cu_seqlens is None and worth_halving(p.k, p.v)
    return (0, 1) if halved else (None,)


def half_of(x: Any, half: int | None) -> Any:
    """Of a tensor, or of each in a named tuple. Settings and parameters serve both halves."""
    if half is not None and isinstance(x, tuple):
        return type(x)(*(half_of(field, half) for field in x))
    if half is None or not is_tensor(x) or x.dim() < 2:
        return x
    return x.narrow(0, half * (x.shape[0] // 2), x.shape[0] // 2)


def room_for(x: Tensor, pieces: int) -> Tensor:
    """Dense scratch memory like one piece of `x`."""
    return x.new_empty(x.shape[0] // pieces, *x.shape[1:])
