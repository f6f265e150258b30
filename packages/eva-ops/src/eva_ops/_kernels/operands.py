"""A problem's tensors in the form that the kernels take."""

import functools
from typing import Any

import torch
from torch import Tensor

from eva_ops._configs import TABLE
from eva_ops._kernels.segments import count_slots
from eva_ops._problems import Aggregation, Pooling
from ops_common._kernels.operands import (
    aligned,
    dot_precision,
    gluon_twin,
    operand,
    pointer_operand,
)
from ops_common._runtime.configs import Config
from ops_common._runtime.sizes import ALIGNMENT, block_width


def aligned_pooling(p: Pooling) -> Pooling:
    hidden = None if p.hidden is None else p.hidden.contiguous().view(torch.uint8)
    k, v, mu, phi = map(aligned, (p.k, p.v, p.mu, p.phi))
    return p._replace(k=k, v=v, mu=mu, phi=phi, hidden=hidden)


def streamed(config: Config, *tensors: Tensor) -> list[Any]:
    """Operands for a kernel's loop.

    The backward loads its resident tiles through pointers: Triton waits for each descriptor load
    outside a loop before it starts the next, which cost up to 5% on an H100.
    """
    return [operand(x, config.streamed, config.descriptors) for x in tensors]


class Operands:
    """What the four attention kernels have in common."""

    def __init__(self, a: Aggregation) -> None:
        self.q, self.k, self.v = aligned(a.q), aligned(a.k), aligned(a.v)
        self.doc_bounds, self.scale, self.earlier = a.doc_bounds, a.scale, a.earlier
        self.window, self.chunk, self.summaries = a.window, a.chunk, a.pooled_k.shape[2]
        if a.doc_bounds is None:
            # No query sees the rest, and they may be uninitialised.
            seen = (a.q.shape[2] - 1) // a.window * a.window // a.chunk
            seen += 0 if a.earlier is None else a.earlier
            self.summaries = torch.sym_min(self.summaries, seen)
        # A descriptor cannot be empty, so k and v then stand in. They are never read.
        self.pooled_k, self.pooled_v = self.k, self.v
        if self.summaries:
            self.pooled_k = aligned(a.pooled_k.narrow(2, 0, self.summaries))
            self.pooled_v = aligned(a.pooled_v.narrow(2, 0, self.summaries))
        masks = a.window_mask, a.chunk_mask
        self.mask_operands: tuple[Any, ...] | None = None
        if any(mask is not None for mask in masks):
            self.mask_operands = tuple(self._mask_operand(mask) for mask in masks)

    @functools.cached_property
    def queues(self) -> list[Tensor]:
        """The atomic counters of the Gluon twins' tile schedulers: for queries, and for keys."""
        counts = self.q.new_zeros(2 * ALIGNMENT, dtype=torch.int32)
        return [counts.narrow(0, start, ALIGNMENT) for start in (0, ALIGNMENT)]

    def _mask_operand(self, mask: Tensor | None) -> tuple[Any, ...]:
        if mask is None or mask.shape[3] == 0:
            # Loads past an operand's width give 0, which hides nothing.
            return self.q.new_empty(ALIGNMENT, dtype=torch.uint8), 0, 0, 0, 0
        return pointer_operand(aligned(mask.view(torch.uint8)))

    def config(self, kernel: str) -> Config:
        name = "eva.dense_masks" if self.mask_operands else kernel
        return TABLE.lookup(name, self.q.itemsize, max(self.k.shape[3], self.v.shape[3]))

    def twin(self, config: Config, module: str, *others: Tensor) -> Any:
        """The Gluon twins mask scores before scaling them, and divide by the scale."""
        tensors = self.q, self.k, self.v, self.pooled_k, self.pooled_v, *others
        return 1e-10 < self.scale < 1e10 and gluon_twin(config, module, *tensors)

    def slots(self, tile: int) -> int:
        return count_slots(self.q.shape[2], self.window, tile, packed=self.doc_bounds is not None)

    def streamed_keys(self, config: Config) -> list[Any]:
        return streamed(config, self.k, self.v, self.pooled_k, self.pooled_v)

    def arguments(self, config: Config) -> dict[str, Any]:
        return {
            "doc_bounds": self.doc_bounds,
            "scale": self.scale,
            "group": self.q.shape[1] // self.k.shape[1],
            "length": self.q.shape[2],
            "window": self.window,
            "chunk": self.chunk,
            "summaries": self.summaries,
            "earlier": self.earlier,
            "RESIDENT": config.resident,
            "STREAMED": config.streamed,
            "K": block_width(self.k.shape[3]),
            "V": block_width(self.v.shape[3]),
            "PRECISION": dot_precision(self.q.dtype),
            **config.options,
        }
