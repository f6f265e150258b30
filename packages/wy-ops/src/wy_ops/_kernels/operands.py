"""One call of the delta rule, as its kernels take it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ops_common._kernels.operands import gluon_twin
from ops_common._linear._kernels.call import by_head
from ops_common._linear._kernels.gated.call import GatedCall
from ops_common._runtime.configs import Config
from wy_ops._configs import IN_FLOAT16, TABLE
from wy_ops._kernels.vectors import TERMS
from wy_ops._problems import DeltaRule, Saved


class Operands(GatedCall):
    RULE, CONFIGS = "wy", TABLE

    def config(self, kernel: str) -> Config:
        half = self.k.dtype == torch.float16
        return super().config(IN_FLOAT16.get(kernel, kernel) if half else kernel)

    def twin(self, config: Config, name: str, *others: Tensor) -> Any:
        return gluon_twin(config, f"{__package__}.{name}", self.q, self.k, self.v, *others)


class Scratch(NamedTuple):
    """What the backward's kernels hand to each other, mostly for each slot and value head."""

    states: Tensor
    """S, the incoming state, as `[V, K]`."""
    d_states: Tensor
    """H, the gradient of the outgoing state, likewise."""
    updates: Tensor
    """U."""
    terms: Tensor
    """See `gates`."""
    partials: Tensor | None
    """Each slot's partial sums for the gradients of A_log and dt_bias, over the whole batch."""
    dv: Tensor | None
    """A float32 buffer for dV, which float16 inputs need."""

    def working_dv(self, dv: Tensor) -> Tensor:
        return dv if self.dv is None else by_head(self.dv)[0]


def allocate_scratch(p: DeltaRule, saved: Saved, parts: int) -> Scratch:
    whole, heads, _, chunk = saved.vectors.shape
    slots, (value, key) = whole // parts, saved.h_split.shape[2:]
    working, widened = saved.matrices.new_empty, saved.matrices.dtype != p.v.dtype
    return Scratch(
        working(slots, heads, value, key),
        working(slots, heads, value, key),
        working(slots, heads, chunk, value),
        saved.vectors.new_empty(slots, heads, TERMS.value, chunk),
        None if p.A_log is None else saved.vectors.new_empty(whole, heads, 2),
        working(p.v.shape[0] // parts, *p.v.shape[1:]) if widened else None,
    )
