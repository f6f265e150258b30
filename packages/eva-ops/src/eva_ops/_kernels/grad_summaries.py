"""The summaries' gradient.

Its tiles are few and uneven: the first summaries are read by nearly every query. When they would
leave the GPU idle, each tile's queries are split into parts, which are later summed in fixed order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eva_ops._kernels.operands import Operands, streamed
from eva_ops._kernels.query_stream import Readers, key_gradients
from eva_ops._kernels.segments import (
    SIZES,
    Row,
    anchor,
    document_at,
    first_reader,
    summary_at,
    summary_tiles,
)
from ops_common._kernels.launcher import launch
from ops_common._kernels.operands import pointer_operand
from ops_common._kernels.tile import Value, load_tile, open_rows, store_tile
from ops_common._runtime import gpu
from ops_common._runtime.plans import opaque
from ops_common._runtime.sizes import cdiv

_PROGRAMS_PER_PROCESSOR = 4
_LEAST_PART = 1024
_MOST_PARTS = 16


@triton.jit(do_not_specialize=(*SIZES, "parts", "band"))
def _eva_grad_summaries(
    pooled_k: Value,
    pooled_v: Value,
    q: Value,
    d_out: Value,
    mask: Value,
    d_pooled_k: Value,
    d_pooled_v: Value,
    rounded_k: Value,
    rounded_v: Value,
    statistics: tl.tensor,
    doc_bounds: Value,
    scale: tl.float32,
    slots: tl.tensor,
    parts: tl.tensor,
    band: tl.tensor,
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
    # Heads are scheduled in groups, each with its longest tiles first. A small group reuses its
    # queries from L2, and a large one leaves only short tiles for the last wave.
    program, per_head = tl.program_id(0), slots * parts
    band_start = program // (per_head * band) * band
    band = tl.minimum(band, tl.num_programs(0) // per_head - band_start)
    program -= band_start * per_head
    matrix, work = band_start + program % band, program // band
    slot, part = work // parts, work % parts
    batch, head = matrix // heads, matrix % heads

    row = Row(doc_bounds, batch, length, window, chunk, summaries, earlier)
    scale = tl.cast(scale, tl.float32)
    part_length = tl.cdiv(length, parts * STREAMED) * STREAMED

    start, tiles = summary_tiles(row, slot, RESIDENT)
    for _ in tl.range(tiles, disable_licm=True):
        document = document_at(row, anchor(row, start))
        stop = tl.minimum(start + RESIDENT, summaries)
        if doc_bounds is not None:
            stop = tl.minimum(stop, summary_at(row, document.stop))
        readers = Readers(
            tl.maximum(first_reader(row, document, start), part * part_length),
            tl.minimum(tl.minimum(document.stop, length), (part + 1) * part_length),
            first_reader(row, document, start + tl.arange(0, RESIDENT)),
            first_reader(row, document, stop - 1),
            start,
        )
        k_tile = load_tile(open_rows(pooled_k, batch, head), start, stop, RESIDENT, K)
        v_tile = load_tile(open_rows(pooled_v, batch, head), start, stop, RESIDENT, V)
        dk, dv = key_gradients(
            k_tile, v_tile, readers, q, d_out, statistics, mask, row, head, heads, group, scale,
            TILE=STREAMED, PRECISION=PRECISION,
        )  # fmt: skip
        if rounded_k is not None and parts == 1:
            store_tile(open_rows(rounded_k, batch, head), start, stop, dk)
            store_tile(open_rows(rounded_v, batch, head), start, stop, dv)
        else:
            store_tile(open_rows(d_pooled_k, batch * parts + part, head), start, stop, dk)
            store_tile(open_rows(d_pooled_v, batch * parts + part, head), start, stop, dv)
        start = stop


@opaque
def _add_parts(total: Tensor, parts: Tensor) -> None:
    total.copy_(parts.unflatten(0, (total.shape[0], -1)).sum(1))


def grad_summaries(x: Operands, d_out: Tensor, statistics: Tensor) -> list[Tensor]:
    """The gradients of the pooled keys and values.

    They are bfloat16 if their readers would round to that and no other rank adds to them, and
    otherwise float32.
    """
    config, (batch, heads, length, _) = x.config("eva.grad_summaries"), x.k.shape
    slots = cdiv(x.summaries, config.resident)
    programs = _PROGRAMS_PER_PROCESSOR * gpu.current_device().sm_count
    parts = programs // torch.sym_max(slots * batch * heads, 1)
    parts = torch.sym_min(torch.sym_min(parts, length // _LEAST_PART), _MOST_PARTS)
    parts = torch.sym_max(parts, 1)

    rounds = x.k.dtype == torch.bfloat16 and x.earlier is None
    shapes = [(heads, x.summaries, t.shape[3]) for t in (x.k, x.v)]
    allocate = x.k.new_zeros if x.doc_bounds is not None and x.earlier else x.k.new_empty
    rows = 0 if rounds and parts == 1 else batch * parts
    wide = [allocate(rows, *shape, dtype=torch.float32) for shape in shapes]
    rounded = [x.k.new_empty(batch, *shape) for shape in shapes if rounds]
    launch(
        _eva_grad_summaries,
        (slots * parts * batch * heads,),
        *map(pointer_operand, (x.pooled_k, x.pooled_v)),
        *streamed(config, x.q, d_out),
        x.mask_operands and x.mask_operands[1],
        *map(pointer_operand, wide),
        *(map(pointer_operand, rounded) if rounds else (None, None)),
        statistics,
        slots=slots,
        parts=parts,
        band=cdiv(programs, torch.sym_max(slots * parts, 1)),
        heads=heads,
        **x.arguments(config),
    )
    if parts == 1:
        return rounded or wide
    totals = rounded or [x.k.new_empty(batch, *shape, dtype=torch.float32) for shape in shapes]
    for total, grad in zip(totals, wide, strict=True):
        _add_parts(total, grad)
    return totals
