"""The plan cache, on functions that launch no kernels."""

import gc
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ops_common import override_config
from ops_common._runtime.plans import cache, opaque, planned, plans


def counted(function):
    def run(*args):
        call.traces += 1
        return function(*args)

    call = planned(run)
    call.traces = 0
    return call


@opaque
def scale_in_place(x, factor):
    x *= factor


def mixed(a, others, absent, factor, setting):
    """Allocations, views, copies, lists, numbers and an opaque call."""
    rows, columns = a.shape
    padded = a.new_zeros(rows, columns + 3)
    padded.narrow(1, 3, columns).copy_(others[0].mT)
    scale_in_place(padded.narrow(0, rows // 2, rows - rows // 2), factor)
    return [padded, (a.mT.contiguous(), absent), torch.sym_min(rows, 5) * len(setting)]


def arguments(rows=4, factor=2.0):
    return torch.randn(rows + 1, 8)[1:], [torch.randn(8, rows)], None, factor, "ab"


def test_one_trace_serves_all_sizes_and_numbers():
    call = counted(mixed)
    for args in [arguments(rows, rows / 7) for rows in range(2, 40)]:
        torch.testing.assert_close(call(*args), mixed(*args), rtol=0, atol=0)
    assert call.traces == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda args: (*args[:4], "abc"),
        lambda args: (args[0].double(), *args[1:]),
        lambda args: (args[0].mT.contiguous().mT, *args[1:]),
        lambda args: (*args[:2], args[0], *args[3:]),
    ],
    ids=["setting", "type", "branch on strides", "absent tensor"],
)
def test_other_arguments_are_traced_anew(change):
    call = counted(mixed)
    for args in [x for _ in range(2) for x in (arguments(), change(arguments()))]:
        torch.testing.assert_close(call(*args), mixed(*args), rtol=0, atol=0)
    assert call.traces == 2


def branching(a, b, c):
    if a == b:
        return [a * b, 7 if b == 3 else b % (abs(int(c)) + 1)]
    if a and not a % 2:
        return [min(a, b, c), torch.sym_max(a - b, 2 * c)]
    return [(5 - a) // (b * b + 1), c >= a, 0 * c + 1 * b, c != 1]


@given(calls=st.lists(st.tuples(*[st.integers(-3, 4)] * 3), min_size=30, max_size=60))
def test_every_branch_is_taken_as_python_would(calls):
    call = counted(branching)
    assert [call(*args) for args in calls] == [branching(*args) for args in calls]
    traces = call.traces
    assert [call(*args) for args in calls] == [branching(*args) for args in calls]
    assert call.traces == traces


def test_a_failed_guard_comes_before_any_effect():
    def late_branch(x):
        scale_in_place(x, 2)
        return x.shape[0] > 3

    call = counted(late_branch)
    for size in 2, 5:
        assert call(x := torch.ones(size)) == (size > 3)
        assert x.tolist() == [2] * size


def test_a_trace_that_raises_leaves_the_plan_as_it_was():
    def picky(x):
        if x.shape[0] % 2:
            raise ValueError(f"got {list(x.shape)}")
        return x.shape[0]

    call = counted(picky)
    for size in 2, 4:
        assert call(torch.ones(size)) == size
        with pytest.raises(ValueError, match=rf"got \[{size + 1}\]"):
            call(torch.ones(size + 1))
    assert call.traces == 3


def test_overrides_and_the_matmul_precision_have_plans_of_their_own():
    call, matmul = counted(mixed), torch.backends.cuda.matmul
    for _ in range(2):
        call(*arguments())
        with override_config("eva.forward", stages=1):
            call(*arguments())
        before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
        call(*arguments())
        matmul.fp32_precision = before
    assert call.traces == 3


def test_no_tensor_is_kept():
    call, args = counted(mixed), arguments()
    result = call(*args)[0]
    watchers = [weakref.ref(x.untyped_storage()) for x in (args[0], *args[1], result)]
    del args, result
    gc.collect()
    assert [watcher() for watcher in watchers] == [None] * 3


def test_plans_and_their_traces_are_bounded(monkeypatch):
    monkeypatch.setattr(cache, "_MOST_PLANS", 3)
    monkeypatch.setattr(cache, "_MOST_TRACES", 4)
    call = planned(lambda n, setting: int(n))
    for n in range(60):
        assert call(n, str(n // 10)) == n
        assert len(plans) <= 3
        assert all(len(plan.traces) <= 4 for plan in plans.values())
