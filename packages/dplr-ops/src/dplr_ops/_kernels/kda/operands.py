"""One call of KDA, as its kernels take it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dplr_ops._configs import KDA_TABLE
from dplr_ops._kernels.kda.gates import Gates, settings
from dplr_ops._problems import Kda, KdaSaved
from ops_common._kernels.operands import gluon_twin, pointer_operand
from ops_common._linear._kernels.call import by_head
from ops_common._linear._kernels.gated.call import GatedCall, Keys
from ops_common._runtime.configs import Config


class Operands(GatedCall):
    RULE, CONFIGS = "kda", KDA_TABLE

    @property
    def keys(self) -> Keys:
        return Keys(self.saved.q_read, self.saved.k_read, self.saved.k_written)

    def config(self, kernel: str) -> Config:
        scans = kernel not in ("kda.prepare", "kda.gradients")
        widened = self.matrices.dtype != self.k.dtype
        return super().config("kda.widened_scan" if scans and widened else kernel)

    def twin(self, config: Config, name: str, *others: Tensor) -> Any:
        fits = self.matrices.dtype == torch.bfloat16
        return fits and gluon_twin(config, f"{__package__}.{name}", *others)

    @property
    def chunk_arguments(self) -> dict[str, Any]:
        """What `prepare` and `gradients` both take."""
        p = self.p
        key = 0 if p.dt_bias is None else int(p.dt_bias.shape[0]) // self.heads
        return {
            "gates": Gates(pointer_operand(*by_head(p.g)), p.beta, p.A_log, p.dt_bias, key),
            "vectors": self.vectors,
            "scale": p.scale,
            "chunk_bounds": self.chunks.chunk_bounds,
            "length": self.chunks.length,
            "heads": self.heads,
            "group": self.group,
            "SETTINGS": settings(p),
        }


class Scratch(NamedTuple):
    """What the backward's kernels hand to each other."""

    states: Tensor
    """Each slot's incoming state S, as `[V, K]`."""
    d_states: Tensor
    """H, the gradient of its outgoing state, likewise."""
    updates: Tensor
    """Its U."""
    d_A_log: Tensor | None
    """Each slot's partial sums, over the whole batch."""
    d_dt_bias: Tensor | None
    dq: Tensor | None
    """`[B, HV, T, K]` in float32, if the gradient has fewer heads or another type."""
    dk: Tensor | None
    dv: Tensor | None

    def working(self, grads: Kda, own: Callable[[Any], Any]) -> Kda:
        """Where the kernels write the gradients of one part of the batch."""
        buffers = {"q": self.dq, "k": self.dk, "v": self.dv}
        buffers |= {"A_log": own(self.d_A_log), "dt_bias": own(self.d_dt_bias)}
        changes: dict[str, Any] = {name: x for name, x in buffers.items() if x is not None}
        return grads._replace(**changes)


def allocate_scratch(p: Kda, saved: KdaSaved, parts: int) -> Scratch:
    whole, heads, _, chunk = saved.vectors.shape
    slots, (value, key) = whole // parts, saved.h_split.shape[2:]
    rows = p.v.shape[0] // parts, heads, p.v.shape[1]
    working, widened = saved.matrices.new_empty, saved.matrices.dtype != p.v.dtype
    summed = widened or p.k.shape[2] != heads
    return Scratch(
        states=working(slots, heads, value, key),
        d_states=working(slots, heads, value, key),
        updates=working(slots, heads, chunk, value),
        d_A_log=None if p.A_log is None else saved.vectors.new_empty(whole, heads, 1),
        d_dt_bias=None if p.dt_bias is None else saved.vectors.new_empty(whole, heads, key),
        dq=saved.vectors.new_empty(*rows, key) if summed else None,
        dk=saved.vectors.new_empty(*rows, key) if summed else None,
        dv=working(*rows, value) if widened else None,
    )
