"""Taking a large batch's backward in two halves, which halves its scratch memory.

All that the forward kept lies in row order, so it halves like the inputs. Such a batch has no cuts.
"""

from typing import Any

from torch import Tensor

from ops_common._recurrence.plan import worth_halving
from ops_common._recurrence.relay import Relay


def count_pieces(p: Any, relay: Relay | None) -> int:
    return 2 if relay is None and p.cu_seqlens is None and worth_halving(p.k, p.v) else 1


def half_of(x: Any, half: int | None) -> Any:
    """Of a tensor, or of each in a named tuple. Settings and parameters serve both halves."""
    if half is not None and isinstance(x, tuple):
        return type(x)(*(half_of(field, half) for field in x))
    return x.chunk(2)[half] if half is not None and isinstance(x, Tensor) and x.dim() > 1 else x


def room_for(x: Tensor, pieces: int) -> Tensor:
    """Dense scratch memory like one piece of `x`."""
    return x.new_empty(x.shape[0] // pieces, *x.shape[1:])
