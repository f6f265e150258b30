"""What the Gluon kernels for Hopper share: pipelines of tiles in shared memory, and wgmma.

A pipeline is a ring buffer of tiles, which one warp fills through TMA and warpgroups read. Each
side counts the tiles that it has passed, and that count gives the slot and its barriers' phase.

Gluon changes between releases, so kernels that use this are imported by `gluon_twin` alone.
"""

from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices

from ops_common._kernels.operands import head_step, strides
from ops_common._kernels.releases import thread_barrier, tma_load, tma_store
from ops_common._kernels.tile import Rows, Value

# The rows of a product that a warpgroup computes.
ROWS = gl.constexpr(64)
TILE = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))
# Each thread has 16 consecutive bytes of a row, for coalesced access to global memory.
COALESCED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
# A ragged descriptor's first axis is indexed only at 2³⁰, so any size beyond that is free. It is
# used to pass `head_step` to the kernel.
_STEP_BASE = gl.constexpr(2**30 + 1)
_RAGGED = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=5)


def tma_descriptor(x: Tensor | None, rows: int, columns: int) -> Any:
    """An aligned `[B, H, T, D]` tensor with a `head_step`, for `producer_load`."""
    if x is None:
        return None
    batch, heads, *sizes = x.shape
    step = head_step(x) or 0
    flat = x.as_strided(
        [(batch - 1) * step + heads, *sizes], [strides(x)[heads > 1], *strides(x)[2:]]
    )
    ragged = create_ragged_descriptor(flat, [1, rows, columns], ragged_dim=1)
    shape = [_STEP_BASE.value + step, *ragged.shape[1:]]
    return TensorDescriptor(x, shape, ragged.strides, ragged.block_shape, _RAGGED)


@gluon.constexpr_function
def mma_layout(columns: int) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


class Tokens(NamedTuple):
    """One head's tokens in a chunk."""

    batch: gl.tensor
    head: gl.tensor
    start: gl.tensor
    stop: gl.tensor


class Pipeline(NamedTuple):
    slots: Value
    full: Value
    empty: Value


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> Value:
    """A kernel with no `warp_specialize` must end with their `_keep_alive()`.

    Otherwise Triton reuses their memory, and when the GPU switches to another process it writes
    each barrier's state back there.
    """
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def allocate_tiles(
    DTYPE: gl.constexpr, COUNT: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr
) -> Value:
    return gl.allocate_shared_memory(DTYPE, [COUNT, HEIGHT, WIDTH], TILE)


