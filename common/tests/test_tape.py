"""Taped operators, on the CPU. The contract suite plays the real ones on a GPU."""

import gc
import weakref

import pytest
import torch

from ops_common import _tape, override_config
from ops_common._tape import no_tape, recorder, taped, tapes


def counted(function):
    def run(*args):
        call.runs += 1
        return function(*args)

    call = taped(run)
    call.runs = 0
    return call


def mixed(a, others, absent, factor):
    """Allocations, views, slices, updates in place, lists and keywords."""
    out, padded = a.new_empty(*a.shape, 2), a.new_zeros(len(a), a.shape[1] + 3)
    padded[:, 3:] = others[0].mT
    top, bottom = padded.chunk(2)
    top *= factor
    bottom.mT.contiguous().zero_()
    torch.stack([a.contiguous(), padded[:, 3:]], dim=2, out=out)
    return [out, (a + others[1]).sum(0)]


def arguments(rows=4):
    return torch.randn(rows, 8), [torch.randn(8, rows), torch.randn(8)], None, 2.0


def test_later_calls_play_the_second():
    call = counted(mixed)
    for args in [arguments() for _ in range(5)]:
        torch.testing.assert_close(call(*args), mixed(*args), rtol=0, atol=0)
    assert call.runs == 2


@pytest.mark.parametrize(
    "change",
    [
        lambda args: arguments(6),
        lambda args: (*args[:3], 3.0),
        lambda args: (args[0].double(), *args[1:]),
        lambda args: (args[0].mT.contiguous().mT, *args[1:]),
        lambda args: (torch.randn(33)[1:].view(4, 8), *args[1:]),
        lambda args: (args[0], [args[1][0], args[0][0]], *args[2:]),
    ],
    ids=["shape", "setting", "type", "strides", "alignment", "aliasing"],
)
def test_other_arguments_do_not_play_it(change):
    call = counted(mixed)
    for _ in range(3):
        call(*arguments())
    args = change(arguments())
    torch.testing.assert_close(call(*args), mixed(*args))
    assert call.runs == 3


OUTSIDE = torch.zeros(1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: [x + 1 if x[0] > 2 else x - 1],
        lambda x: [x * x.tolist()[0]],
        lambda x: [x + OUTSIDE],
        lambda x: [no_tape() or x + 1],
    ],
    ids=["branches", "reads a value", "reads another tensor", "says so"],
)
def test_what_a_tape_cannot_see_runs_each_time(function):
    call = counted(function)
    for x in torch.arange(5.0)[:, None]:
        torch.testing.assert_close(call(x.clone()), function(x))
    assert call.runs == 5


def test_an_override_bypasses_it():
    call = counted(mixed)
    for _ in range(3):
        call(*arguments())
    with override_config("eva.forward", stages=1):
        call(*arguments())
    assert call.runs == 3


def launching(log):
    def function(a, b):
        out = a.new_empty(8)
        sources = [a[2:], b, out.view(2, 4)[1], out[:0]]
        log.append(addresses := [x.data_ptr() for x in sources])
        if tape := recorder.get():
            tape.launched(log.append, sources, addresses)
        return [out]

    return counted(function)


def test_launches_follow_tensors_that_share_memory():
    call = launching(log := [])
    for gap in 8, 12, 16, 20:
        whole = torch.empty(32)
        (out,) = call(whole[:8], whole[gap : gap + 8])
        start = whole.data_ptr()
        assert log[-1] == [start + 8, start + 4 * gap, out.data_ptr() + 16, 0]
    assert call.runs == 2


def test_views_that_meet_by_chance_are_not_taped():
    call, whole = launching([]), torch.empty(16, dtype=torch.float64)
    for _ in range(3):
        call(whole[:8], whole[2:10])
    assert call.runs == 3


def test_no_tensor_is_kept():
    call, args = counted(mixed), arguments()
    results = [call(*args) for _ in range(3)]
    watchers = [weakref.ref(x.untyped_storage()) for x in (args[0], *args[1], *results[1])]
    del args, results
    gc.collect()
    assert [watcher() for watcher in watchers] == [None] * 5


def test_there_is_a_limit_to_the_tapes(monkeypatch):
    monkeypatch.setattr(_tape, "_MOST", 3)
    call = counted(mixed)
    for rows in range(2, 20, 2):
        call(*arguments(rows))
        assert 0 < len(tapes) <= 3
