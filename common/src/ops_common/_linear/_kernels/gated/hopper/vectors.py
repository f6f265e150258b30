"""The plain `vectors` in shared memory, where a consumer never waits for them."""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ops_common._kernels.hopper import ROWS
from ops_common._kernels.releases import reinterpret, tma_load
from ops_common._kernels.tile import Value
from ops_common._linear._kernels.gated.vectors import (
    KEY_NORM,
    TOTALS,
    VECTORS,
    G,
    chunks_until_decayed,
    open_vectors,
)
from ops_common._linear._kernels.hopper.mma_tile import COLUMN
from ops_common._linear._kernels.segments import Segment

CHUNK, K = ROWS, gl.constexpr(128)
BYTES = gl.constexpr(4 * VECTORS.value * CHUNK.value)
_PLAIN = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32))
_FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


def vector_descriptor(vectors: Tensor) -> Any:
    block = [VECTORS.value, CHUNK.value]
    shape = [vectors.shape[0] * vectors.shape[1] * VECTORS.value, CHUNK.value]
    return TensorDescriptor(vectors, shape, [CHUNK.value, 1], block, _PLAIN.value)


@gluon.jit
def allocate_vectors(STAGES: gl.constexpr) -> Value:
    return gl.allocate_shared_memory(gl.float32, [STAGES, VECTORS, CHUNK], _PLAIN)


@gluon.jit
def copy_vectors(source: Value, full: Value, target: Value, index: gl.tensor) -> None:
    """`index` counts the heads of all slots."""
    tma_load(source, [index * VECTORS, 0], full, target)


@gluon.jit
def _vector(vectors: Value, stage: gl.tensor, WHICH: gl.constexpr) -> Value:
    rows = reinterpret(vectors, gl.float32, [vectors.shape[0] * VECTORS, CHUNK], _FLAT)
    return rows.index(stage * VECTORS + WHICH)


@gluon.jit
def read_vector(
    vectors: Value, stage: gl.tensor, WHICH: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tensor:
    return _vector(vectors, stage, WHICH).load(LAYOUT)


@gluon.jit
def share_vector(vectors: Value, stage: gl.tensor, WHICH: gl.constexpr, x: gl.tensor) -> None:
    _vector(vectors, stage, WHICH).store(x)


@gluon.jit
def pair_decays(vectors: Value, stage: gl.tensor, sums: gl.tensor) -> gl.tensor:
    """D, from each row's G. Above the diagonal it may be infinite."""
    return gl.exp2(sums[:, None] - read_vector(vectors, stage, G, COLUMN)[None, :])


@gluon.jit
def pair_factors(vectors: Value, stage: gl.tensor, sums: gl.tensor) -> gl.tensor:
    """D times each column's rk."""
    decay = pair_decays(vectors, stage, sums)
    return decay * read_vector(vectors, stage, KEY_NORM, COLUMN)[None, :]


@gluon.jit
def write_vector(vectors: gl.tensor, WHICH: gl.constexpr, x: gl.tensor) -> None:
    """To one head's vectors or terms, in global memory."""
    gl.store(vectors + WHICH * CHUNK + gl.arange(0, CHUNK, x.type.layout), x)


@gluon.jit
def last_sum(vectors: Value, stage: gl.tensor) -> gl.tensor:
    """G_end."""
    cells = reinterpret(vectors, gl.float32, [vectors.shape[0] * VECTORS * CHUNK, 1], _FLAT)
    last = cells.index((stage * VECTORS + G + 1) * CHUNK - 1)
    return gl.max(last.load(gl.BlockedLayout([1], [32], [4], [0])), 0)


@gluon.jit
def channel_totals(vectors: Value, stage: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """KDA's e^G_end, which takes the last two rows."""
    pairs = reinterpret(vectors, gl.float32, [vectors.shape[0] * VECTORS // 2, K], _FLAT)
    return pairs.index((stage * VECTORS + TOTALS) // 2).load(LAYOUT)


@gluon.jit
def chunks_to_scan(
    vectors: gl.tensor,
    segment: Segment,
    head: gl.tensor,
    heads: gl.tensor,
    chunks: gl.tensor,
    REVERSE: gl.constexpr,
) -> gl.tensor:
    """`chunks_until_decayed`, from where a first pass ends."""
    edge = open_vectors(vectors, segment.slot + (0 if REVERSE else chunks - 1), head, heads, CHUNK)
    index = gl.arange(0, 128, gl.BlockedLayout([4], [32], [4], [0]))
    return chunks_until_decayed(edge, heads if REVERSE else -heads, chunks, index, CHUNK)
