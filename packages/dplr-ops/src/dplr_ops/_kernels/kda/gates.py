"""KDA's gates and their derivatives, for tiles of any layout. With x = raw + dt_bias, g is

"log": raw      "softplus": −e^A_log softplus(x)      "sigmoid": lower_bound sigmoid(e^A_log x)
"""

import dataclasses
from typing import NamedTuple

import triton
import triton.language as tl

from dplr_ops._kernels.decay import LOWEST
from dplr_ops._kernels.kda.tiles import Place, load_at
from dplr_ops._problems import Kda
from ops_common._kernels.tile import LOG2E, Value, exp, sigmoid, to_float32
from ops_common._linear._kernels.gated.gates import gate_terms, softplus
from ops_common._linear._kernels.gated.vectors import divisible
from ops_common._linear.gated import LARGEST_A_LOG

# The first two rows of the `vectors`, which `prepare` writes for the backward: β and rq.
STRENGTH, INVERSE_Q_NORM = map(tl.constexpr, range(2))
_LARGEST_A_LOG = tl.constexpr(LARGEST_A_LOG)


@dataclasses.dataclass(frozen=True)
class Settings:
    """The kernels' constexpr `SETTINGS`. `Kda` describes them."""

    gate: tl.constexpr
    lower_bound: tl.constexpr
    sigmoid_factor: tl.constexpr
    l2norm: tl.constexpr


def settings(p: Kda) -> Settings:
    values = p.gate, float(p.lower_bound), p.sigmoid_factor, p.use_qk_l2norm_in_kernel
    return Settings(*map(tl.constexpr, values))


class Gates(NamedTuple):
    g: Value
    beta: Value
    A_log: Value
    dt_bias: Value
    key: Value
    """Each head's entries in `dt_bias`, which has no padding."""


@triton.jit
def _sigmoid_rate(A_log: tl.tensor) -> tl.tensor:
    return tl.exp(tl.where(A_log > _LARGEST_A_LOG, _LARGEST_A_LOG, A_log))


@triton.jit
def _floored(g: tl.tensor) -> tl.tensor:
    return tl.maximum(g, LOWEST, tl.PropagateNan.ALL)


@triton.jit
def log_decay(x: tl.tensor, A_log: tl.tensor, factor: Value, SETTINGS: tl.constexpr) -> tl.tensor:
    """`factor` times a finite g."""
    if SETTINGS.gate == "sigmoid":
        root = tl.rsqrt(1 + tl.exp2(x * (_sigmoid_rate(A_log) * -LOG2E)))
        if SETTINGS.lower_bound >= LOWEST:
            x, factor = root * root, factor * SETTINGS.lower_bound
        else:
            x = _floored(root * root * SETTINGS.lower_bound)
    elif SETTINGS.gate == "softplus":
        x, rate = gate_terms(x, A_log)
        x = _floored(rate * softplus(x, QUICK=True))
    else:
        x = _floored(x)
    return x * factor


@triton.jit
def _inverse_square(x: tl.tensor) -> tl.tensor:
    root = tl.rsqrt(x * x)
    return root * root


@triton.jit
def grad_gate(dg: tl.tensor, x: tl.tensor, A_log: tl.tensor, SETTINGS: tl.constexpr) -> Value:
    """From dg, which is 0 where g is below the floor: dx, and the terms of A_log's gradient."""
    by_rate = dg
    if SETTINGS.gate == "softplus":
        x, rate = gate_terms(x, A_log)
        by_rate = dg * _floored(rate * softplus(x, QUICK=True))
        dg *= rate * sigmoid(x)
    elif SETTINGS.gate == "sigmoid":
        # The slope is 0 beyond the clamp, and 0 × ∞ would be NaN.
        rate = _sigmoid_rate(A_log)
        x = tl.minimum(tl.maximum(x * rate, LOWEST), -LOWEST)
        tail = exp(-tl.abs(x))
        dg *= tail * _inverse_square(1 + tail)
        by_rate, dg = dg * x * SETTINGS.lower_bound, dg * (rate * SETTINGS.lower_bound)
    return dg, by_rate


@triton.jit
def load_gate(gates: Gates, at: Place, tokens: tl.tensor, columns: tl.tensor) -> Value:
    """The raw gate, dt_bias and A_log, for `gate_input`. Nothing here waits for the loads."""
    bias, A_log = tl.cast(0.0, tl.float32), tl.cast(0.0, tl.float32)
    if gates.dt_bias is not None:
        bias = tl.load(gates.dt_bias + at.head * gates.key + columns, columns < gates.key, 0)[
            None, :
        ]
    if gates.A_log is not None:
        A_log = tl.load(gates.A_log + at.head)
    return load_at(gates.g, at.head, at, tokens, columns), bias, A_log


@triton.jit
def gate_input(gate: Value) -> Value:
    """x and A_log, in float32."""
    return to_float32(gate[0]) + gate[1].to(tl.float32), gate[2].to(tl.float32)


@triton.jit
def strength(beta: tl.tensor, SETTINGS: tl.constexpr) -> tl.tensor:
    beta = beta.to(tl.float32)
    if SETTINGS.sigmoid_factor:
        beta = SETTINGS.sigmoid_factor * sigmoid(beta)
    return beta


@triton.jit
def store_grad_beta(
    sums: Value,
    strengths: tl.tensor,
    beta: tl.tensor,
    d_beta: tl.tensor,
    where: Value,
    SETTINGS: tl.constexpr,
) -> None:
    """`sums` has each row's Σ k dw and Σ Z U, and `where` comes from `beta_at`.

    The second is β times the first. It cancels less on correlated keys, so it serves unless β is
    small.
    """
    offsets, real = where
    grad = tl.where(divisible(strengths), sums[1] / strengths, sums[0])
    if SETTINGS.sigmoid_factor:
        logit = tl.load(beta + offsets, real, 0).to(tl.float32)
        grad *= SETTINGS.sigmoid_factor * sigmoid(logit) * sigmoid(-logit)
    tl.store(d_beta + offsets, grad, real)
