"""Tiles of which a thread has one channel of one subchunk, with a warp for each 32 channels.

A *run* is a tuple with a `[subchunks, channels]` tensor for each of a subchunk's 16 tokens, so it
takes one register for each.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ops_common._kernels.tile import Value

SUBCHUNK, SUBCHUNKS = gl.constexpr(16), gl.constexpr(4)
UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


@gluon.constexpr_function
def run_layout(tokens: int, warps: int) -> Any:
    """That of `[subchunks × tokens, channels]`."""
    return gl.BlockedLayout([tokens, 1], [1, 32], [4, warps // 4], [1, 0])


@gluon.jit
def subchunk_index() -> gl.tensor:
    return gl.arange(0, SUBCHUNKS, gl.SliceLayout(1, run_layout(1, gl.num_warps())))[:, None]


@gluon.jit
def unbind(x: gl.tensor) -> Value:
    """From `[subchunks, channels, n]` to a tuple of n."""
    if x.shape[2] == 1:
        LAYOUT: gl.constexpr = run_layout(1, gl.num_warps())
        return (gl.convert_layout(x.reshape(x.shape[:2]), LAYOUT, assert_trivial=True),)
    else:
        halves = x.reshape([SUBCHUNKS, x.shape[1], 2, x.shape[2] // 2]).permute([0, 1, 3, 2])
        first, second = gl.split(halves)
        return unbind(first) + unbind(second)


@gluon.jit
def stack(run: Value) -> gl.tensor:
    """The inverse of `unbind`."""
    if len(run) == 1:
        return run[0].reshape([SUBCHUNKS, run[0].shape[1], 1])
    else:
        pairs = gl.join(stack(run[: len(run) // 2]), stack(run[len(run) // 2 :]))
        return pairs.permute([0, 1, 3, 2]).reshape([SUBCHUNKS, pairs.shape[1], len(run)])


@gluon.jit
def as_run(tile: gl.tensor) -> Value:
    return unbind(tile.reshape([SUBCHUNKS, SUBCHUNK, tile.shape[1]]).permute([0, 2, 1]))


@gluon.jit
def as_tile(run: Value) -> gl.tensor:
    tile = stack(run).permute([0, 2, 1]).reshape([SUBCHUNKS * SUBCHUNK, run[0].shape[1]])
    return gl.convert_layout(tile, run_layout(SUBCHUNK, gl.num_warps()), assert_trivial=True)


@gluon.jit
def load_runs(tile: Value) -> gl.tensor:
    """A tile of shared memory in float32, for `as_run`."""
    return tile.load(run_layout(SUBCHUNK, gl.num_warps())).to(gl.float32)


@gluon.jit
def load_row(table: Value, N: gl.constexpr) -> gl.tensor:
    """Row `N` of a table in shared memory, in every subchunk's threads."""
    return table.slice(N, 1).load(run_layout(1, gl.num_warps()))
