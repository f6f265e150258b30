"""The tokens' gradients dK and dV: from their window's queries, then through their summaries."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from eva_ops._kernels.grad_pool import (
    PoolingInputs,
    Tokens,
    add_pooling_gradients,
    parameter_sums,
)
from eva_ops._kernels.operands import Operands, streamed
from eva_ops._kernels.query_stream import Readers, key_gradients
from eva_ops._kernels.segments import SIZES, Row, place, segment_at, token_tiles
from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import pointer_operand
from ops_common._kernels.tile import Value, load_tile, open_rows, store_tile
from ops_common._runtime.sizes import block_width


@triton.jit(do_not_specialize=SIZES)
def _eva_grad_kv(
    k: Value,
    v: Value,
    q: Value,
    d_out: Value,
    mask: Value,
    dk: Value,
    dv: Value,
    statistics: tl.tensor,
    pooling: Value,
    sums: Value,
    doc_bounds: Value,
    scale: tl.float32,
    slots: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    length: tl.tensor,
    window: tl.tensor,
    chunk: tl.tensor,
    summaries: tl.tensor,
    earlier: Value,
    RESIDENT: tl.constexpr,
    STREAMED: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    batch, head, slot = place(slots, heads)
    row = Row(doc_bounds, batch, length, window, chunk, summaries, earlier)
    scale = tl.cast(scale, tl.float32)

    start, tiles = token_tiles(row, slot, RESIDENT)
    for _ in tl.range(tiles, disable_licm=True):
        segment = segment_at(row, start)
        document = segment.document
        stop = tl.minimum(start + RESIDENT, segment.stop)
        tokens = start + tl.arange(0, RESIDENT)
        last_reader = tl.where(document.real, segment.stop, start)
        readers = Readers(start, last_reader, tokens, stop - 1, start - segment.start)
        k_tile = load_tile(open_rows(k, batch, head), start, stop, RESIDENT, K)
        v_tile = load_tile(open_rows(v, batch, head), start, stop, RESIDENT, V)
        k_grad, v_grad = key_gradients(
            k_tile, v_tile, readers, q, d_out, statistics, mask, row, head, heads, group, scale,
            TILE=STREAMED, PRECISION=PRECISION,
        )  # fmt: skip
        # Nothing reads the summaries of a document's last window.
        if pooling is not None and document.real & (segment.stop < document.stop):
            tile = Tokens(k_tile, v_tile, start, stop, tokens < stop, document)
            k_grad, v_grad = add_pooling_gradients(
                k_grad, v_grad, tile, pooling, sums, row, head, heads, scale, PRECISION
            )
        store_tile(open_rows(dk, batch, head), start, stop, k_grad)
        store_tile(open_rows(dv, batch, head), start, stop, v_grad)
        start = stop


def _twin(x: Operands, d_out: Tensor, pools: bool) -> Any:
    fits = x.k.dtype == torch.bfloat16 and (not pools or x.chunk >= 8)
    return fits and x.twin(x.config("eva.grad_kv"), __name__, d_out)


def allocate_sums(x: Operands, d_out: Tensor) -> Tensor:
    if twin := _twin(x, d_out, pools=True):
        return twin.allocate_sums(x)
    slots = x.slots(x.config("eva.grad_kv").resident)
    return parameter_sums(x.k, slots, block_width(x.k.shape[3]))


def grad_kv(
    x: Operands,
    d_out: Tensor,
    statistics: Tensor,
    dk: Tensor,
    dv: Tensor,
    pooling: PoolingInputs | None = None,
    sums: Tensor | None = None,
) -> None:
    """Write `dk` and `dv`. With `pooling`, add its gradients, and fill `allocate_sums`' `sums`."""
    if twin := _twin(x, d_out, pools=pooling is not None):
        twin.grad_kv(x, [d_out, dk, dv], statistics, pooling, sums)
        return
    config = x.config("eva.grad_kv")
    slots = x.slots(config.resident)
    # Only the pooling's backward reads summaries here, and only a shard's own.
    own = {} if x.earlier is None else {"summaries": x.k.shape[2] // x.chunk}
    launch(
        _eva_grad_kv,
        (slots * x.k.shape[0] * x.k.shape[1],),
        *map(pointer_operand, (x.k, x.v)),
        *streamed(config, x.q, d_out),
        x.mask_operands and x.mask_operands[0],
        pointer_operand(dk),
        pointer_operand(dv),
        statistics,
        pooling,
        sums,
        slots=slots,
        heads=x.k.shape[1],
        **x.arguments(config) | own,
    )
