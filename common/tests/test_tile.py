import pytest
import torch
import triton
import triton.language as tl

from ops_common._kernels.interpreter import mend_interpreter
from ops_common._kernels.operands import aligned, operand, pointer_operand, staged
from ops_common._kernels.tile import gather_rows, load_tile, masked_exp2, open_rows, store_tile
from ops_common._runtime import gpu


@pytest.fixture(autouse=True)
def mended():
    if gpu.interpreting():
        mend_interpreter()


@triton.jit
def _copy_tile(source, target, start, stop):
    tile = load_tile(open_rows(source, 1, 2), start, stop, 16, 64)
    store_tile(open_rows(target, 0, 0), 0, 15, tile)


@pytest.mark.parametrize("descriptor", [False, True])
def test_tiles_are_clipped_at_both_ends(device, descriptor):
    x = torch.randn(2, 3, 30, 37, device=device)
    x[:, :, 25:] = torch.nan
    out = torch.full((1, 1, 16, 48), 7.0, device=device)
    _copy_tile[(1,)](operand(aligned(x), 16, descriptor), pointer_operand(out), 20, 25)
    expected = torch.zeros(16, 48, device=device)
    expected[:5, :37], expected[15] = x[1, 2, 20:25], 7
    assert torch.equal(out[0, 0], expected)


@triton.jit
def _exp_of_reversed(source, target):
    index = 15 - tl.arange(0, 16)
    tile = gather_rows(open_rows(source, 0, 0), index, index > 0, 16)
    store_tile(open_rows(target, 0, 0), 0, 16, masked_exp2(tile, (index < 15)[:, None]))


def test_gather_and_exp(device):
    x = torch.arange(16.0, device=device).view(1, 1, 16, 1).repeat(1, 1, 1, 16) + 1
    x[0, 0, 15] = torch.nan
    out = torch.empty_like(x)
    _exp_of_reversed[(1,)](pointer_operand(x), pointer_operand(out))
    assert out[0, 0, :, 3].tolist() == pytest.approx([0, *(2**i for i in range(15, 1, -1)), 1])


def test_aligned_tensors_are_not_copied():
    fused = torch.zeros(2, 5, 3, 4, 32)
    k = fused[:, :, 1].transpose(1, 2)
    assert aligned(k) is k
    odd = torch.zeros(2, 4, 5, 24)
    with staged(k, odd) as (same, wider):
        assert same is k
        wider.fill_(1)
    assert wider.shape[3] == 32
    assert odd.all()


@triton.jit
def _bfloat16_arithmetic(a, b, wide, out):
    index = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    x, y = tl.load(a + index), tl.load(b + index)
    tl.store(out + index, tl.dot(x, y))
    tl.store(out + 256 + index, (x * y).to(tl.float32))
    tl.store(out + 512 + index, tl.load(wide + index).to(tl.bfloat16).to(tl.float32))


def test_bfloat16_products_and_rounding(device):
    """The interpreter gets all three wrong unless it is mended."""
    a, b, wide = torch.randn(3, 16, 16, device=device)
    a, b, out = a.bfloat16(), b.bfloat16(), torch.empty(3, 16, 16, device=device)
    _bfloat16_arithmetic[(1,)](a, b, wide, out)
    torch.testing.assert_close(out[0], a.float() @ b.float())
    assert torch.equal(out[1], (a * b).float())
    assert torch.equal(out[2], wide.bfloat16().float())
