"""The pooling's backward for a tile of tokens: on its own, or as the end of the dK/dV kernel.

With x and y the gradients of a token's summaries k̄ and v̄:

    u = α (k − k̄)·x      w = s ω (v − v̄)·y
    dk = α x + u μ + w (φ − k)      dv = ω y      dμ = Σ u k      dφ = Σ w k

Every term is a matrix product, so k and v stay in shared memory. Elementwise they would not fit in
registers beside dK and dV.

When a chunk's tokens are alike, the differences cancel, and so do the sums since Σ u = Σ w = 0.
That is why k̄ and v̄ are the forward's float32 ones, and why u and w are each split into a
rounded part and its rounding error.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from eva_ops._configs import TABLE
from eva_ops._kernels.segments import SIZES, Document, Row, place, round_down
from eva_ops._kernels.summarise import saved_operands
from eva_ops._problems import Pooling, Saved
from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import aligned, dot_precision, pointer_operand
from ops_common._kernels.tile import (
    Value,
    gather_rows,
    load_row,
    masked_exp2,
    open_rows,
    store_tile,
)
from ops_common._runtime.sizes import block_width, cdiv

# The least inner size of a matrix product.
_NARROW = tl.constexpr(16)


class PoolingInputs(NamedTuple):
    """The operands that this step reads."""

    mu: Any
    phi: Any
    saved: Saved
    d_pooled_k: Any
    d_pooled_v: Any


class Tokens(NamedTuple):
    """A tile of one document's tokens."""

    k: tl.tensor
    v: tl.tensor
    start: tl.tensor
    stop: tl.tensor
    present: tl.tensor
    document: Document


def pooling_inputs(
    mu: Tensor, phi: Tensor, saved: list[Tensor], d_pooled: list[Tensor]
) -> PoolingInputs:
    mu_rows, phi_rows, x, y = (pointer_operand(aligned(t)) for t in (mu, phi, *d_pooled))
    return PoolingInputs(mu_rows, phi_rows, saved_operands(Saved(*saved)), x, y)


def parameter_sums(k: Tensor, slots: int, width: int) -> Tensor:
    """Zeros for each slot's partial sums of dμ and dφ, as `[B, H, slots, 2, D]`."""
    return k.new_zeros(*k.shape[:2], slots, 2, width, dtype=torch.float32)


@triton.jit
def _shrink(largest: tl.tensor) -> tl.tensor:
    """A divisor that brings `largest` into float16's range. Sums over many queries can leave it."""
    return tl.maximum(largest * (1 / 32768), 1.0)


@triton.jit
def _load_summaries(
    means: Value, d_pooled: Value, chunks: tl.tensor, wanted: tl.tensor, tile: tl.tensor
) -> Value:
    """Each chunk's x / gain in the tile's type, k̄·x / gain, and gain; or the same for values."""
    x = gather_rows(d_pooled, chunks, wanted, tile.shape[1]).to(tl.float32)
    mean = gather_rows(means, chunks, wanted, tile.shape[1])
    gain = tl.full(chunks.shape, 1.0, tl.float32)
    if tile.dtype == tl.float16:
        gain = _shrink(tl.max(tl.abs(x), 1))
    x = (x * (1 / gain)[:, None]).to(tile.dtype)
    return x, tl.sum(mean * x.to(tl.float32), 1), gain


@triton.jit
def _spread(
    grad: tl.tensor,
    tile: tl.tensor,
    exponent: tl.tensor,
    member: tl.tensor,
    summaries: Value,
    PRECISION: tl.constexpr,
) -> Value:
    """`grad + α x` and `α (k − k̄)·x`, or the same for values. `member` is `[tokens, chunks]`."""
    x, centre, gain = summaries
    centred = tl.dot(tile, x.T, input_precision=PRECISION) - centre[None, :]
    weight = masked_exp2(exponent, member) * gain[None, :]
    grad = tl.dot(weight.to(tile.dtype), x, grad, input_precision=PRECISION)
    return grad, tl.sum(tl.where(member, weight * centred, 0.0), 1)


