"""One call of a recurrence, as its launchers take it."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from ops_common._configs import Config, Table
from ops_common._launch import operand, packed_operand
from ops_common._recurrence.chunks import find_chunks
from ops_common._recurrence.crossing import Crossing
from ops_common._recurrence.plan import plan_scan
from ops_common._recurrence.relay import Relay
from ops_common._recurrence.segments import Cuts
from ops_common._replay import replay
from ops_common._sizes import block_width


def by_head(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]


def contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def values_first(state: Tensor | None, v_first: bool) -> Tensor | None:
    return state if state is None or v_first else state.mT


class Call:
    def __init__(self, configs: Table, p: Any, table: Tensor | None, relay: Relay | None) -> None:
        """`p` is a problem of `operator`, with aligned k and v. `table` is that of the chunks."""
        self.batch, length, self.heads, self.value = p.v.shape
        self.key, self._itemsize, self._configs = p.k.shape[3], p.k.itemsize, configs
        plan = plan_scan(p.k, p.v, sharded=relay is not None)
        self.chunks = find_chunks(self.batch, length, p.cu_seqlens, plan.chunk, table)
        self.cuts = Cuts(self.chunks, plan.split, relay.bounds if relay else None)
        self.cuttable = plan.cuttable
        self.segments = self.batch * self.cuts.split.cuts + self.chunks.sequences
        # Tiles do not shrink for small heads, so the shapes tested on a GPU are all that there are.
        self.width = max(block_width(self.key), 64)
        self.segment_arguments = self.cuts.arguments(self.heads)
        self._made: dict[tuple[int, bool, int], tuple[Tensor, Any]] = {}

    def config(self, kernel: str) -> Config:
        return self._configs.lookup(kernel, self._itemsize, self.key)

    def tokens(self, x: Tensor, config: Config, columns: int | None = None) -> Any:
        """An operand with a row for each token, whose tiles never reach into the next sequence."""
        # Making descriptors is much of a short call's time, and most kernels take the same ones.
        columns = columns or self.width
        key = id(x), config.descriptors, columns
        if key not in self._made:
            make = operand if self.chunks.offsets is None else packed_operand
            self._made[key] = x, make(x, self.chunks.size, config.descriptors, columns)
        return self._made[key][1]


_Call = TypeVar("_Call", bound=Call)


def run_steps(
    make: Callable[[int | None], _Call],
    steps: tuple[Callable[[_Call], None], Callable[[_Call], None]],
    chained: tuple[Tensor, Tensor, bool],
    relay: Relay | None,
    tensors: Sequence[Tensor | None],
    *settings: Hashable,
    pieces: int = 1,
) -> None:
    """`replay` the launches up to step 1 of `segments`, its chain, and those from step 3 on.

    `make` is told which of two `pieces` is next, or None. `chained` go to `Cuts.chain`.
    """
    before, after = steps

    def finish(x: _Call) -> None:
        if x.cuttable:
            x.cuts.chain(*chained)
        after(x)

    def whole() -> None:
        for half in (0, 1) if pieces > 1 else (None,):
            before(x := make(half))
            finish(x)

    settings = before.__code__, *settings
    if relay is None:
        replay(whole, tensors, *settings, middles=pieces > 1)
        return
    crossing = Crossing(relay, *chained)

    def sending() -> None:
        before(x := make(None))
        crossing.send(x.cuts)

    def receiving() -> None:
        crossing.receive((x := make(None)).cuts)
        finish(x)

    tensors = [*tensors, relay.bounds, crossing.own, crossing.everyones]
    replay(sending, tensors, *settings)
    crossing.gather()
    replay(receiving, tensors, relay.group.rank(), *settings)
