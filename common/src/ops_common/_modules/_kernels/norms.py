"""The gated RMS norm and the l2 norm. With n = D for the first and 1 for the second,

    r = (Σx² / n + eps)^-½      x̂ = r x      z = x̂ w + b      y = z act(g)

    dz = dy act(g)      dx = r (dz w − x̂ Σ(dz w x̂) / n)      dg = dy z act′(g)

The backward recomputes r, so the forward saves nothing. Its programs each take `TILES` tiles of
rows, and write one partial sum for the gradients of w and b.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import staged
from ops_common._kernels.tile import Value, sigmoid
from ops_common._modules._kernels.common import rows_operand, sum_partials
from ops_common._modules._problems import Norm
from ops_common._runtime.sizes import block_width, cdiv, padded

# The elements of a tile, and of a thread, where the rows' width allows.
_TILE, _PER_THREAD = 2048, 8
_BACKWARD_TILES = 16


@triton.jit
def _load(
    x: Value, row: tl.tensor, inner: tl.tensor, columns: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """Rows of `[outer, inner, D]`, numbered in that order."""
    base, per_outer, _, per_inner, _width = x
    base += (row // inner).to(tl.int64) * per_outer + (row % inner).to(tl.int64) * per_inner
    return tl.load(base + columns, inside, 0).to(tl.float32)


@triton.jit
def _parameter(x: Value, columns: tl.tensor, WIDTH: tl.constexpr, ABSENT: tl.constexpr) -> Value:
    return ABSENT if x is None else tl.load(x + columns, columns < WIDTH, 0).to(tl.float32)


@triton.jit
def _inverse_norm(x: tl.tensor, eps: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) * (1 / COUNT) + eps)


@triton.jit(do_not_specialize=["rows", "inner"])
def _norm(
    x: Value,
    g: Value,
    weight: Value,
    bias: Value,
    y: tl.tensor,
    eps: tl.float32,
    rows: tl.tensor,
    inner: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SWISH: tl.constexpr,
) -> None:
    COUNT: tl.constexpr = 1 if g is None else WIDTH
    columns = tl.arange(0, COLUMNS)[None, :]
    row = tl.program_id(0).to(rows.dtype) * ROWS + tl.arange(0, ROWS)[:, None]
    inside = (row < rows) & (columns < PADDED)
    z = _load(x, row, inner, columns, inside)
    if g is not None:
        gate = _load(g, row, inner, columns, inside)
    z *= _inverse_norm(z, eps, COUNT)
    z = z * _parameter(weight, columns, WIDTH, 1.0) + _parameter(bias, columns, WIDTH, 0.0)
    if g is not None:
        z *= gate * sigmoid(gate) if SWISH else sigmoid(gate)
    tl.store(y + row.to(tl.int64) * PADDED + columns, z, inside)


@triton.jit(do_not_specialize=["rows", "inner"])
def _grad_norm(
    x: Value,
    g: Value,
    weight: Value,
    bias: Value,
    dy: Value,
    dx: tl.tensor,
    dg: Value,
    partials: Value,
    eps: tl.float32,
    rows: tl.tensor,
    inner: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SWISH: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    COUNT: tl.constexpr = 1 if g is None else WIDTH
    columns = tl.arange(0, COLUMNS)[None, :]
    w, b = _parameter(weight, columns, WIDTH, 1.0), _parameter(bias, columns, WIDTH, 0.0)
    dw, db = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    first = tl.program_id(0).to(rows.dtype) * (TILES * ROWS)
    for start in range(first, tl.minimum(first + TILES * ROWS, rows), ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        inside = (row < rows) & (columns < PADDED)
        place = row.to(tl.int64) * PADDED + columns
        unit, dz = _load(x, row, inner, columns, inside), _load(dy, row, inner, columns, inside)
        if g is not None:
            gate = _load(g, row, inner, columns, inside)
        # With eps = 0, the rows past the end would otherwise bring NaN into the sums.
        inverse = tl.where(row < rows, _inverse_norm(unit, eps, COUNT), 0.0)
        unit *= inverse
        if g is not None:
            up = sigmoid(gate)
            # For the sigmoid gate, 1 − up would lose the digits of a slope near 0.
            slope = up * (1 + gate * (1 - up)) if SWISH else up * sigmoid(-gate)
            tl.store(dg + place, dz * (unit * w + b) * slope, inside)
            dz *= gate * up if SWISH else up
        if weight is not None:
            dw += dz * unit
        if bias is not None:
            db += dz
        dz *= w
        along = tl.sum(dz * unit, 1, keep_dims=True) * (1 / COUNT)
        tl.store(dx + place, (dz - unit * along) * inverse, inside)
    if partials is not None:
        partials += tl.program_id(0).to(tl.int64) * (2 * PADDED) + columns
        tl.store(partials, tl.sum(dw, 0, keep_dims=True), columns < PADDED)
        tl.store(partials + PADDED, tl.sum(db, 0, keep_dims=True), columns < PADDED)


def _arguments(p: Norm) -> dict[str, Any]:
    outer, inner, width = p.x.shape
    columns = block_width(width)
    return {
        "x": rows_operand(p.x),
        "g": rows_operand(p.g),
        "weight": None if p.weight is None else p.weight.contiguous(),
        "bias": None if p.bias is None else p.bias.contiguous(),
        "eps": p.eps,
        "rows": outer * inner,
        "inner": inner,
        "WIDTH": int(width),
        "PADDED": padded(int(width)),
        "ROWS": max(_TILE // columns, 1),
        "COLUMNS": columns,
        "SWISH": p.swish,
        "num_warps": min(max(columns, _TILE) // (32 * _PER_THREAD), 16),
    }


def norm(outputs: list[Tensor], p: Norm) -> None:
    arguments = _arguments(p)
    with staged(*outputs) as (y,):
        launch(_norm, (cdiv(arguments["rows"], arguments["ROWS"]),), y=y, **arguments)


def norm_backward(outputs: list[Tensor], p: Norm, dy: Tensor) -> None:
    arguments, results = _arguments(p), iter(outputs)
    rows = [next(results) for x in (p.x, p.g) if x is not None]
    d_weight, d_bias = (None if x is None else next(results) for x in (p.weight, p.bias))
    programs, partials = cdiv(arguments["rows"], _BACKWARD_TILES * arguments["ROWS"]), None
    if d_weight is not None or d_bias is not None:
        partials = dy.new_empty(programs, 2, arguments["PADDED"], dtype=torch.float32)
    with staged(*rows) as (dx, *dg):
        tensors = {"dy": rows_operand(dy), "dx": dx, "dg": dg[0] if dg else None}
        launch(
            _grad_norm, (programs,), **arguments | tensors, partials=partials, TILES=_BACKWARD_TILES
        )
    if partials is not None:
        sum_partials(partials, d_weight, d_bias)
