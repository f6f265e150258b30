"""The least kernels with each way in which the twins' warps wait for each other.

Each is correct, and checks its result. What `compute-sanitizer --tool racecheck` reports in them is
a barrier that it cannot see. Run `python -m tests.racecheck` under it, on a Hopper GPU.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from ops_common._kernels.hopper import make_barriers
from ops_common._kernels.releases import async_load, thread_barrier
from ops_common._kernels.tile import Value
from ops_common._linear._kernels.hopper.mma_tile import ROW


@gluon.jit
def _indices(BY_ROW: gl.constexpr = False) -> gl.tensor:
    if BY_ROW:
        return gl.arange(0, 128, ROW)
    else:
        return gl.arange(0, 128, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.jit
def _copy(x: gl.tensor, y: gl.tensor) -> None:
    gl.store(y + _indices(), gl.load(x + _indices()))


@gluon.jit
def _dispatch(x: gl.tensor, y: gl.tensor) -> None:
    """No shared memory of its own: only what Triton adds to start and stop the warps."""
    gl.warp_specialize([(_copy, (x, y)), (_copy, (x + 128, y + 128))], [1], [24])


@gluon.jit
def _send(
    x: gl.tensor,
    shared: Value,
    full: Value,
    empty: Value,
    ASYNC: gl.constexpr,
    BY_ROW: gl.constexpr,
) -> None:
    for step in range(2):
        mbarrier.wait(empty, step ^ 1)
        if ASYNC:
            async_load(shared, x + 128 * step + _indices())
            async_copy.mbarrier_arrive(full, increment_count=False)
        else:
            shared.store(gl.load(x + 128 * step + _indices(BY_ROW)))
            thread_barrier()
            mbarrier.arrive(full)


@gluon.jit
def _receive(y: gl.tensor, shared: Value, full: Value, empty: Value, BY_ROW: gl.constexpr) -> None:
    for step in range(2):
        mbarrier.wait(full, step)
        gl.store(y + 128 * step + _indices(BY_ROW), shared.load(_indices(BY_ROW).type.layout))
        thread_barrier()
        mbarrier.arrive(empty)


@gluon.jit
def _hand_over(
    x: gl.tensor,
    y: gl.tensor,
    WARPS: gl.constexpr,
    ASYNC: gl.constexpr,
    BY_ROW: gl.constexpr = False,
) -> None:
    shared = gl.allocate_shared_memory(gl.float32, [128], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    full, empty = make_barriers(1, 32 if ASYNC else 1).index(0), make_barriers(1, 1).index(0)
    gl.warp_specialize(
        [
            (_receive, (y, shared, full, empty, BY_ROW)),
            (_send, (x, shared, full, empty, ASYNC, BY_ROW)),
        ],
        [WARPS],
        [24],
    )


@gluon.jit
def _from_a_warp(x: gl.tensor, y: gl.tensor) -> None:
    """One warp stores, meets at `bar.warp.sync`, and its first thread arrives."""
    _hand_over(x, y, 1, False)


@gluon.jit
def _from_a_warpgroup(x: gl.tensor, y: gl.tensor) -> None:
    """The same for four warps, which meet at a named barrier."""
    _hand_over(x, y, 4, False)


@gluon.jit
def _by_row(x: gl.tensor, y: gl.tensor) -> None:
    """The same again in the layout of a product's rows, where four lanes hold each value."""
    _hand_over(x, y, 4, False, True)


@gluon.jit
def _from_async_copies(x: gl.tensor, y: gl.tensor) -> None:
    """Each thread's `cp.async` arrives when it has landed."""
    _hand_over(x, y, 1, True)


def main() -> None:
    x = torch.randn(256, device="cuda")
    for kernel in _dispatch, _from_a_warp, _from_a_warpgroup, _by_row, _from_async_copies:
        y = torch.zeros_like(x)
        kernel[(1,)](x, y, num_warps=4, maxnreg=128)
        torch.testing.assert_close(y, x, rtol=0, atol=0)


if __name__ == "__main__":
    main()
