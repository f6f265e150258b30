"""Taking a large batch's backward in two halves, which halves its scratch memory."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ops_common._recurrence.plan import worth_halving
from ops_common._recurrence.relay import Relay


def _half(values: Sequence[Any], half: int) -> list[Any]:
    """Settings and parameters, which have no rows, serve both halves."""
    return [x.chunk(2)[half] if isinstance(x, Tensor) and x.dim() > 1 else x for x in values]


def in_halves(backward: Callable[..., None]) -> Callable[..., None]:
    """For a Triton backend's backward. All that it kept lies in row order, but the last two."""

    def run(
        p: Any,
        kept: list[Tensor],
        d_out: Tensor,
        d_final: Tensor | None,
        grads: list[Any],
        relay: Relay | None,
    ) -> None:
        if relay or p.cu_seqlens is not None or not worth_halving(p.k, p.v):
            backward(p, kept, d_out, d_final, grads, relay)
            return
        parameters = [x for x in grads if x is not None and x.dim() == 1]
        for half in range(2):
            firsts = [x.clone() for x in parameters] if half else []
            incoming = _half([d_out, d_final], half)
            own = _half(kept[:-2], half) + kept[-2:]
            backward(p._make(_half(p, half)), own, *incoming, _half(grads, half), None)
        for grad, first in zip(parameters, firsts, strict=True):
            grad += first

    return run
