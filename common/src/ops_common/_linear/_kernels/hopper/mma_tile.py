"""A chunk's 64×64 tiles, as a warpgroup holds a product.

A warp has 16 rows, in 8×8 blocks. At 16 bits a block takes one register of each thread: lane 4r + c
has row r, columns 2c and 2c + 1. Register 2n + h is block h of the rows and block n of the columns.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ops_common._kernels.hopper import ROWS, TILE, mma_layout
from ops_common._kernels.tile import Value

MMA_TILE = gl.constexpr(mma_layout(64))
ROW, COLUMN = gl.constexpr(gl.SliceLayout(1, MMA_TILE)), gl.constexpr(gl.SliceLayout(0, MMA_TILE))

# It sets warp, r and c from the number of the thread's first entry. If it read %tid instead, ptxas
# would give the warps of a specialised kernel no uniform registers.
_PLACE = """
    .reg .b32 warp, r, c;
    bfe.u32 warp, $32, 10, 2; bfe.u32 r, $32, 6, 3; bfe.u32 c, $32, 1, 2;
"""
_OPERANDS = gl.constexpr(",".join(["=r"] * 16 + ["r"] * 32))


def scoped(lines: list[str]) -> str:
    """PTX for `on_registers`, which may read its thread's place."""
    return "\n".join(["{", _PLACE, *lines, "}"])


@gluon.jit
def on_registers(PTX: gl.constexpr, x: gl.tensor) -> gl.tensor:
    """The 16-bit tile that `PTX` writes to $0 … $15, from `x` in $16 … $31."""
    gl.static_assert(x.type.layout == MMA_TILE)
    entries = gl.arange(0, ROWS, ROW)[:, None] * ROWS + gl.arange(0, ROWS, COLUMN)[None, :]
    return gl.inline_asm_elementwise(
        PTX, _OPERANDS, [x, entries.to(gl.int16)], x.dtype, is_pure=True, pack=32
    )


def _masking() -> str:
    lags = """
        .reg .b32 lags, mask; .reg .f32 even, odd;
        mad.lo.s32 r, warp, 16, r; mad.lo.s32 r, c, -2, r;
        cvt.rn.f32.s32 even, r; sub.f32 odd, even, 1.0;
        cvt.rn.f16x2.f32 lags, odd, even;
    """
    blocks = [
        f"""
        mov.f32 even, {8.0 * (i // 2 - i % 2)}; cvt.rn.f16x2.f32 mask, even, even;
        set.RELATION.u32.f16x2 mask, lags, mask; and.b32 ${i}, ${16 + i}, mask;
        """
        for i in range(16)
    ]
    return scoped([lags, *blocks])


_MASKING = gl.constexpr(_masking())


@gluon.constexpr_function
def _filled(template: str, relation: str) -> str:
    return template.replace("RELATION", relation)


@gluon.jit
def masked(x: gl.tensor, RELATION: gl.constexpr) -> gl.tensor:
    """A 16-bit tile where the row is "gt", "ge", "eq", "le" or "lt" the column, and else zero.

    It takes a third of the instructions that `where` does.
    """
    return on_registers(_filled(_MASKING, RELATION), x)


@gluon.jit
def choose(condition: gl.tensor, x: gl.tensor, y: gl.tensor) -> gl.tensor:
    """`where` for 16-bit tiles and a condition for each row, in one instruction for two entries."""
    operands = [gl.where(condition, -1, 0).to(gl.int16), x, y]
    return gl.inline_asm_elementwise(
        "lop3.b32 $0, $1, $2, $3, 0xCA;", "=r,r,r,r", operands, x.dtype, True, 2
    )


@gluon.jit
def constant(
    RELATION: gl.constexpr, VALUE: gl.constexpr, DTYPE: gl.constexpr = gl.bfloat16
) -> gl.tensor:
    return masked(gl.full([ROWS, ROWS], VALUE, DTYPE, MMA_TILE), RELATION)


@gluon.jit
def lag() -> gl.tensor:
    return gl.arange(0, ROWS, ROW)[:, None] - gl.arange(0, ROWS, COLUMN)[None, :]


@gluon.jit
def halves(x: gl.tensor) -> Value:
    """The first and the last columns, with no data moved."""
    return gl.split(x.reshape([ROWS, 2, x.shape[1] // 2]).permute([0, 2, 1]))


@gluon.jit
def _multiply_add(x: gl.tensor, y: gl.tensor, total: Value) -> gl.tensor:
    if x.shape[1] == 8:
        return x * y if total is None else gl.fma(x, y, total)
    else:
        left, right = halves(x), halves(y)
        return _multiply_add(left[1], right[1], _multiply_add(left[0], right[0], total))


@gluon.jit
def row_dots(x: gl.tensor, y: gl.tensor) -> gl.tensor:
    """`sum(x * y, 1)`. Triton 3.9 would add in a tree, with half again as many instructions."""
    return gl.convert_layout(gl.sum(_multiply_add(x, y, None), 1), ROW, assert_trivial=True)


@gluon.jit
def diagonal(x: gl.tensor) -> gl.tensor:
    """Each row keeps the half of its columns that has its entry, until 8 are left."""
    for level in gl.static_range(3):
        early, late = halves(x)
        rows = gl.arange(0, ROWS, gl.SliceLayout(1, early.type.layout))[:, None]
        x = gl.where(rows & 32 >> level == 0, early, late)
    columns = gl.arange(0, 8, gl.SliceLayout(0, x.type.layout))[None, :]
    own = gl.sum(gl.where(rows & 7 == columns, x, 0.0), 1)
    return gl.convert_layout(own, ROW, assert_trivial=True)


@gluon.jit
def allocate(DTYPE: gl.constexpr) -> Value:
    return gl.allocate_shared_memory(DTYPE, [ROWS, ROWS], TILE)
