"""The WY representation of a chunk, and its gradients.

    Aw = (I + strict(β KKᵀ))⁻¹      Au = Aw ∘ D      w = Aw (β k)      u = Au (β v)

D = e^(Gᵢ − Gⱼ) is a change of basis, so Au needs no inverse of its own. With X = dw kᵀ + du vᵀ ∘ D,

    F = −strict(Awᵀ (X β) Awᵀ)      E = β F      dk = β Awᵀ dw + (E + Eᵀ) k      dv = β Auᵀ du
    dβ = colsum(X ∘ Aw) + rowsum(F ∘ KKᵀ)
    dG = rowsum(W) − colsum(W)      W = strict(du vᵀ ∘ Au) β
"""

from typing import Any

import triton
import triton.language as tl

from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import pointer_operand
from ops_common._kernels.tile import (
    LOG2E,
    Rows,
    Value,
    as_operand,
    load_tile,
    masked_exp2,
    open_rows,
    store_tile,
    widened,
)
from ops_common._linear._kernels.call import by_head
from ops_common._linear._kernels.chunks import Chunks, chunk_at
from ops_common._linear._kernels.solve_tril import dither, inverse_precision, invert_unit_lower
from ops_common._runtime.checks import MAX_HEAD_SIZE
from wy_ops._configs import TABLE


@triton.jit
def _locate(chunk_bounds: Value, length: tl.tensor, heads: tl.tensor, CHUNK: tl.constexpr) -> Value:
    """This program's chunk, its tokens' places in `[B, T, H]`, and which of them are real."""
    slot, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    batch, start, stop = chunk_at(slot, chunk_bounds, length, CHUNK)
    token = start + tl.arange(0, CHUNK)
    place = (batch.to(tl.int64) * length + token) * heads + head
    return batch, head, start, stop, place, token < stop


