"""One call of a recurrence, as its launchers take it."""

from typing import Any

from torch import Tensor

from ops_common._kernels.operands import operand, packed_operand
from ops_common._linear._kernels.chunks import find_chunks
from ops_common._linear._kernels.context_parallel import exchange
from ops_common._linear._kernels.segments import Cuts
from ops_common._linear.context_parallel import ContextParallel
from ops_common._linear.split import ChunkTable, plan_scan
from ops_common._runtime.configs import Config, Table
from ops_common._runtime.sizes import block_width


def by_head(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]


def contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def values_first(state: Tensor | None, v_first: bool) -> Tensor | None:
    return state if state is None or v_first else state.mT


class Call:
    def __init__(
        self, configs: Table, p: Any, table: ChunkTable, cp: ContextParallel | None
    ) -> None:
        """`p` is a problem of `operator`, with aligned k and v."""
        self.batch, length = p.v.shape[:2]
        self.heads, self.key, self.value = int(p.v.shape[2]), int(p.k.shape[3]), int(p.v.shape[3])
        self._itemsize, self._configs = p.k.itemsize, configs
        plan = plan_scan(p.k, p.v, sharded=cp is not None)
        self.chunks = find_chunks(self.batch, length, plan.chunk, table)
        self.cuts = Cuts(self.chunks, plan.split, cp.bounds if cp else None)
        self.cuttable, self._cp = plan.cuttable, cp
        self.segments = self.batch * self.cuts.split.cuts + self.chunks.sequences
        # Tiles do not shrink for small heads, so the shapes tested on a GPU are all that there are.
        self.width = max(block_width(self.key), 64)
        self.segment_arguments = self.cuts.arguments(self.heads)

    def config(self, kernel: str) -> Config:
        return self._configs.lookup(kernel, self._itemsize, self.key)

    def tokens(self, x: Tensor, config: Config, columns: int | None = None) -> Any:
        """An operand with a row for each token, whose tiles never reach into the next sequence."""
        make = operand if self.chunks.offsets is None else packed_operand
        return make(x, self.chunks.size, config.descriptors, columns or self.width)

    def link_segments(self, carried: Tensor, maps: Tensor, reverse: bool) -> None:
        """Step 2 of `segments`, after taking in the state that other ranks pass on."""
        if self._cp is not None:
            exchange(self._cp, self.cuts, carried, maps, reverse)
        if self.cuttable:
            self.cuts.chain(carried, maps, reverse)
