"""The gradients of q, k, a, b and the decay in mild chunks. Each dA is masked like its A.

    dq̃ = dO Ŝᵀ + dAqk k̃ + dAqb b̃      dk̃ = VĤᵀ + dAqkᵀq̃ + dAakᵀã
    dã = ZŜᵀ + dAak k̃ + dAab b̃        db̃ = UĤᵀ + dAqbᵀq̃ + dAabᵀã

    dg = revcumsum(q̃ dq̃ + ã dã − k̃ dk̃ − b̃ db̃) − ã dã + rowsum(S' ∘ H)

Most of dg's terms cancel. They do so exactly because each is made of the same rounded factors, and
for that reason rowsum(S' ∘ H) is taken as rowsum(Ŝ ∘ Ĥ) + colsum(k̃ ∘ VĤᵀ + b̃ ∘ UĤᵀ).
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from dplr_ops._configs import TABLE
from dplr_ops._kernels.decay import (
    ChunkDecay,
    grad_decay,
    load_totals,
    log_decay,
    split,
    token_sums,
    wide_operand,
)
from dplr_ops._kernels.float16 import float16_twin
from dplr_ops._kernels.hard_gradients import hard_gradients
from dplr_ops._kernels.operands import Factors, Operands, find_twin
from dplr_ops._kernels.pairs import (
    Wide,
    gradient_arguments,
    gradient_config,
    load_part,
    open_wide,
    own_part,
    product,
    row_products,
    store_part,
)
from dplr_ops._kernels.triangles import pinned_lag
from dplr_ops._problems import DeltaRule
from ops_common._kernels.launcher import launch
from ops_common._kernels.tile import LOG2E, Value, exp
from ops_common._linear._kernels.call import Scan, by_head
from ops_common._linear.problem import inputs
from ops_common._runtime.sizes import cdiv

_NAMES = "dplr.gradients", "dplr.hard_gradients"


@triton.jit
def _pairs(x: Wide, y: Wide, visible: tl.tensor, NUMERICS: tl.constexpr) -> tl.tensor:
    return wide_operand(tl.where(visible, product(x, y, NUMERICS.precision), 0.0), NUMERICS)


@triton.jit(do_not_specialize=["length", "heads", "blocks"])
def _dplr_gradients(
    q: Value,
    k: Value,
    a: Value,
    b: Value,
    w: Value,
    d_out: Value,
    z: Value,
    v: Value,
    u: Value,
    states: Value,
    d_states: Value,
    dq: Value,
    dk: Value,
    da: Value,
    db: Value,
    dw: Value,
    decay: ChunkDecay,
    scale: tl.float32,
    chunk_bounds: Value,
    length: tl.tensor,
    heads: tl.tensor,
    width: tl.tensor,
    blocks: tl.tensor,
    CHUNK: tl.constexpr,
    COLUMNS: tl.constexpr,
    VALUES: tl.constexpr,
    HELD: tl.constexpr,
    NUMERICS: tl.constexpr,
) -> None:
    PRECISION: tl.constexpr = NUMERICS.precision
    item, column = tl.program_id(0) // blocks, tl.program_id(0) % blocks * COLUMNS
    x = own_part(item, column, decay.totals, chunk_bounds, length, heads, width, CHUNK, COLUMNS)
    if (tl.load(decay.hard + item) != 0) | (x.start >= x.stop):
        return
    if tl.float16 == NUMERICS.dtype:
        tl.assume(width > 0)  # otherwise ptxas sets a descriptor inside a loop that may not run
    scale = tl.cast(scale, tl.float32)
    w, q, k = load_part(x, w), load_part(x, q), load_part(x, k)
    a, b = load_part(x, a), load_part(x, b)
    d_out, z = open_wide(x, d_out, VALUES, HELD), open_wide(x, z, VALUES, HELD)
    v, u = open_wide(x, v, VALUES, HELD), open_wide(x, u, VALUES, HELD)
    states = open_wide(x, states, VALUES, HELD, STATE=True)
    d_states = open_wide(x, d_states, VALUES, HELD, STATE=True)
    half = exp(0.5 * load_totals(x.totals, column, COLUMNS))
    through = row_products(states, d_states) * half * half

    apart = pinned_lag(CHUNK)
    weights = tl.where(apart >= 0, 0.5, -0.5).to(tl.bfloat16)
    dAqk = _pairs(d_out, v, apart >= 0, NUMERICS)
    dAqb = _pairs(d_out, u, apart >= 0, NUMERICS)
    dAak = _pairs(z, v, apart > 0, NUMERICS)
    dAab = _pairs(z, u, apart > 0, NUMERICS)

    g = log_decay(w, x.stop - x.start, NUMERICS.decay).T
    sums = token_sums(weights.T, split(g, NUMERICS.dtype), ON_RIGHT=True)
    k = wide_operand(k.T * exp(-sums), NUMERICS)
    b = wide_operand(b.T * exp(-sums), NUMERICS)
    q = wide_operand(q.T * scale * exp(sums), NUMERICS)
    a = wide_operand(a.T * exp(sums - g), NUMERICS)
    # Add a zero that the compiler cannot fold, so that it recomputes the exponentials below. It
    # would otherwise keep all three in registers and spill.
    again = sums * LOG2E + 0.0 * scale

    grad = product(d_states, v, PRECISION) * half[:, None]
    through += tl.sum(k * grad, 1)
    grad = tl.dot(q, dAqk, grad, input_precision=PRECISION)
    grad = tl.dot(a, dAak, grad, input_precision=PRECISION)
    terms = -(k * grad)
    store_part(x, (grad * tl.exp2(-again)).to(NUMERICS.dtype).T, dk)

    grad = product(d_states, u, PRECISION) * half[:, None]
    through += tl.sum(b * grad, 1)
    grad = tl.dot(q, dAqb, grad, input_precision=PRECISION)
    grad = tl.dot(a, dAab, grad, input_precision=PRECISION)
    terms -= b * grad
    again += 0.0 * scale
    store_part(x, (grad * tl.exp2(-again)).to(NUMERICS.dtype).T, db)

    grad = product(states, d_out, PRECISION) * half[:, None]
    grad = tl.dot(k, dAqk.T, grad, input_precision=PRECISION)
    grad = tl.dot(b, dAqb.T, grad, input_precision=PRECISION)
    terms += q * grad
    store_part(x, (grad * tl.exp2(again) * scale).to(NUMERICS.dtype).T, dq)

    grad = product(states, z, PRECISION) * half[:, None]
    grad = tl.dot(k, dAak.T, grad, input_precision=PRECISION)
    grad = tl.dot(b, dAab.T, grad, input_precision=PRECISION)
    store_part(x, (grad * tl.exp2(again - g.to(tl.float32) * LOG2E)).to(NUMERICS.dtype).T, da)

    grad *= a
    terms += grad
    through += 0.5 * tl.sum(terms, 1)
    dg = token_sums(weights, split(terms, NUMERICS.dtype), ON_RIGHT=True) - grad + through[:, None]
    store_part(x, grad_decay(dg, w.T, g, NUMERICS.decay).to(w.dtype).T, dw)


def fused_backward(p: DeltaRule, d_out: Tensor) -> Any:
    """The Gluon twin that takes the reverse scan with the gradients, if it can serve this call.

    A chunk's gradients then come from one program, which has read all else of that chunk first.
    """
    key, value = p.k.shape[3], p.v.shape[3]
    if max(key, value) > 64:
        return None
    tensors = by_head(*inputs(p).values(), d_out)
    configs = (TABLE.lookup(name, p.k.itemsize, key) for name in ("dplr.fused_scan", *_NAMES))
    twins = [find_twin(config, "backward", *tensors) for config in configs]
    return all(twins) and twins[0]


def gradients(x: Operands, reverse: Scan, grads: Factors) -> None:
    """`reverse` is the scan that has written H and Z."""
    if twin := float16_twin(x, "gradients"):
        twin.gradients(x, reverse, grads)
        return
    config, hard = (gradient_config(x, name) for name in _NAMES)
    fits = x.value <= x.width == 128
    if fits and (twin := x.twin(config, "gradients", reverse.values, *grads)):
        twin.gradients(x, reverse, grads)
    else:
        blocks = cdiv(x.key, config.streamed)
        arguments = gradient_arguments(x, config, reverse, grads)
        launch(_dplr_gradients, (x.items * blocks,), blocks=blocks, **arguments)
    hard_gradients(x, hard, reverse, grads)
