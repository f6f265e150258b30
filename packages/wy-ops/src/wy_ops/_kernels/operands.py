"""One call of the delta rule, as its kernels take it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ops_common._configs import Config
from ops_common._launch import dot_precision, operand, packed_operand
from ops_common._recurrence.chunks import find_chunks
from ops_common._recurrence.segments import segment_arguments
from ops_common._sizes import block_width
from wy_ops._configs import TABLE
from wy_ops._kernels.gates import TERMS
from wy_ops._problems import DeltaRule, Prepared


class Operands:
    def __init__(self, p: DeltaRule, prepared: Prepared, copies: list[Tensor]) -> None:
        """`p`'s q, k and v are aligned, and `copies` come from `allocate_copies`."""
        self.raw_q, self.raw_k, self.v = (x.transpose(1, 2) for x in p[:3])
        self.q, self.k = [x.transpose(1, 2) for x in copies] or (self.raw_q, self.raw_k)
        self.folded = p.l2norm and not copies
        self.scale, self.l2norm = p.scale, p.l2norm
        self.vectors, self.matrices, self.carried, self.maps, table = prepared
        self.batch, self.heads, length, self.value = self.v.shape
        self.key, self.group = self.k.shape[3], self.heads // self.k.shape[1]
        self.chunks = find_chunks(self.batch, length, p.cu_seqlens, p.chunk, table)
        self.split, self.cuttable = p.split, p.cuttable
        self.segments = self.batch * self.split.cuts + self.chunks.sequences
        # Tiles are never narrower than the table's least entry: see `_configs`.
        self.width = max(block_width(self.key), 64)
        self.constants = {"K": self.width, "PRECISION": dot_precision(self.k.dtype)}
        self.segment_arguments = segment_arguments(self.chunks, self.split, self.heads)
        self._made: dict[tuple[int, bool, int], tuple[Tensor, Any]] = {}

    def config(self, kernel: str) -> Config:
        return TABLE.lookup(kernel, self.k.itemsize, self.key)

    def tokens(self, x: Tensor, config: Config, columns: int | None = None) -> Any:
        """An operand with a row for each token, whose tiles never reach into the next sequence."""
        # Making descriptors is much of a short call's time, and most kernels take the same ones.
        columns = columns or self.width
        key = id(x), config.descriptors, columns
        if key not in self._made:
            make = operand if self.chunks.offsets is None else packed_operand
            self._made[key] = x, make(x, self.chunks.size, config.descriptors, columns)
        return self._made[key][1]

    def states(self, x: Tensor, config: Config, values: int) -> Any:
        return operand(x, values, config.descriptors, self.width)


def allocate_copies(p: DeltaRule) -> list[Tensor]:
    """Room for q and k normalised, where `norms` needs it."""
    return [x.new_empty(x.shape) for x in p[:2]] if p.l2norm and p.k.dtype == torch.float16 else []


class Scratch(NamedTuple):
    """What the backward's kernels hand to each other, mostly for each slot and value head."""

    states: Tensor
    """S, as `[V, K]`."""
    d_states: Tensor
    """H, likewise."""
    updates: Tensor
    """U."""
    terms: Tensor
    """See `gates`."""
    d_carried: Tensor
    """The state's gradient at each cut."""
    parts: Tensor | None
    """Each slot's share of the gradients of A_log and dt_bias."""


def allocate_scratch(p: DeltaRule, prepared: Prepared) -> Scratch:
    slots, heads, _, chunk = prepared.vectors.shape
    value, key = prepared.carried.shape[2:]
    return Scratch(
        p.v.new_empty(slots, heads, value, key),
        p.v.new_empty(slots, heads, value, key),
        p.v.new_empty(slots, heads, chunk, value),
        prepared.vectors.new_empty(slots, heads, TERMS.value, chunk),
        torch.empty_like(prepared.carried),
        None if p.A_log is None else prepared.vectors.new_empty(slots, heads, 2),
    )