@gluon.jit
def allocate_vector(LENGTH: gl.constexpr) -> Value:
    return gl.allocate_shared_memory(gl.float32, [LENGTH], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def make_pipeline(
    like: Value, SLOTS: gl.constexpr, READERS: gl.constexpr, WRITERS: gl.constexpr = 1
) -> Pipeline:
    """For the tiles of a `tma_descriptor`."""
    slots = allocate_tiles(like.dtype, SLOTS, like.block_shape[3], like.block_shape[4])
    return Pipeline(slots, make_barriers(SLOTS, WRITERS), make_barriers(SLOTS, READERS))


@gluon.jit
def slot_and_phase(pipeline: Pipeline, count: Value) -> Value:
    """A tile's slot and phase."""
    count = gl.to_tensor(count).to(gl.uint32)
    SLOTS: gl.constexpr = pipeline.full.shape[0]
    return (count % SLOTS).to(gl.int32), (count // SLOTS & 1).to(gl.int32)


@gluon.jit
def producer_acquire(pipeline: Pipeline, count: Value) -> gl.tensor:
    """Wait until a tile's slot is free."""
    slot, phase = slot_and_phase(pipeline, count)
    mbarrier.wait(pipeline.empty.index(slot), phase ^ 1)
    return slot


@gluon.jit
def producer_commit(full: Value) -> None:
    """Arrive at a barrier, once wgmma and TMA can read what this warpgroup has stored."""
    hopper.fence_async_shared()
    thread_barrier()
    mbarrier.arrive(full)


@gluon.jit
def tile_coordinates(
    x: Value, batch: Value, head: Value, start: Value, stop: Value, column: Value
) -> Value:
    outer, inner, row = to_ragged_indices(0, stop, start)
    return outer, inner, batch * (x.shape[0] - _STEP_BASE) + head, row, column


@gluon.jit
def tma_load_tile(
    x: Value,
    full: Value,
    tile: Value,
    batch: Value,
    head: Value,
    start: Value,
    stop: Value,
    column: Value = 0,
) -> None:
    tma_load(x, tile_coordinates(x, batch, head, start, stop, column), full, tile)


@gluon.jit
def tma_store_tile(
    x: Value, tile: Value, batch: Value, head: Value, start: Value, stop: Value, column: Value
) -> None:
    tma_store(x, tile_coordinates(x, batch, head, start, stop, column), tile)


@gluon.jit
def producer_load(
    pipeline: Pipeline,
    count: Value,
    x: Value,
    batch: Value,
    head: Value,
    start: Value,
    stop: Value,
    column: Value = 0,
) -> None:
    """Start loading the rows of a `tma_descriptor` from `start`. They are zero from `stop` on."""
    slot = producer_acquire(pipeline, count)
    mbarrier.expect(pipeline.full.index(slot), x.block_type.nbytes)
    tma_load_tile(
        x, pipeline.full.index(slot), pipeline.slots.index(slot), batch, head, start, stop, column
    )


@gluon.jit
def wait_for_stage(pipeline: Pipeline, count: Value) -> Value:
    """All the slots, once this one is full. It serves pipelines with several tiles to a stage."""
    slot, phase = slot_and_phase(pipeline, count)
    mbarrier.wait(pipeline.full.index(slot), phase)
    return pipeline.slots


@gluon.jit
def consumer_wait(pipeline: Pipeline, count: Value) -> Value:
    return wait_for_stage(pipeline, count).index(slot_and_phase(pipeline, count)[0])


@gluon.jit
def keep_order(pipeline: Pipeline, count: Value) -> None:
    """Wait again for a tile that has arrived. That stops ptxas from hoisting a later wgmma wait."""
    consumer_wait(pipeline, count)


@gluon.jit
def consumer_release(
    pipeline: Pipeline, count: Value, READERS: gl.constexpr = 1, pred: Value = True
) -> None:
    """The whole warpgroup must have waited for its products with the tile.

    Whatever it loaded from the tile must have gone into such a product, or be followed by
    `fence_async_shared`. A barrier does not keep TMA from overtaking a load.

    A consumer that alone reads a tile of a shared pipeline releases it for all the `READERS`.
    """
    thread_barrier()
    mbarrier.arrive(
        pipeline.empty.index(slot_and_phase(pipeline, count)[0]), count=READERS, pred=pred
    )


@gluon.jit
def transposed(tile: Value) -> Value:
    return tile.permute((1, 0))


@gluon.jit
def store_shared(tile: Value, x: gl.tensor) -> None:
    """Store to shared memory, with the fence and barrier that wgmma and TMA need to read it."""
    tile.store(x.to(tile.dtype))
    hopper.fence_async_shared()
    thread_barrier()


@gluon.jit
def wgmma_async(a: Value, b: Value) -> Value:
    """Start `a @ b`."""
    COLUMNS: gl.constexpr = b.shape[1]
    unused = gl.zeros([ROWS, COLUMNS], gl.float32, mma_layout(COLUMNS))
    return hopper.warpgroup_mma(a, b, unused, use_acc=False, is_async=True)


@gluon.jit
def left_operand(x: gl.tensor, b: Value) -> gl.tensor:
    """A product's result, rounded to stay in registers and be multiplied by a tile like `b`."""
    layout: gl.constexpr = gl.DotOperandLayout(0, mma_layout(b.shape[-1]), 2)
    return gl.convert_layout(x.to(b.dtype), layout, assert_trivial=True)


@gluon.jit
def pinned(x: gl.tensor) -> gl.tensor:
    """`x`, but opaque to the compiler, which otherwise moves work so far that registers spill."""
    PACK: gl.constexpr = 32 // x.dtype.primitive_bitwidth
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, PACK)


@gluon.jit
def by_row(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    """A vector as a column that broadcasts against `like`."""
    return gl.convert_layout(x, gl.SliceLayout(1, like.type.layout))[:, None]


@gluon.jit
def addresses(rows: Rows, start: gl.tensor, stop: gl.tensor, COLS: gl.constexpr) -> Value:
    """Those of a `COALESCED` tile, and its mask."""
    index = start + gl.arange(0, ROWS, gl.SliceLayout(1, COALESCED))[:, None]
    columns = gl.arange(0, COLS, gl.SliceLayout(0, COALESCED))[None, :]
    return rows.base + index * rows.stride + columns, (index < stop) & (columns < rows.width)


@gluon.jit
def store_via_shared(
    rows: Rows, start: gl.tensor, stop: gl.tensor, x: gl.tensor, through: Value
) -> None:
    """Store a product's result by way of a tile in shared memory, which may then be released."""
    through.store(x.to(through.dtype))
    pointers, inside = addresses(rows, start, stop, x.shape[1])
    gl.store(pointers, through.load(COALESCED), mask=inside)
    hopper.fence_async_shared()
