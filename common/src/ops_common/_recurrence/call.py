"""One call of a recurrence, as its launchers take it."""

from typing import Any

from torch import Tensor

from ops_common._configs import Config, Table
from ops_common._launch import operand, packed_operand
from ops_common._recurrence.chunks import find_chunks
from ops_common._recurrence.plan import plan_scan
from ops_common._recurrence.segments import segment_arguments
from ops_common._sizes import block_width


def by_head(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]


def contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def values_first(state: Tensor | None, v_first: bool) -> Tensor | None:
    return state if state is None or v_first else state.mT


class Call:
    def __init__(self, configs: Table, p: Any, table: Tensor | None) -> None:
        """`p` is a problem of `operator`, with aligned k and v. `table` is that of the chunks."""
        self.batch, length, self.heads, self.value = p.v.shape
        self.key, self._itemsize, self._configs = p.k.shape[3], p.k.itemsize, configs
        plan = plan_scan(p.k, p.v)
        self.chunks = find_chunks(self.batch, length, p.cu_seqlens, plan.chunk, table)
        self.split, self.cuttable = plan.split, plan.cuttable
        self.segments = self.batch * self.split.cuts + self.chunks.sequences
        # Tiles do not shrink for small heads, so the shapes tested on a GPU are all that there are.
        self.width = max(block_width(self.key), 64)
        self.segment_arguments = segment_arguments(self.chunks, self.split, self.heads)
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
