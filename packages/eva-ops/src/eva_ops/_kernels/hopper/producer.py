"""The warp that plans each tile of queries and loads what it reads.

The keys come in this order: the diagonal, the last partial tile of summaries if there is one, and
then the tiles that every query sees whole. The copy engine zeroes whatever lies outside the
document, and all of a tile of padding.
"""

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from eva_ops._kernels import segments
from eva_ops._kernels.operands import Operands
from eva_ops._kernels.segments import Row, segment_at
from ops_common._device import current_device
from ops_common._gluon import ROWS, Ring, claim, fetch, locate, make_barriers, release, source
from ops_common._sizes import cdiv
from ops_common._tile import Value

# Kernel arguments that Triton must not compile variants for.
SIZES = (*segments.SIZES, "items", "group", "window")
TILE = gl.constexpr(128)
_FIELDS = gl.constexpr(6)


class Work(NamedTuple):
    batch: gl.tensor
    head: gl.tensor
    start: gl.tensor
    stop: gl.tensor
    """It is 0 when the queue is empty."""
    partial: gl.tensor
    """The summaries in the partial tile."""
    whole: gl.tensor
    """The tiles after that one."""


@gluon.jit
def make_mailbox() -> Ring:
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    slots = gl.allocate_shared_memory(gl.int32, [2 * _FIELDS, 1], layout)
    return Ring(slots, make_barriers(2, 1), make_barriers(2, 2))


@gluon.jit
def _post(mailbox: Ring, count: gl.tensor, work: Value) -> None:
    slot = claim(mailbox, count)
    for i in gl.static_range(_FIELDS):
        field = gl.full([1], work[i], gl.int32, gl.BlockedLayout([1], [32], [1], [0]))
        mailbox.slots.index(slot * _FIELDS + i).store(field)
    gl.thread_barrier()
    mbarrier.arrive(mailbox.full.index(slot))


@gluon.jit
def next_work(mailbox: Ring, count: gl.tensor) -> Work:
    slot, phase = locate(mailbox, count)
    mbarrier.wait(mailbox.full.index(slot), phase)
    x: Value = ()
    for i in gl.static_range(_FIELDS):
        field = mailbox.slots.index(slot * _FIELDS + i).load(gl.BlockedLayout([1], [32], [4], [0]))
        x += (gl.max(field, 0),)
    release(mailbox, count)
    return Work(x[0], x[1], x[2], x[3], x[4], x[5])


@gluon.jit
def _fetch_pair(
    ring: Ring, count: gl.tensor, pair: Value, batch: Value, head: Value, start: Value, stop: Value
) -> gl.tensor:
    fetch(ring, count, pair[0], batch, head, start, stop)
    fetch(ring, count + 1, pair[1], batch, head, start, stop)
    return count + 2


@gluon.jit
def produce(
    mailbox: Ring,
    held: Ring,
    stream: Ring,
    resident: Value,
    tokens: Value,
    pooled: Value,
    queue: gl.tensor,
    sizes: Value,
    bounds: Value,
    earlier: Value,
) -> None:
    """`held` gets each consumer's half of each `resident` tensor, and `stream` keys and values."""
    items, heads, group, length, window, chunk, summaries = sizes
    slots = gl.cdiv(length, TILE)
    item, done, count = gl.program_id(0), 0, 0
    while item < items:
        # Late queries see the most keys, so they go first.
        batch, head = item // slots // heads, item // slots % heads
        slot_start = (slots - 1 - item % slots) * TILE
        item = gl.num_programs(0) + gl.atomic_add(queue, 1, sem="relaxed")
        row, kv_head = Row(bounds, batch, length, window, chunk, summaries, earlier), head // group
        segment = segment_at(row, slot_start)
        start = segment.start + gl.cdiv(slot_start - segment.start, TILE) * TILE
        start = gl.minimum(start, segment.stop)
        while start < gl.minimum(slot_start + TILE, length):
            segment = segment_at(row, start)
            stop = gl.minimum(start + TILE, segment.stop)
            end = gl.where(segment.document.real, stop, 0)
            first, last = segment.summary_start, segment.summary_stop
            partial, pooled_tiles = (last - first) % TILE, (last - first) // TILE
            token_tiles = gl.where(segment.document.real, (start - segment.start) // TILE, 0)
            _post(mailbox, done, (batch, head, start, stop, partial, pooled_tiles + token_tiles))

            count = _fetch_pair(stream, count, tokens, batch, kv_head, start, end)
            for half in gl.static_range(2):
                for i in gl.static_range(len(resident)):
                    index = (2 * done + half) * len(resident) + i
                    fetch(held, index, resident[i], batch, head, start + half * ROWS, end)
            tiles = gl.cdiv(last - first, TILE)
            for step in range(tiles):
                at = first + (tiles - 1 - step) * TILE
                count = _fetch_pair(stream, count, pooled, batch, kv_head, at, last)
            for step in range(token_tiles):
                at = segment.start + step * TILE
                count = _fetch_pair(stream, count, tokens, batch, kv_head, at, end)
            start, done = stop, done + 1
    _post(mailbox, done, (0, 0, 0, 0, 0, 0))


def launch_queue(kernel: Any, x: Operands, resident: list[torch.Tensor], *args: Any) -> None:
    batch, heads, length, _ = x.q.shape
    width = 64 if max(x.k.shape[3], x.v.shape[3]) <= 64 else 128
    sources = [source(t, TILE.value, width) for t in (x.k, x.v, x.pooled_k, x.pooled_v)]
    sources += [source(t, ROWS.value, width) for t in resident]
    items = batch * heads * cdiv(length, TILE.value)
    kernel[(min(items, current_device().processors),)](
        *sources,
        *args,
        x.q.new_zeros(1, dtype=torch.int32),
        x.bounds,
        x.scale,
        items,
        heads,
        heads // x.k.shape[1],
        length,
        x.window,
        x.chunk,
        x.summaries,
        x.earlier,
        num_warps=4,
        maxnreg=168,
    )
