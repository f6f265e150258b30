"""`_kernels.grad_pool` for a consumer's 64 tokens, in bfloat16 with chunks of at least 8.

Those tokens belong to at most nine summaries, so one tile of 16 rows holds x and then μ, φ, μ, φ.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from eva_ops._kernels.grad_pool import PoolingInputs
from ops_common._kernels.hopper import (
    COALESCED,
    ROWS,
    TILE,
    Pipeline,
    by_row,
    consumer_wait,
    left_operand,
    mma_layout,
    store_shared,
    transposed,
    wgmma_async,
)
from ops_common._kernels.tile import Value, open_rows

NARROW = gl.constexpr(16)
_PARAMETERS = gl.constexpr(12)
_WEIGHTS = gl.constexpr(mma_layout(16))


class PoolingSizes(NamedTuple):
    heads: gl.tensor
    length: gl.tensor
    chunk: gl.tensor
    summaries: gl.tensor


@gluon.jit
def workspace(D: gl.constexpr) -> Value:
    """The tiles of x and y, and one for the weights."""
    rows = gl.allocate_shared_memory(gl.bfloat16, [2, NARROW, D], TILE)
    return (
        rows.index(0),
        rows.index(1),
        gl.allocate_shared_memory(gl.bfloat16, [NARROW, ROWS], TILE),
    )


@gluon.jit
def _gather(
    operand: Value, batch: Value, head: Value, index: Value, wanted: gl.tensor, D: gl.constexpr
) -> gl.tensor:
    rows = open_rows(operand, batch, head)
    columns = gl.arange(0, D, gl.SliceLayout(0, COALESCED))[None, :]
    pointers = rows.base + index * rows.stride + columns
    return gl.load(pointers, wanted & (columns < rows.width), 0.0)


@gluon.jit
def _centres(mean: gl.tensor, x: gl.tensor) -> gl.tensor:
    return gl.convert_layout(gl.sum(mean * x, 1), gl.SliceLayout(0, _WEIGHTS))[None, :]


@gluon.jit
def pooling_gradients(
    held: Pipeline,
    own: gl.tensor,
    scratch: Value,
    pooling: PoolingInputs,
    sums: gl.tensor,
    place: Value,
    sizes: PoolingSizes,
    scale: gl.tensor,
) -> Value:
    """dk / scale and dv through the summaries. `sums` are this consumer's own.

    k and v are the tiles `own` and `own + 1`, and may arrive while the rest is read.
    """
    D: gl.constexpr = held.slots.shape[2]
    batch, head, start, stop, origin = place
    heads, length, chunk, summaries = sizes
    matrix, saved = batch.to(gl.int64) * heads + head, pooling.saved
    shift = origin % chunk
    first, last = (start - shift) // chunk, (stop - 1 - shift) // chunk

    tokens = start + gl.arange(0, ROWS, gl.SliceLayout(1, _WEIGHTS))[:, None]
    present, summary = tokens < stop, (tokens - shift) // chunk
    logits = saved.logits + (matrix * length + tokens) * 2
    log_totals = saved.log_totals + (matrix * summaries + summary) * 2
    log_alpha = gl.load(logits, present, 0.0) - gl.load(log_totals, present, 0.0)
    log_omega = gl.load(logits + 1, present, 0.0) - gl.load(log_totals + 1, present, 0.0)
    rows = gl.arange(0, NARROW, gl.SliceLayout(1, COALESCED))[:, None]
    chunks = first + rows
    wanted = (chunks <= last) & (rows < _PARAMETERS)
    x = _gather(pooling.d_pooled_k, batch, head, chunks, wanted, D).to(gl.bfloat16)
    y = _gather(pooling.d_pooled_v, batch, head, chunks, wanted, D).to(gl.bfloat16)
    mean_k = _gather(saved.mean_k, batch, head, chunks, wanted, D)
    mean_v = _gather(saved.mean_v, batch, head, chunks, wanted, D)
    mu = _gather(pooling.mu, 0, head, 0 * rows, (rows >= _PARAMETERS) & (rows & 1 == 0), D)
    phi = _gather(pooling.phi, 0, head, 0 * rows, (rows >= _PARAMETERS) & (rows & 1 == 1), D)
    key_centres, value_centres = _centres(mean_k, x), _centres(mean_v, y)
    scratch[0].store(gl.where(wanted, x, (mu + phi).to(gl.bfloat16)))
    store_shared(scratch[1], y)
    x, y, summed = scratch[0], scratch[1], transposed(scratch[2])

    k, v = consumer_wait(held, own), consumer_wait(held, own + 1)
    kx, vy = warpgroup_mma_wait(0, [wgmma_async(k, transposed(x)), wgmma_async(v, transposed(y))])
    columns = gl.arange(0, NARROW, gl.SliceLayout(0, _WEIGHTS))[None, :]
    member = present & (summary - first == columns)
    alpha = gl.where(member, gl.exp2(log_alpha) * (1 / scale), 0.0)
    omega = gl.where(member, gl.exp2(log_omega), 0.0)
    u = gl.sum(gl.where(member, alpha * (kx - key_centres), 0.0), 1)
    w = gl.sum(gl.where(member, omega * (vy - value_centres), 0.0), 1)
    # The last four columns: u and w as rounded, then their rounding errors.
    exact = gl.where(columns & 1 == 0, u[:, None], w[:, None])
    halves = gl.where(columns < _PARAMETERS + 2, exact, exact - exact.to(gl.bfloat16))
    weights = gl.where(columns < _PARAMETERS, alpha, halves)
    store_shared(summed, weights)

    dk = k.load(mma_layout(D))
    dk = by_row(-w, dk) * dk
    weights, omega = left_operand(weights, x), left_operand(omega, y)
    unused = gl.zeros([D, NARROW], gl.float32, _WEIGHTS)
    totals = warpgroup_mma(transposed(k), summed, unused, use_acc=False, is_async=True)
    dk, dv = warpgroup_mma(weights, x, dk, is_async=True), wgmma_async(omega, y)
    totals, dk, dv, weights, omega = warpgroup_mma_wait(0, [totals, dk, dv, weights, omega])
    channels = gl.arange(0, D, gl.SliceLayout(1, _WEIGHTS))
    for which in gl.static_range(2):
        summands = (columns >= _PARAMETERS) & (columns & 1 == which)
        total = gl.sum(gl.where(summands, totals, 0.0), 1)
        gl.atomic_add(sums + which * D + channels, total * scale, sem="relaxed")
    return dk, dv
