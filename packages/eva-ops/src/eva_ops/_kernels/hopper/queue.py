"""The dynamic tile scheduler, and the pipeline that tells the consumers about each tile."""

from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from eva_ops._kernels import segments
from eva_ops._kernels.operands import Operands
from eva_ops._kernels.segments import Row, segment_at
from ops_common._kernels.hopper import (
    Pipeline,
    Tokens,
    consumer_release,
    make_barriers,
    producer_acquire,
    slot_and_phase,
    tma_descriptor,
)
from ops_common._kernels.launcher import launch
from ops_common._kernels.releases import thread_barrier
from ops_common._kernels.tile import Value
from ops_common._runtime.gpu import current_device
from ops_common._runtime.sizes import cdiv

# Kernel arguments that Triton must not compile variants for.
SIZES = (*segments.SIZES, "items", "group", "window")
TILE = gl.constexpr(128)


@gluon.jit
def make_work_pipeline(FIELDS: gl.constexpr) -> Pipeline:
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    slots = gl.allocate_shared_memory(gl.int32, [2 * FIELDS, 32], layout)
    return Pipeline(slots, make_barriers(2, 1), make_barriers(2, 2))


@gluon.jit
def send_work(work_pipeline: Pipeline, count: gl.tensor, work: Value) -> None:
    """Each lane stores its own copy. The consumers read that of the lane that arrives."""
    slot = producer_acquire(work_pipeline, count)
    for i in gl.static_range(len(work)):
        field = gl.full([32], work[i], gl.int32, gl.BlockedLayout([1], [32], [1], [0]))
        work_pipeline.slots.index(slot * len(work) + i).store(field)
    thread_barrier()
    mbarrier.arrive(work_pipeline.full.index(slot))


@gluon.jit
def receive_work(work_pipeline: Pipeline, count: gl.tensor) -> Value:
    FIELDS: gl.constexpr = work_pipeline.slots.shape[0] // 2
    slot, phase = slot_and_phase(work_pipeline, count)
    mbarrier.wait(work_pipeline.full.index(slot), phase)
    work: Value = ()
    for i in gl.static_range(FIELDS):
        first = work_pipeline.slots.index(slot * FIELDS + i).slice(0, 1)
        field = first.load(gl.BlockedLayout([1], [32], [4], [0]))
        work += (gl.max(field, 0),)
    consumer_release(work_pipeline, count)
    return work


@gluon.jit
def schedule_tiles(
    load_tile: Value,
    context: Value,
    work_pipeline: Pipeline,
    queue: gl.tensor,
    sizes: Value,
    doc_bounds: Value,
    earlier: Value,
    LATE_FIRST: gl.constexpr,
) -> None:
    """Call `load_tile` for each tile that this program takes, and then send zeros.

    `load_tile` sends the tile to the consumers and starts its loads. It is given the number of
    tiles done and its own running count of loads, and returns the new count.
    """
    items, heads, length, window, chunk, summaries = sizes
    slots = gl.cdiv(length, TILE)
    item, done, count = gl.program_id(0), 0, 0
    while item < items:
        batch, head = item // slots // heads, item // slots % heads
        slot_start = (slots - 1 - item % slots if LATE_FIRST else item % slots) * TILE
        item = gl.num_programs(0) + gl.atomic_add(queue, 1, sem="relaxed")
        row = Row(doc_bounds, batch, length, window, chunk, summaries, earlier)
        segment = segment_at(row, slot_start)
        start = segment.start + gl.cdiv(slot_start - segment.start, TILE) * TILE
        start = gl.minimum(start, segment.stop)
        while start < gl.minimum(slot_start + TILE, length):
            segment = segment_at(row, start)
            stop = gl.minimum(start + TILE, segment.stop)
            count = load_tile(
                context, work_pipeline, Tokens(batch, head, start, stop), segment, done, count
            )
            start, done = stop, done + 1
    send_work(work_pipeline, done, (0,) * (work_pipeline.slots.shape[0] // 2))


def tile_width(x: Operands) -> int:
    return 64 if max(x.k.shape[3], x.v.shape[3]) <= 64 else 128


def sources(x: Operands, rows: int, *tensors: Tensor) -> list[Any]:
    return [tma_descriptor(t, rows, tile_width(x)) for t in tensors]


def launch_queue(kernel: Any, x: Operands, queue: Tensor, heads: int, *args: Any) -> None:
    """The queue has each tile of these `heads`."""
    batch, query_heads, length, _ = x.q.shape
    items = batch * heads * cdiv(length, TILE.value)
    launch(
        kernel,
        (torch.sym_min(items, current_device().sm_count),),
        *args,
        queue,
        x.doc_bounds,
        x.scale,
        items,
        heads,
        query_heads // x.k.shape[1],
        length,
        x.window,
        x.chunk,
        x.summaries,
        x.earlier,
        num_warps=4,
        maxnreg=168,
    )
