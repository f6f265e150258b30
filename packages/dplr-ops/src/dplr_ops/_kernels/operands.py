"""One call of the rule, as its kernels take it."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dplr_ops._configs import TABLE
from dplr_ops._problems import DeltaRule, Saved
from ops_common._kernels.operands import gluon_twin, pointer_operand, triton_type
from ops_common._linear._kernels.call import Call, by_head
from ops_common._linear._kernels.solve_tril import inverse_precision
from ops_common._linear.batch_split import half_of
from ops_common._linear.context_parallel import ContextParallel
from ops_common._runtime.configs import Config
from ops_common._runtime.sizes import cdiv


class Scanned(NamedTuple):
    """What a scan leaves for each chunk: S and U, or in reverse H and Z."""

    states: Tensor
    updates: Tensor


class Direction(NamedTuple):
    """What a scan starts from: V and the initial state, or their like for the gradients."""

    values: Tensor
    given: Tensor | None
    carried: Tensor
    reverse: bool


def find_twin(config: Config, name: str, *tensors: Tensor) -> Any:
    """The twins take a bfloat16 decay among bfloat16 operands."""
    fits = all(x.dtype == torch.bfloat16 for x in tensors)
    return fits and gluon_twin(config, f"{__package__}.{name}", *tensors)


class Operands(Call):
    def __init__(
        self,
        p: DeltaRule,
        saved: Saved,
        scores: list[Tensor],
        cp: ContextParallel | None,
        half: int | None,
    ) -> None:
        """`p`'s tensors are aligned. `scores` are Aqk, Aqb and Aak, as `[B, H, T, chunk]`."""
        self.own = functools.partial(half_of, half=half)
        p, saved = self.own(p), self.own(saved)
        super().__init__(TABLE, p, saved.table, cp)
        self.q, self.k, self.v, self.a, self.b, self.w = by_head(p.q, p.k, p.v, p.a, p.b, p.w)
        self.saved, self.scores = saved, scores
        self.forward = Scanned(saved.states, saved.updates)
        self.fused = p.k.dtype == torch.bfloat16 and self.key <= 64
        """Whether the scans compute the scores of mild chunks, which beats storing them."""
        self.shared = {
            "totals": pointer_operand(saved.totals),
            "hard": saved.hard,
            "scale": p.scale,
            "heads": self.heads,
            "DECAY": p.decay,
            "DTYPE": triton_type(p.k.dtype),
            "PRECISION": inverse_precision(p.k.dtype, bounded=False),
        }

    def twin(self, config: Config, name: str, *others: Tensor) -> Any:
        return find_twin(config, name, self.q, self.k, self.v, self.a, self.b, self.w, *others)

    def factors(self, config: Config, columns: int | None = None) -> dict[str, Any]:
        """The inputs that have a column for each key channel."""
        return {name: self.tokens(getattr(self, name), config, columns) for name in "qkabw"}

    def matrices(self, config: Config) -> dict[str, Any]:
        named = zip(
            ["inverses", "qk", "qb", "ak"], [self.saved.inverses, *self.scores], strict=True
        )
        return {name: self.tokens(x, config, self.chunks.size) for name, x in named}

    @property
    def items(self) -> int:
        return self.chunks.slots * self.heads

    @property
    def hard_groups(self) -> tuple[int, dict[str, int]]:
        """The programs of a kernel for hard chunks, and its arguments for `levels.own_items`."""
        group = torch.sym_min(cdiv(self.items, 2048), 32)
        return cdiv(self.items, group), {"items": self.items, "group": group}
