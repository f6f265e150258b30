"""The keys that a tile of queries goes through, for the forward and for dQ.

They come in two runs, each of summaries and then tokens: the tiles that every query sees whole, and
the *edge* tiles (the last summaries and the diagonal), which need a mask.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from eva_ops._kernels.segments import Segment
from ops_common._kernels.tile import Value, either, gather_rows


class Run(NamedTuple):
    summary_start: tl.tensor
    summary_tiles: tl.tensor
    token_start: tl.tensor
    tiles: tl.tensor


@triton.jit
def plan_runs(
    segment: Segment, start: tl.tensor, stop: tl.tensor, TILE: tl.constexpr, DENSE: tl.constexpr
) -> Value:
    """The whole and the edge run of queries `start` to `stop`. Dense masks leave only edge."""
    summaries = segment.summary_stop - segment.summary_start
    before = tl.where(segment.document.real, start - segment.start, 0)
    tokens = tl.where(segment.document.real, stop - segment.start, 0)
    whole_summaries = summaries // TILE * (0 if DENSE else 1)
    whole_tokens = before // TILE * (0 if DENSE else 1)
    edge_summaries = tl.cdiv(summaries, TILE) - whole_summaries
    whole = Run(
        segment.summary_start, whole_summaries, segment.start, whole_summaries + whole_tokens
    )
    edge_tiles = edge_summaries + tl.cdiv(tokens, TILE) - whole_tokens
    if DENSE:
        # If a kernel's only loop may be empty, ptxas serialises its matrix products.
        edge_tiles = tl.maximum(edge_tiles, 1)
    edge = Run(
        segment.summary_start + whole_summaries * TILE,
        edge_summaries,
        segment.start + whole_tokens * TILE,
        edge_tiles,
    )
    return whole, edge


@triton.jit
def locate_keys(
    step: tl.tensor, run: Run, segment: Segment, tokens: Value, pooled: Value, TILE: tl.constexpr
) -> Value:
    """The keys and values that one step reads, its first row in them, and their range's end."""
    early = step < run.summary_tiles
    first = tl.where(early, run.summary_start, run.token_start - run.summary_tiles * TILE)
    stop = tl.where(early, segment.summary_stop, segment.stop)
    keys, values = either(early, pooled[0], tokens[0]), either(early, pooled[1], tokens[1])
    return keys, values, first + step * TILE, stop


@triton.jit
def visible_keys(
    step: tl.tensor,
    run: Run,
    segment: Segment,
    queries: tl.tensor,
    first: tl.tensor,
    masks: Value,
    TILE: tl.constexpr,
) -> tl.tensor:
    """`[queries, TILE]`: which of one step's keys each query sees."""
    pooled = step < run.summary_tiles
    count = tl.where(pooled, segment.summary_stop, queries + 1) - first
    visible = tl.arange(0, TILE)[None, :] < count[:, None]
    if masks is not None:
        mask = either(pooled, masks[1], masks[0])
        column = tl.multiple_of(first - tl.where(pooled, 0, segment.start), TILE)
        visible &= gather_rows(mask, queries, queries < segment.stop, TILE, column) == 0
    return visible
