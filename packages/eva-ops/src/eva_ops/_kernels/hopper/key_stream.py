"""The producer for tiles of queries.

The keys come in this order: the diagonal, the last partial tile of summaries if there is one, and
then the tiles that every query sees whole. TMA zeroes whatever lies outside the document, and all
of a tile of padding.
"""

from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from eva_ops._kernels.hopper.queue import (
    TILE,
    launch_queue,
    receive_work,
    schedule_tiles,
    send_work,
    sources,
)
from eva_ops._kernels.operands import Operands
from eva_ops._kernels.segments import Segment
from ops_common._kernels.hopper import ROWS, Pipeline, Tokens, producer_load
from ops_common._kernels.tile import Value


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


FIELDS = gl.constexpr(len(Work._fields))


@gluon.jit
def next_work(work_pipeline: Pipeline, count: gl.tensor) -> Work:
    x = receive_work(work_pipeline, count)
    return Work(x[0], x[1], x[2], x[3], x[4], x[5])


@gluon.jit
def _fetch_pair(
    pipeline: Pipeline,
    count: gl.tensor,
    pair: Value,
    batch: Value,
    head: Value,
    start: Value,
    stop: Value,
) -> gl.tensor:
    producer_load(pipeline, count, pair[0], batch, head, start, stop)
    producer_load(pipeline, count + 1, pair[1], batch, head, start, stop)
    return count + 2


@gluon.jit
def _load_tile(
    context: Value,
    work_pipeline: Pipeline,
    tile: Tokens,
    segment: Segment,
    done: Value,
    count: Value,
) -> gl.tensor:
    held, stream, resident, tokens, pooled, group = context
    batch, head, start, stop = tile
    end, kv_head = gl.where(segment.document.real, stop, 0), head // group
    first, last = segment.summary_start, segment.summary_stop
    partial, pooled_tiles = (last - first) % TILE, (last - first) // TILE
    token_tiles = gl.where(segment.document.real, (start - segment.start) // TILE, 0)
    send_work(work_pipeline, done, (batch, head, start, stop, partial, pooled_tiles + token_tiles))

    count = _fetch_pair(stream, count, tokens, batch, kv_head, start, end)
    for half in gl.static_range(2):
        for i in gl.static_range(len(resident)):
            index = (2 * done + half) * len(resident) + i
            producer_load(held, index, resident[i], batch, head, start + half * ROWS, end)
    tiles = gl.cdiv(last - first, TILE)
    for step in range(tiles):
        at = first + (tiles - 1 - step) * TILE
        count = _fetch_pair(stream, count, pooled, batch, kv_head, at, last)
    for step in range(token_tiles):
        at = segment.start + step * TILE
        count = _fetch_pair(stream, count, tokens, batch, kv_head, at, end)
    return count


@gluon.jit
def produce(
    context: Value,
    work_pipeline: Pipeline,
    queue: gl.tensor,
    sizes: Value,
    doc_bounds: Value,
    earlier: Value,
) -> None:
    """`held` gets each consumer's half of each `resident` tensor, and `stream` gets the keys.

    Late queries see the most keys, so they go first.
    """
    schedule_tiles(
        _load_tile, context, work_pipeline, queue, sizes, doc_bounds, earlier, LATE_FIRST=True
    )


def launch_queries(kernel: Any, x: Operands, resident: list[Tensor], *args: Any) -> None:
    keys = sources(x, TILE.value, x.k, x.v, x.pooled_k, x.pooled_v)
    launch_queue(
        kernel, x, x.queues[0], x.q.shape[1], *keys, *sources(x, ROWS.value, *resident), *args
    )
