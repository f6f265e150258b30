"""One call of the rule, as its kernels take it."""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from dplr_ops._configs import TABLE
from dplr_ops._kernels.decay import ChunkDecay, Numerics
from dplr_ops._problems import DeltaRule, Saved
from ops_common._kernels.operands import gluon_twin, pointer_operand, triton_type
from ops_common._kernels.tile import Value
from ops_common._linear._kernels.call import Call, by_head
from ops_common._linear._kernels.solve_tril import inverse_precision
from ops_common._linear.context_parallel import ContextParallel
from ops_common._runtime.configs import Config
from ops_common._runtime.sizes import cdiv


class Factors(NamedTuple):
    """In a kernel: the inputs that have a column for each key channel, or their gradients."""

    q: Value
    k: Value
    a: Value
    b: Value
    w: Value


class Scores(NamedTuple):
    """Aqk, Aqb and Aak, as `[B, H, T, chunk]`."""

    qk: Tensor
    qb: Tensor
    ak: Tensor


def find_twin(config: Config, name: str, *tensors: Tensor) -> Any:
    """The Gluon twins take only bfloat16, for the decay too."""
    fits = all(x.dtype == torch.bfloat16 for x in tensors)
    return fits and gluon_twin(config, f"{__package__}.{name}", *tensors)


class Operands(Call):
    CONFIGS = TABLE
    scores: Scores
    """The forward and the backward each give these their memory."""

    def __init__(self, p: DeltaRule, saved: Saved, cp: ContextParallel | None) -> None:
        super().__init__(p, saved, cp)
        self.a, self.b, self.w = by_head(p.a, p.b, p.w)

    def wide_twin(self, values: Tensor) -> Any:
        """The Gluon twin of the scan for keys above 64, if it can take these values."""
        return self.key > 64 and self.twin(self.config("dplr.scan"), "wide_scan", values)

    def fuses(self, values: Tensor) -> bool:
        """Whether a scan computes the scores of mild chunks, which beats storing them."""
        return (self.k.dtype == torch.bfloat16 and self.key <= 64) or bool(self.wide_twin(values))

    def shared(self, first_w: bool = False) -> dict[str, Any]:
        """The arguments that all the plain kernels take."""
        w_rows = pointer_operand(self.w) if first_w else None
        dtype, precision = triton_type(self.k.dtype), inverse_precision(self.k.dtype, bounded=False)
        return {
            "decay": ChunkDecay(w_rows, pointer_operand(self.saved.totals), self.saved.hard),
            "scale": self.p.scale,
            "heads": self.heads,
            "NUMERICS": Numerics(*map(tl.constexpr, (self.p.decay, dtype, precision))),
        }

    def twin(self, config: Config, name: str, *others: Tensor) -> Any:
        return find_twin(config, name, self.q, self.k, self.v, self.a, self.b, self.w, *others)

    def factors(self, config: Config, columns: int | None = None) -> dict[str, Any]:
        return {x: self.tokens(getattr(self, x), config, columns) for x in Factors._fields}

    def matrices(self, config: Config) -> dict[str, Any]:
        named = {"inverses": self.saved.inverses, **self.scores._asdict()}.items()
        return {name: self.tokens(x, config, self.chunks.size) for name, x in named}

    @property
    def items(self) -> int:
        return self.chunks.slots * self.heads

    @property
    def hard_groups(self) -> tuple[int, dict[str, int]]:
        """The programs of a kernel for hard chunks, and its arguments for `levels.own_items`."""
        group = torch.sym_min(cdiv(self.items, 2048), 32)
        return cdiv(self.items, group), {"items": self.items, "group": group}
