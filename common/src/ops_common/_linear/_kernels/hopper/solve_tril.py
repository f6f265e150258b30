"""The plain `solve_tril` in float16, in a fifth of its instructions.

Each warp inverts its 16×16 diagonal block in registers. The two levels above take wgmma.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ops_common._kernels.hopper import ROWS, left_operand, store_shared, wgmma_async
from ops_common._kernels.tile import Value
from ops_common._linear._kernels.hopper.mma_tile import (
    MMA_TILE,
    ROW,
    allocate,
    choose,
    halves,
    masked,
    on_registers,
    scoped,
)


def _two_products(result: str, left: str, right: str, plus: str) -> str:
    """Each name is a pair of 8×8 blocks, which end in 0 and 1. `plus` is a single block."""
    return f"""
        movmatrix.sync.aligned.m8n8.trans.b16 b0, {right}0;
        movmatrix.sync.aligned.m8n8.trans.b16 b1, {right}1;
        mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {{{result}0, {result}1}},
            {{{left}0, zero, zero, {left}1}}, {{b0, b1}}, {{{plus}, {plus}}};
    """


def _diagonal_blocks() -> str:
    """n and t are the two diagonal 8×8 blocks of N and of T, and `corner` is the one below."""
    lines = [
        """
        .reg .b32 n<2>, t<2>, m<2>, b<2>, corner<2>, apart, eye, zero; .reg .pred p, own<4>;
        mov.b32 zero, 0; mov.b32 n0, 0; mov.b32 n1, 0; mov.b32 corner0, 0; mov.b32 corner1, 0;
        """
    ]
    for w in range(4):
        lines.append(f"setp.eq.u32 own{w}, warp, {w};")
        for name, register in ("n0", 16), ("corner0", 17), ("n1", 19):
            lines.append(f"selp.b32 {name}, ${register + 4 * w}, {name}, own{w};")
    lines.append(
        """
        and.b32 eye, r, 1; shl.b32 eye, eye, 4; shl.b32 eye, 0x3C00, eye;
        shr.u32 apart, r, 1; xor.b32 apart, apart, c;
        setp.eq.u32 p, apart, 0; selp.b32 eye, eye, 0, p;
        selp.b32 t0, n0, 0, p; or.b32 t0, t0, eye;
        selp.b32 t1, n1, 0, p; or.b32 t1, t1, eye;
        """
    )
    for parted in "eq", "gt":
        lines += [
            f"setp.{parted}.u32 p, apart, 1; selp.b32 m0, n0, 0, p; selp.b32 m1, n1, 0, p;",
            _two_products("m", "t", "m", "eye"),
            _two_products("t", "m", "t", "zero"),
        ]
    lines += [
        "mov.b32 m0, t1; mov.b32 m1, 0;",
        _two_products("m", "m", "corner", "zero"),
        _two_products("corner", "m", "t", "zero"),
    ]
    blocks = "t0", "corner0", "zero", "t1"
    return scoped(lines + [f"selp.b32 ${i}, {blocks[i % 4]}, 0, own{i // 4};" for i in range(16)])


_DIAGONAL_BLOCKS = gl.constexpr(_diagonal_blocks())


@gluon.jit
def workspace() -> Value:
    return allocate(gl.float16), allocate(gl.float16), allocate(gl.float16)


@gluon.jit
def _add_products(total: Value, parts: Value, tile: Value, FIRST: gl.constexpr) -> gl.tensor:
    """Add each of the `parts` times the rows of `tile` from its `FIRST`. `total` may be None."""
    lefts: Value = ()
    for i in gl.static_range(len(parts)):
        lefts += (left_operand(parts[i], tile),)
    for i in gl.static_range(len(parts)):
        rows = tile.slice(FIRST[i], parts[i].shape[1])
        if total is None:
            total = wgmma_async(lefts[i], rows)
        else:
            total = warpgroup_mma(lefts[i], rows, total, is_async=True)
    lefts += (total,)
    return warpgroup_mma_wait(0, lefts)[len(parts)]


@gluon.jit
def invert(lower: gl.tensor, scratch: Value) -> gl.tensor:
    """(I − N)⁻¹ in float32, where N is the strict triangle of `lower`. `scratch` is a `workspace`.

    The warps must meet at a barrier before they use the same room again.
    """
    lower = masked(lower.to(gl.float16), "gt")
    scratch[0].store(lower)
    rounded = on_registers(_DIAGONAL_BLOCKS, lower)

    # Each level adds T N T below T's diagonal blocks. It uses only N's blocks between two halves,
    # which lie in 32 of its rows and 32 of its columns, so each product sums over 32.
    store_shared(scratch[1], rounded)
    early, late = halves(rounded)
    bridge = _add_products(None, (halves(early)[1], halves(late)[1]), scratch[0], (16, 48))
    early, late = halves(bridge.to(gl.float16))
    early = gl.convert_layout(halves(early)[0], MMA_TILE, assert_trivial=True)
    early = choose(gl.arange(0, ROWS, ROW)[:, None] < 32, early, gl.zeros_like(early))
    inverse = _add_products(rounded.to(gl.float32), (early, halves(late)[0]), scratch[1], (0, 32))

    rounded = inverse.to(gl.float16)
    store_shared(scratch[2], rounded)
    bridge = _add_products(None, (halves(rounded)[1],), scratch[0], (32,))
    return _add_products(inverse, (halves(bridge)[0],), scratch[2], (0,))
