"""One call of the delta rule, as its kernels take it."""

import functools
from typing import Any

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

    @property
    def trains(self) -> bool:
        return self.saved.matrices.dim() > 1

    def allocate_matrices(self) -> None:
        """Outside training, only some kernels need room for them."""
        if not self.trains:
            size = self.chunks.size
            self.matrices = self.matrices.new_empty(*self.vectors.shape[:2], 2 * size, size)

    @property
    def bounded(self) -> bool:
        """Whether the inverse may be taken in float16.

        That drops terms below 1e-7. Times a large state, those would show in a float16 output.
        """
        return self.l2norm and self.k.dtype != torch.float16

    @property
    def prepare_config(self) -> Config:
        return self.config("wy.prepare" if self.bounded else "wy.prepare_unnormed")

    def config(self, kernel: str) -> Config:
        half = self.k.dtype == torch.float16
        return super().config(IN_FLOAT16.get(kernel, kernel) if half else kernel)

    def twin(self, config: Config, name: str, *others: Tensor) -> Any:
        return gluon_twin(config, f"{__package__}.{name}", self.q, self.k, self.v, *others)


class Scratch:
    """What the backward's kernels hand to each other, mostly for each slot and value head.

    Each tensor is allocated at its first use, and serves every part of the batch.
    """

    def __init__(self, p: DeltaRule, saved: Saved, parts: int) -> None:
        whole, heads, _, self._chunk = saved.vectors.shape
        self._p, self._saved, self._parts = p, saved, parts
        self._items = whole // parts, heads
        self._terms: Tensor | None = None
        self._by_run: tuple[Tensor, Tensor] | None = None
        self.d_states = saved.matrices.new_empty(*self._items, *saved.h_split.shape[2:])
        """H, the gradient of the outgoing state, as `[V, K]`."""
        self.partials = None if p.A_log is None else saved.vectors.new_empty(whole, heads, 2)
        """Each slot's partial sums for the gradients of A_log and dt_bias, over the whole batch."""

    @functools.cached_property
    def states(self) -> Tensor:
        """S, the incoming state, likewise."""
        return self.d_states.new_empty(self.d_states.shape)

    @functools.cached_property
    def updates(self) -> Tensor:
        """U."""
        return self.d_states.new_empty(*self._items, self._chunk, self.d_states.shape[2])

    @functools.cached_property
    def wide_dv(self) -> Tensor:
        """A float32 buffer for dV, which float16 inputs need."""
        batch, *sizes = self._p.v.shape
        return by_head(self.d_states.new_empty(batch // self._parts, *sizes))[0]

    def by_run(self, dq: Tensor, runs: int) -> tuple[Tensor, Tensor]:
        """dq and dk, with a head for each run of programs that adds to one."""
        if self._by_run is None:
            shape = dq.shape[0], runs, *dq.shape[2:]
            self._by_run = dq.new_empty(shape), dq.new_empty(shape)
        return self._by_run

    def terms(self, parts: int = 1) -> Tensor:
        """See `gates`, which sums each head's `parts`."""
        if self._terms is None:
            shape = *self._items, parts * TERMS.value, self._chunk
            self._terms = self._saved.vectors.new_empty(shape)
        return self._terms