@triton.jit
def add_pooling_gradients(
    dk: tl.tensor,
    dv: tl.tensor,
    tokens: Tokens,
    pooling: PoolingInputs,
    sums: tl.tensor,
    row: Row,
    head: tl.tensor,
    heads: tl.tensor,
    scale: tl.tensor,
    PRECISION: tl.constexpr,
) -> Value:
    """dk and dv plus their gradients through the summaries. All of `tokens.k` must be finite."""
    k, v, start, stop, present, document = tokens
    K: tl.constexpr = k.shape[1]
    batch, chunk, saved = row.batch, row.chunk, pooling.saved
    matrix = batch.to(tl.int64) * heads + head
    rows, narrow = tl.arange(0, k.shape[0]), tl.arange(0, _NARROW)
    logits = saved.logits + (matrix * row.length + start + rows) * 2
    key_logit, value_logit = tl.load(logits, present, 0.0), tl.load(logits + 1, present, 0.0)
    mu = load_row(open_rows(pooling.mu, 0, head), 0, K)
    phi = load_row(open_rows(pooling.phi, 0, head), 0, K)
    mean_k, x = open_rows(saved.mean_k, batch, head), open_rows(pooling.d_pooled_k, batch, head)
    mean_v, y = open_rows(saved.mean_v, batch, head), open_rows(pooling.d_pooled_v, batch, head)

    summary = tl.where(present, round_down(document, start + rows, chunk) // chunk, -1)
    first = round_down(document, start, chunk) // chunk
    last = round_down(document, stop - 1, chunk) // chunk
    u, w = tl.zeros(rows.shape, tl.float32), tl.zeros(rows.shape, tl.float32)
    for block in tl.range(first, last + 1, _NARROW, num_stages=1):
        chunks = block + narrow
        wanted, member = chunks <= last, summary[:, None] == chunks[None, :]
        log_totals = saved.log_totals + (matrix * row.summaries + chunks) * 2
        log_alpha = key_logit[:, None] - tl.load(log_totals, wanted, 0.0)[None, :]
        log_omega = value_logit[:, None] - tl.load(log_totals + 1, wanted, 0.0)[None, :]
        keys = _load_summaries(mean_k, x, chunks, wanted, k)
        values = _load_summaries(mean_v, y, chunks, wanted, v)
        dk, more_u = _spread(dk, k, log_alpha, member, keys, PRECISION)
        dv, more_w = _spread(dv, v, log_omega, member, values, PRECISION)
        u, w = u + more_u, w + more_w * scale

    gain = 1.0
    if k.dtype == tl.float16:
        gain = _shrink(tl.max(tl.maximum(tl.abs(u), tl.abs(w))))
        u, w, dk = u / gain, w / gain, dk * (1 / gain)
    # Four columns: u and w as rounded, then what rounding dropped from each.
    exact = tl.where(narrow[None, :] % 2 == 0, u[:, None], w[:, None])
    dropped = tl.where(narrow[None, :] < 4, exact - exact.to(k.dtype).to(tl.float32), 0.0)
    halves = tl.where(narrow[None, :] < 2, exact, dropped).to(k.dtype)
    parameters = tl.where(narrow[:, None] % 2 == 0, mu[None, :], phi[None, :]).to(k.dtype)
    dk = tl.dot(halves, parameters, dk, input_precision=PRECISION)
    diagonal = tl.where(rows[:, None] == rows[None, :], -w[:, None], 0.0).to(k.dtype)
    dk = tl.dot(diagonal, k, dk, input_precision=PRECISION)

    # Only this program adds here, so the order is fixed.
    totals = tl.dot(k.T, halves, input_precision=PRECISION)
    sums += tl.program_id(0).to(tl.int64) * 2 * K + tl.arange(0, K)
    for which in tl.static_range(2):
        total = tl.sum(tl.where(narrow[None, :] % 2 == which, totals, 0.0), 1)
        tl.atomic_add(sums + which * K, total * gain, sem="relaxed")
    return dk * gain, dv


@triton.jit(do_not_specialize=SIZES)
def _eva_grad_pool(
    k: Value,
    v: Value,
    hidden: Value,
    pooling: PoolingInputs,
    dk: Value,
    dv: Value,
    sums: tl.tensor,
    scale: tl.float32,
    slots: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    chunk: tl.tensor,
    TILE: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    batch, head, slot = place(slots, heads)
    row = Row(None, batch, length, chunk, chunk, tl.cdiv(length, chunk), None)
    start = slot * TILE
    stop = tl.minimum(start + TILE, length)
    index = start + tl.arange(0, TILE)
    present = index < stop
    if hidden is not None:
        present &= tl.load(hidden + batch.to(tl.int64) * length + index, present, 1) == 0
    k_tile = gather_rows(open_rows(k, batch, head), index, present, K)
    v_tile = gather_rows(open_rows(v, batch, head), index, present, V)
    tokens = Tokens(k_tile, v_tile, start, stop, present, Document(0, length, 0, True))
    k_grad, v_grad = tl.zeros([TILE, K], tl.float32), tl.zeros([TILE, V], tl.float32)
    k_grad, v_grad = add_pooling_gradients(
        k_grad, v_grad, tokens, pooling, sums, row, head, heads, tl.cast(scale, tl.float32),
        PRECISION=PRECISION,
    )  # fmt: skip
    store_tile(open_rows(dk, batch, head), start, stop, k_grad)
    store_tile(open_rows(dv, batch, head), start, stop, v_grad)


def grad_pool(p: Pooling, pooling: PoolingInputs, dk: Tensor, dv: Tensor) -> Tensor:
    """Write `dk` and `dv`, and return the `parameter_sums`."""
    batch, heads, length, width = p.k.shape
    config = TABLE.lookup("eva.grad_pool", p.k.itemsize, max(width, p.v.shape[3]))
    slots = cdiv(length, config.resident)
    sums = parameter_sums(p.k, slots, block_width(width))
    launch(
        _eva_grad_pool,
        (slots * batch * heads,),
        *map(pointer_operand, (p.k, p.v)),
        p.hidden,
        pooling,
        *map(pointer_operand, (dk, dv)),
        sums,
        p.scale,
        slots=slots,
        heads=heads,
        length=length,
        chunk=p.chunk,
        TILE=config.resident,
        K=block_width(width),
        V=block_width(p.v.shape[3]),
        PRECISION=dot_precision(p.k.dtype),
        **config.options,
    )
    return sums
