"""Deterministic sums across the programs of a Gluon kernel, which add their tiles in turn.

A counter in global memory says whose turn it is. One warp of each program does all of this, so the
others never wait for another program.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ops_common._kernels.hopper import tile_coordinates
from ops_common._kernels.releases import thread_barrier, tma_add, tma_store
from ops_common._kernels.tile import Value


@gluon.jit
def _run(PTX: gl.constexpr, unused: gl.tensor) -> None:
    gl.inline_asm_elementwise(PTX, "=r,r", [unused], gl.int32, is_pure=False, pack=1)


@gluon.jit
def await_turn(counter: gl.tensor, turn: gl.tensor) -> None:
    while gl.atomic_add(counter, 0, sem="acquire") < turn:
        pass
    _run("fence.proxy.async.global;", turn)


@gluon.jit
def store_or_add(
    x: Value, tile: Value, adds: gl.tensor, batch: Value, head: Value, start: Value, stop: Value
) -> None:
    coordinates = tile_coordinates(x, batch, head, start, stop, 0)
    if adds:
        tma_add(x, coordinates, tile)
    else:
        tma_store(x, coordinates, tile)


@gluon.jit
def pass_turn(counter: gl.tensor, turn: gl.tensor) -> None:
    """`tma.store_wait` waits only until a tile has been read, and this until it is written."""
    _run("cp.async.bulk.wait_group 0; fence.proxy.async.global;", turn)
    thread_barrier()
    gl.atomic_xchg(counter, turn, sem="release")
