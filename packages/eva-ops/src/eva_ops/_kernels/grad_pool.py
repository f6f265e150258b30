"""The pooling's backward for a tile of tokens: on its own, or as the end of the dK/dV kernel.

With x and y the gradients of a token's summaries k̄ and v̄:

    u = α (k − k̄)·x      w = s ω (v − v̄)·y
    dk = α x + u μ + w (φ − k)      dv = ω y      dμ = Σ u k      dφ = Σ w k

Every term is a matrix product, so k and v stay in shared memory. Elementwise they would not fit in
registers beside dK and dV.

When a chunk's tokens are alike, the differences cancel, and so do the sums since Σ u = Σ w = 0.
That is why k̄ and v̄ are the forward's float32 ones, and why u and w enter in two halves.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from eva_ops._configs import TABLE
from eva_ops._kernels.segments import SIZES, Document, place, round_down
from eva_ops._kernels.summarise import saved_operand
from eva_ops._problems import Pooling
from ops_common._launch import block_width, cdiv, dot_precision, pointer_operand
from ops_common._tile import Value, gather_rows, load_row, masked_exp2, open_rows, store_tile

# The least inner size of a matrix product.
_NARROW = tl.constexpr(16)


class PoolingInputs(NamedTuple):
    """What this step reads: tensors on the host, their operands in a kernel."""

    mu: Any
    phi: Any
    saved_k: Any
    saved_v: Any
    logits: Any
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


def pooling_operands(pooling: PoolingInputs) -> PoolingInputs:
    return PoolingInputs(
        pointer_operand(pooling.mu),
        pointer_operand(pooling.phi),
        saved_operand(pooling.saved_k),
        saved_operand(pooling.saved_v),
        pooling.logits,
        pointer_operand(pooling.d_pooled_k),
        pointer_operand(pooling.d_pooled_v),
    )


def parameter_sums(k: Tensor, slots: int) -> Tensor:
    """Room for each slot's share of dμ and dφ, as `[B, H, slots, 2, D]`."""
    return k.new_zeros(*k.shape[:2], slots, 2, block_width(k.shape[3]), dtype=torch.float32)


@triton.jit
def _load_summaries(
    saved: Value, d_pooled: Value, chunks: tl.tensor, wanted: tl.tensor, tile: tl.tensor
) -> Value:
    """x, k̄·x and the log normaliser of each chunk, or the same for values."""
    x = gather_rows(d_pooled, chunks, wanted, tile.shape[1]).to(tile.dtype)
    mean = gather_rows(saved, chunks, wanted, tile.shape[1])
    log_total = tl.load(saved.base + chunks * saved.stride + saved.width, wanted, 0.0)
    return x, tl.sum(mean * x.to(tl.float32), 1), log_total


@triton.jit
def _spread(
    grad: tl.tensor,
    tile: tl.tensor,
    logit: tl.tensor,
    member: tl.tensor,
    summaries: Value,
    PRECISION: tl.constexpr,
) -> Value:
    """`grad + α x` and `α (k − k̄)·x`, or the same for values. `member` is `[tokens, chunks]`."""
    x, centre, log_total = summaries
    centred = tl.dot(tile, x.T, input_precision=PRECISION) - centre[None, :]
    weight = masked_exp2(logit[:, None] - log_total[None, :], member)
    grad = tl.dot(weight.to(tile.dtype), x, grad, input_precision=PRECISION)
    return grad, tl.sum(tl.where(member, weight * centred, 0.0), 1)


@triton.jit
def add_pooling_gradients(
    dk: tl.tensor,
    dv: tl.tensor,
    tokens: Tokens,
    pooling: PoolingInputs,
    sums: tl.tensor,
    batch: tl.tensor,
    head: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    chunk: tl.tensor,
    scale: tl.tensor,
    PRECISION: tl.constexpr,
) -> Value:
    """dk and dv plus their gradients through the summaries. All of `tokens.k` must be finite."""
    k, v, start, stop, present, document = tokens
    K: tl.constexpr = k.shape[1]
    rows, narrow = tl.arange(0, k.shape[0]), tl.arange(0, _NARROW)
    logits = pooling.logits + ((batch.to(tl.int64) * heads + head) * length + start + rows) * 2
    key_logit, value_logit = tl.load(logits, present, 0.0), tl.load(logits + 1, present, 0.0)
    mu = load_row(open_rows(pooling.mu, 0, head), 0, K)
    phi = load_row(open_rows(pooling.phi, 0, head), 0, K)
    saved_k, x = open_rows(pooling.saved_k, batch, head), open_rows(pooling.d_pooled_k, batch, head)
    saved_v, y = open_rows(pooling.saved_v, batch, head), open_rows(pooling.d_pooled_v, batch, head)

    summary = tl.where(present, round_down(document, start + rows, chunk) // chunk, -1)
    first = round_down(document, start, chunk) // chunk
    last = round_down(document, stop - 1, chunk) // chunk
    u, w = tl.zeros(rows.shape, tl.float32), tl.zeros(rows.shape, tl.float32)
    for block in tl.range(first, last + 1, _NARROW, num_stages=1):
        chunks = block + narrow
        member = summary[:, None] == chunks[None, :]
        keys = _load_summaries(saved_k, x, chunks, chunks <= last, k)
        values = _load_summaries(saved_v, y, chunks, chunks <= last, v)
        dk, more_u = _spread(dk, k, key_logit, member, keys, PRECISION)
        dv, more_w = _spread(dv, v, value_logit, member, values, PRECISION)
        u, w = u + more_u, w + more_w * scale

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
        tl.atomic_add(sums + which * K, total, sem="relaxed")
    return dk, dv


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
        k_grad, v_grad, tokens, pooling, sums, batch, head, heads, length, chunk,
        tl.cast(scale, tl.float32), PRECISION=PRECISION,
    )  # fmt: skip
    store_tile(open_rows(dk, batch, head), start, stop, k_grad)
    store_tile(open_rows(dv, batch, head), start, stop, v_grad)


def grad_pool(p: Pooling, pooling: PoolingInputs, dk: Tensor, dv: Tensor) -> Tensor:
    """Write `dk` and `dv`, and return the `parameter_sums`."""
    batch, heads, length, width = p.k.shape
    config = TABLE.lookup("eva.grad_pool", p.k.itemsize, max(width, p.v.shape[3]))
    slots = cdiv(length, config.resident)
    sums = parameter_sums(p.k, slots)
    _eva_grad_pool[(slots * batch * heads,)](
        *map(pointer_operand, (p.k, p.v)),
        p.hidden,
        pooling_operands(pooling),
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
