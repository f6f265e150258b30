"""`cp_shard` and `cp_unshard`, on real processes."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from eva_ops import cp_shard, cp_unshard
from tests.parallel import ranks as workers

LAYOUTS = st.sampled_from(["contiguous", "zigzag"])


def there_and_back(x, group, **options):
    shard = cp_shard(x, group, **options)
    return shard, cp_unshard(shard, group, **options)


def round_trip(group, x, options, wrap=None):
    """Both results, and if `x` has a gradient, that for a loss which differs from rank to rank."""
    x = x.detach().requires_grad_(x.is_floating_point())
    shard, row = (wrap(there_and_back) if wrap else there_and_back)(x, group, **options)
    if x.requires_grad:
        row.backward(x.detach() * (group.rank() + 1))
    return shard.detach(), row.detach(), x.grad


def check(ranks, count, x, dim, layout, wrap=None):
    results = ranks(count, round_trip, x, {"dim": dim, "cp_layout": layout}, wrap)
    shards, rows, grads = map(list, zip(*results, strict=True))
    expected = workers.shards(x, dim, count, layout)
    torch.testing.assert_close([shards, rows], [expected, [x] * count], rtol=0, atol=0)
    if x.is_floating_point():
        total = x * sum(range(count + 1))
        own = [workers.shards(grad, dim, count, layout)[rank] for rank, grad in enumerate(grads)]
        found = [workers.whole(own, dim, layout), sum(grads)]
        torch.testing.assert_close(found, [total, total], rtol=0, atol=0)


def test_rank_r_holds_parts_r_and_the_rth_from_the_end(ranks):
    results = ranks(3, round_trip, torch.arange(12), {"dim": 0, "cp_layout": "zigzag"})
    assert [x[0].tolist() for x in results] == [[0, 1, 10, 11], [2, 3, 8, 9], [4, 5, 6, 7]]


@given(count=st.integers(1, 4), part=st.integers(0, 3), dim=st.integers(-3, 2), layout=LAYOUTS)
def test_any_axis_and_type(ranks, count, part, dim, layout):
    x = torch.randint(9, (2 * count * part, 1, 3), generator=torch.Generator().manual_seed(0))
    for dtype in torch.float32, torch.bfloat16, torch.int16, torch.bool:
        check(ranks, count, x.movedim(0, dim).to(dtype), dim, layout)


def edit_the_row(group):
    x = torch.ones(2, requires_grad=True)
    cp_unshard(x, group, dim=0).mul_(3).sum().backward()
    return x.grad.tolist()


def test_the_whole_row_may_be_edited_in_place(ranks):
    assert ranks(2, edit_the_row) == [[6, 6]] * 2


def test_compiled(ranks):
    check(ranks, 2, torch.arange(48.0).view(2, 8, 3), 1, "zigzag", workers.compiled)


@pytest.mark.parametrize("helper", [cp_shard, cp_unshard])
def test_with_no_group_the_tensor_is_whole(helper):
    x = torch.ones(3)
    assert helper(x, None, dim=0, cp_layout="zigzag") is x


@pytest.mark.parametrize("helper", [cp_shard, cp_unshard])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": [1, 2]}, TypeError, "x must be a tensor"),
        ({"x": torch.ones(())}, ValueError, "x must have an axis"),
        ({"dim": 2}, ValueError, "dim must be from -2 to 1"),
        ({"cp_layout": "ring"}, ValueError, "cp_layout must be"),
        ({"cp_group": 2}, TypeError, "cp_group must be"),
    ],
)
def test_a_bad_argument_is_named(helper, change, error, message):
    with pytest.raises(error, match=message):
        helper(**{"x": torch.ones(2, 4), "cp_group": None, "dim": 1} | change)


def call_own(group, helper, calls):
    length, layout = calls[group.rank()]
    helper(torch.ones(length), group, dim=0, cp_layout=layout)


@pytest.mark.parametrize(
    ("helper", "calls", "message"),
    [
        (cp_shard, [(6, "zigzag")] * 2, "must make 4 equal parts, got 6"),
        (cp_unshard, [(4, "zigzag"), (3, "zigzag")], "must make 2 equal parts, got 3"),
        (cp_unshard, [(4, "zigzag"), (6, "zigzag")], "x is [4] of torch.float32 on rank 0"),
        (cp_unshard, [(4, "zigzag"), (4, "contiguous")], "cp_layout is zigzag on rank 0"),
    ],
)
def test_unequal_parts_raise_on_every_rank(ranks, helper, calls, message):
    for error in ranks(2, call_own, helper, calls):
        assert isinstance(error, ValueError)
        assert message in str(error)
