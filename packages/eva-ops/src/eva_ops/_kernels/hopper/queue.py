"""The queue of tiles, and the mailbox through which a producer tells its consumers of each."""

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
    claim,
    locate,
    make_barriers,
    release,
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
def make_mailbox(FIELDS: gl.constexpr) -> Pipeline:
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    slots = gl.allocate_shared_memory(gl.int32, [2 * FIELDS, 1], layout)
    return Pipeline(slots, make_barriers(2, 1), make_barriers(2, 2))


@gluon.jit
def post(mailbox: Pipeline, count: gl.tensor, work: Value) -> None:
    slot = claim(mailbox, count)
    for i in gl.static_range(len(work)):
        field = gl.full([1], work[i], gl.int32, gl.BlockedLayout([1], [32], [1], [0]))
        mailbox.slots.index(slot * len(work) + i).store(field)
    thread_barrier()
    mbarrier.arrive(mailbox.full.index(slot))


@gluon.jit
def receive(mailbox: Pipeline, count: gl.tensor) -> Value:
    FIELDS: gl.constexpr = mailbox.slots.shape[0] // 2
    slot, phase = locate(mailbox, count)
    mbarrier.wait(mailbox.full.index(slot), phase)
    work: Value = ()
    for i in gl.static_range(FIELDS):
        field = mailbox.slots.index(slot * FIELDS + i).load(gl.BlockedLayout([1], [32], [4], [0]))
        work += (gl.max(field, 0),)
    release(mailbox, count)
    return work


@gluon.jit
def serve(
    plan: Value,
    context: Value,
    mailbox: Pipeline,
    queue: gl.tensor,
    sizes: Value,
    bounds: Value,
    earlier: Value,
    LATE_FIRST: gl.constexpr,
) -> None:
    """Call `plan` for each tile that this program draws, and then post zeros.

    `plan` posts the tile and starts its loads. It takes the tiles done and a count of its own,
    and returns the new count.
    """
    items, heads, length, window, chunk, summaries = sizes
    slots = gl.cdiv(length, TILE)
    item, done, count = gl.program_id(0), 0, 0
    while item < items:
        batch, head = item // slots // heads, item // slots % heads
        slot_start = (slots - 1 - item % slots if LATE_FIRST else item % slots) * TILE
        item = gl.num_programs(0) + gl.atomic_add(queue, 1, sem="relaxed")
        row = Row(bounds, batch, length, window, chunk, summaries, earlier)
        segment = segment_at(row, slot_start)
        start = segment.start + gl.cdiv(slot_start - segment.start, TILE) * TILE
        start = gl.minimum(start, segment.stop)
        while start < gl.minimum(slot_start + TILE, length):
            segment = segment_at(row, start)
            stop = gl.minimum(start + TILE, segment.stop)
            count = plan(context, mailbox, (batch, head, start, stop), segment, done, count)
            start, done = stop, done + 1
    post(mailbox, done, (0,) * (mailbox.slots.shape[0] // 2))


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
        (torch.sym_min(items, current_device().processors),),
        *args,
        queue,
        x.bounds,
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
