"""One call of the gated delta rule or of KDA, as the scans take it."""

from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from ops_common._kernels.operands import gluon_twin, operand
from ops_common._linear._kernels.call import Call, Scan
from ops_common._linear._kernels.solve_tril import inverse_precision
from ops_common._linear.context_parallel import ContextParallel
from ops_common._runtime.configs import Config


class Keys(NamedTuple):
    """The `[B, H, T, K]` tensors that the scans multiply with the state."""

    q: Tensor
    k: Tensor
    written: Tensor | None
    """KDA's keys for writing the state, which carry another decay than those that read it."""


class GatedCall(Call):
    """`saved` has the `vectors`, and the `matrices` T and P of each slot and value head."""

    RULE: ClassVar[str]
    """The prefix of its kernels' names in `CONFIGS`."""

    def __init__(self, p: Any, saved: Any, cp: ContextParallel | None) -> None:
        super().__init__(p, saved, cp)
        self.vectors, self.matrices = saved.vectors, saved.matrices
        self.l2norm, self.group = p.use_qk_l2norm_in_kernel, self.heads // self.k.shape[1]
        precision = inverse_precision(self.k.dtype, bounded=False)
        self.constants = {"K": self.width, "PRECISION": precision}

    @property
    def keys(self) -> Keys:
        return Keys(self.q, self.k, None)

    @property
    def scan_arguments(self) -> dict[str, Any]:
        """What all the scans' kernels take."""
        sizes = {"group": self.heads // self.keys.k.shape[1], "height": self.value}
        return {"vectors": self.vectors, **sizes, **self.segment_arguments}

    @property
    def skips_decayed(self) -> bool:
        """Whether a first pass may stop early: see `chunks_until_decayed`."""
        return self.l2norm and self.keys.written is None

    def scan_twin(self, config: Config, *others: Tensor) -> Any:
        return gluon_twin(config, f"{__package__}.scan", self.keys.q, self.keys.k, self.v, *others)

    def chain(self, scan: Scan) -> None:
        if twin := gluon_twin(self.config(f"{self.RULE}.map"), "ops_common._linear._kernels.chain"):
            twin.chain(self.splits, scan.h_split, self.saved.transitions, scan.reverse)
        else:
            super().chain(scan)

    def states(self, x: Tensor | None, config: Config, values: int) -> Any:
        return operand(x, values, config.descriptors, self.width)