@triton.jit
def _multiply(
    matrix: tl.tensor,
    source: Rows,
    target: Rows,
    start: tl.tensor,
    stop: tl.tensor,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    if source.base.dtype.element_ty == tl.bfloat16:
        matrix = dither(matrix, tl.bfloat16)
    else:
        matrix = as_operand(matrix, tl.float32, PRECISION)
    for column in range(0, source.width, COLUMNS):
        tile = widened(load_tile(source, start, stop, matrix.shape[0], COLUMNS, column=column))
        store_tile(target, start, stop, tl.dot(matrix, tile, input_precision=PRECISION), column)


@triton.jit(do_not_specialize=["length", "heads"])
def _wy_represent(
    k: Value,
    v: Value,
    beta: tl.tensor,
    g: Value,
    w: Value,
    u: Value,
    Aw: Value,
    Au: Value,
    chunk_bounds: Value,
    length: tl.tensor,
    heads: tl.tensor,
    CHUNK: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """With `g`, find the matrices and write those that are asked for. With none, read both."""
    batch, head, start, stop, place, real = _locate(chunk_bounds, length, heads, CHUNK)
    keys, values = open_rows(k, batch, head), open_rows(v, batch, head)
    strength = tl.load(beta + place, mask=real, other=0)
    if g is None:
        plain = load_tile(open_rows(Aw, batch, head), start, stop, CHUNK, CHUNK)
        gated = load_tile(open_rows(Au, batch, head), start, stop, CHUNK, CHUNK)
    else:
        total = tl.load(g + place, mask=real, other=0)
        gram = tl.zeros([CHUNK, CHUNK], tl.float32)
        for column in range(0, keys.width, COLUMNS):
            tile = load_tile(keys, start, stop, CHUNK, COLUMNS, column=column)
            gram = tl.dot(tile, tile.T, gram, input_precision=PRECISION)
        i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
        plain = invert_unit_lower(tl.where(i > j, gram * strength[:, None], 0.0), PRECISION)
        exponent = (total[:, None] - total[None, :]) * LOG2E
        gated = plain * masked_exp2(exponent, (i >= j) & real[:, None])
        dtype = keys.base.dtype.element_ty
        if Aw is not None:
            store_tile(open_rows(Aw, batch, head), start, stop, dither(plain, dtype))
        if Au is not None:
            # Go on from the stored values, so that reading them later gives the same w and u.
            plain, gated = dither(plain, dtype).to(tl.float32), dither(gated, dtype).to(tl.float32)
            store_tile(open_rows(Au, batch, head), start, stop, gated)
    plain, gated = plain * strength[None, :], gated * strength[None, :]
    _multiply(plain, keys, open_rows(w, batch, head), start, stop, COLUMNS, PRECISION)
    _multiply(gated, values, open_rows(u, batch, head), start, stop, COLUMNS, PRECISION)


@triton.jit(do_not_specialize=["length", "heads"])
def _wy_grad_represent(
    k: Value,
    v: Value,
    beta: tl.tensor,
    g: tl.tensor,
    Aw: Value,
    dw: Value,
    du: Value,
    dk: Value,
    dv: Value,
    d_beta: tl.tensor,
    dg: tl.tensor,
    chunk_bounds: Value,
    length: tl.tensor,
    heads: tl.tensor,
    CHUNK: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Chunk × chunk tiles are held transposed, as the products with du and dw take them."""
    batch, head, start, stop, place, real = _locate(chunk_bounds, length, heads, CHUNK)
    keys, values = open_rows(k, batch, head), open_rows(v, batch, head)
    dw, du = open_rows(dw, batch, head), open_rows(du, batch, head)
    strength = tl.load(beta + place, mask=real, other=0)
    total = tl.load(g + place, mask=real, other=0)
    inverse = widened(load_tile(open_rows(Aw, batch, head), start, stop, CHUNK, CHUNK))
    WORKING: tl.constexpr = inverse.dtype
    j, i = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    decay = masked_exp2((total[None, :] - total[:, None]) * LOG2E, (i >= j) & real[None, :])
    gated = as_operand(inverse.T * decay * strength[:, None], WORKING, PRECISION)

    x = tl.zeros([CHUNK, CHUNK], tl.float32)
    for column in range(0, values.width, COLUMNS):
        incoming = load_tile(du, start, stop, CHUNK, COLUMNS, column=column)
        tile = load_tile(values, start, stop, CHUNK, COLUMNS, column=column)
        x = tl.dot(tile, incoming.T, x, input_precision=PRECISION)
        grad = tl.dot(gated, widened(incoming), input_precision=PRECISION)
        store_tile(open_rows(dv, batch, head), start, stop, grad, column)
    x *= decay
    w = tl.where(i > j, x * inverse.T * strength[:, None], 0.0)
    tl.store(dg + place, tl.sum(w, 0) - tl.sum(w, 1), mask=real)

    gram = tl.zeros([CHUNK, CHUNK], tl.float32)
    for column in range(0, keys.width, COLUMNS):
        incoming = load_tile(dw, start, stop, CHUNK, COLUMNS, column=column)
        tile = load_tile(keys, start, stop, CHUNK, COLUMNS, column=column)
        x = tl.dot(tile, incoming.T, x, input_precision=PRECISION)
        gram = tl.dot(tile, tile.T, gram, input_precision=PRECISION)
    direct = tl.sum(x * inverse.T, 1)
    f = as_operand(tl.where(i > j, x * strength[:, None], 0.0), WORKING, PRECISION)
    f = as_operand(tl.dot(f, inverse, input_precision=PRECISION), WORKING, PRECISION)
    f = tl.where(i > j, -tl.dot(inverse, f, input_precision=PRECISION), 0.0)
    tl.store(d_beta + place, direct + tl.sum(f * gram, 0), mask=real)

    e = as_operand(f * strength[None, :], WORKING, PRECISION)
    e += e.T
    plain = as_operand(inverse.T * strength[:, None], WORKING, PRECISION)
    for column in range(0, keys.width, COLUMNS):
        incoming = load_tile(dw, start, stop, CHUNK, COLUMNS, column=column)
        grad = tl.dot(plain, widened(incoming), input_precision=PRECISION)
        tile = load_tile(keys, start, stop, CHUNK, COLUMNS, column=column)
        grad = tl.dot(e, widened(tile), grad, input_precision=PRECISION)
        store_tile(open_rows(dk, batch, head), start, stop, grad, column)


def _launch(kernel: Any, name: str, chunks: Chunks, tensors: list[Any]) -> None:
    """`tensors` are the kernel's. Those with four axes are aligned `[B, T, H, D]`."""
    k, v, *_ = tensors
    config = TABLE.lookup(name, k.itemsize, min(max(k.shape[3], v.shape[3]), MAX_HEAD_SIZE))
    launch(
        kernel,
        (chunks.slots * k.shape[2],),
        *(pointer_operand(*by_head(x)) if x is not None and x.dim() == 4 else x for x in tensors),
        heads=k.shape[2],
        COLUMNS=config.streamed,
        PRECISION=inverse_precision(k.dtype, bounded=False),
        **chunks.arguments,
        **config.options,
    )


def represent(chunks: Chunks, tensors: list[Any]) -> None:
    _launch(_wy_represent, "wy.represent", chunks, tensors)


def grad_represent(chunks: Chunks, tensors: list[Any]) -> None:
    _launch(_wy_grad_represent, "wy.grad_represent", chunks, tensors)
