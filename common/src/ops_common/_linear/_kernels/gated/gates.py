"""The log decay −e^A_log softplus(x), for any x and A_log."""

import triton
import triton.language as tl

from ops_common._kernels.tile import Value, compiled_for, exp
from ops_common._linear.gated import LARGEST_A_LOG

_LARGEST_A_LOG = tl.constexpr(LARGEST_A_LOG)


@triton.jit
def softplus(x: tl.tensor, QUICK: tl.constexpr = False) -> tl.tensor:
    """`QUICK` takes the hardware's approximations, for a relative error of up to 4e-6."""
    y = exp(-tl.abs(x)) if QUICK else tl.exp(-tl.abs(x))
    series = y * (1 - y * (1 / 2 - y * (1 / 3 - y * (1 / 4 - y / 5))))
    if QUICK and compiled_for(8):
        PTX: tl.constexpr = "lg2.approx.ftz.f32 $0, $1;"
        log = (
            tl.inline_asm_elementwise(PTX, "=r,r", [1 + y], tl.float32, True, 1)
            * 0.6931471805599453
        )
    else:
        log = tl.log(1 + y)
    return tl.where(x < 0, 0.0, x) + tl.where(y < 0.05, series, log)


@triton.jit
def gate_terms(raw: tl.tensor, A_log: tl.tensor) -> Value:
    """The argument of softplus, and the factor −e^A_log kept finite: see `LARGEST_A_LOG`."""
    large = A_log > _LARGEST_A_LOG
    excess = tl.where(large, A_log - _LARGEST_A_LOG, 0.0)
    return raw + excess, -tl.exp(tl.where(large, _LARGEST_A_LOG, A_log))
