"""The inverse, the chunk tables and the split points, apart from any op."""

import itertools

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given
from hypothesis import strategies as st

from ops_common._linear import split
from ops_common._linear._kernels.chunks import fill_chunk_table
from ops_common._linear._kernels.segments import Packing, segment_at
from ops_common._linear._kernels.solve_tril import inverse_precision, invert_unit_lower
from ops_common._linear._torch.chunks import Slots
from ops_common.testing._accuracy import relative_error

LENGTHS = st.lists(st.integers(0, 200), min_size=1, max_size=6)


@triton.jit
def _invert(source, target, SIZE: tl.constexpr, PRECISION: tl.constexpr):
    places = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    tl.store(target + places, invert_unit_lower(tl.load(source + places), PRECISION))


@pytest.mark.parametrize("size", [16, 32, 64])
@pytest.mark.parametrize("entry", [0.01, 0.99, 1.9])
@pytest.mark.parametrize(
    ("dtype", "bounded", "tolerance"),
    [(torch.bfloat16, True, 6e-3), (torch.bfloat16, False, 6e-3), (torch.float32, False, 1e-5)],
    ids=str,
)
def test_the_inverse_for_identical_keys(device, size, entry, dtype, bounded, tolerance):
    lower = torch.full((size, size), entry, device=device).tril(-1)
    inverse = torch.empty_like(lower)
    _invert[(1,)](lower, inverse, size, inverse_precision(dtype, bounded))
    apart = torch.arange(size)[:, None] - torch.arange(size)
    expected = (-entry * (1 - entry) ** (apart.double() - 1)).tril(-1) + torch.eye(size)
    assert relative_error(inverse, expected) < tolerance


def cu_seqlens_of(lengths, device):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


@given(lengths=LENGTHS, spare=st.integers(1, 70))
def test_slots_hold_each_token_once(device, lengths, spare):
    cu_seqlens, length = cu_seqlens_of(lengths, device), sum(lengths) + spare
    expected = [
        [start, min(start + 32, stop)]
        for first, stop in itertools.pairwise(cu_seqlens.tolist())
        for start in range(first, stop, 32)
    ]
    table = split.allocate_chunk_table(cu_seqlens, cu_seqlens.new_empty(1, length), 32)
    fill_chunk_table(cu_seqlens.long().repeat_interleave(2)[::2], table, length, 32)
    assert torch.equal(table.cu_seqlens, cu_seqlens)
    assert [
        [start, stop] for start, stop in table.chunk_bounds[:, :2].tolist() if start < stop
    ] == expected

    slots = Slots(length, cu_seqlens, 32, cu_seqlens.device)
    tokens = torch.arange(1, length + 1, device=device)[None, :, None]
    gathered = slots.gather(tokens)
    held = [row[row > 0].tolist() for row in gathered[0, :, 0]]
    assert held == [
        list(range(start + 1, stop + 1)) for start, stop in table.chunk_bounds[:, :2].tolist()
    ]
    assert torch.equal(slots.scatter(gathered), tokens * (tokens <= sum(lengths)))


@triton.jit(do_not_specialize=["length", "sequences", "splits"])
def _list_segments(out, cu_seqlens, bounds, length, sequences, splits):
    segment = segment_at(
        tl.program_id(0), Packing(cu_seqlens, None, bounds), length, sequences, 32, 64, splits, 16
    )
    for i in tl.static_range(9):
        tl.store(out + 9 * tl.program_id(0) + i, segment[i].to(tl.int32))


@given(lengths=LENGTHS, spare=st.integers(1, 70))
def test_segments_cover_each_sequence_and_share_no_split_point(device, lengths, spare):
    cu_seqlens, length = cu_seqlens_of(lengths, device), sum(lengths) + spare
    splits = (length - 1) // 32
    out = cu_seqlens.new_empty(splits + len(lengths), 9)
    table = split.allocate_chunk_table(cu_seqlens, cu_seqlens.new_empty(1, length), 16)
    fill_chunk_table(cu_seqlens, table, length, 16)
    _list_segments[(len(out),)](out, cu_seqlens, table.chunk_bounds, length, len(lengths), splits)
    started = [lengths[row[2]] for row in out[splits:].tolist()]
    assert started == sorted(lengths, reverse=True)
    found = sorted(row[2:] for row in out.tolist() if row[0])

    expected = []
    for n, (first, end) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
        edges = [first, *range(first + 32, end if end - first > 64 else 0, 32), end]
        for i, (start, stop) in enumerate(itertools.pairwise(edges)):
            expected.append([n, start, stop, first // 16 + n + 2 * i, i, len(edges) - 2 - i])
    assert [row[:-1] for row in found] == expected
    numbers = [point for *_, later, point in found if later]
    assert len(numbers) == len(set(numbers) & set(range(splits)))


@given(batch=st.integers(1, 4), length=st.integers(1, 2**20), programs=st.integers(1, 4))
def test_there_is_room_for_every_split_point(device, batch, length, programs):
    found = split.choose_split(batch, length, programs, 64, torch.device(device))
    assert found.span % 64 == 0
    assert batch * found.splits <= split.split_capacity(
        batch, length, programs, torch.device(device)
    )
