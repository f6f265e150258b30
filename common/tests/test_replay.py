"""Recorded launches, which need a real launcher."""

import gc
import threading
import warnings
import weakref

import pytest
import torch
import triton
import triton.language as tl

from ops_common._replay import compile_ahead, launch, replay

pytestmark = pytest.mark.gpu


@triton.jit
def _add(pair, out, amount, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    tl.store(out + index, tl.load(pair[0] + index) + 2 * tl.load(pair[1] + index) + amount)


@pytest.fixture
def add(request):
    def add(a, b, amount=0):
        out = torch.empty_like(a)

        def run():
            add.runs += 1
            launch(_add, (1,), (a, b), out, SIZE=len(a), amount=amount, num_warps=1)

        replay(run, [a, b, out], amount, request.node.name)
        torch.testing.assert_close(out, a + 2 * b + amount)

    add.runs = 0
    return add


def vector(size=256, dtype=torch.float32):
    return torch.randint(9, (size,), device="cuda").to(dtype)


def test_other_tensors_of_the_same_layout_reuse_the_recording(add):
    for a, b in [(vector(), vector()) for _ in range(3)]:
        add(a, b)
    assert add.runs == 1


def test_anything_else_gets_its_own(add):
    same = vector()
    add(same, same)
    add(vector(), vector())
    add(vector(), vector(), 5)
    add(vector(512), vector(512))
    add(vector(257)[1:], vector())
    add(vector(), vector(dtype=torch.float16))
    assert add.runs == 6


def test_with_no_threads_to_be_had(add, monkeypatch):
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    add(vector(64), vector(64))
    assert add.runs == 1


def test_a_failure_in_a_thread_is_retried(add, monkeypatch):
    run = _add.run

    def only_here(*args, **named):
        if threading.current_thread() is not threading.main_thread():
            raise SystemError("AST constructor recursion depth mismatch")
        return run(*args, **named)

    monkeypatch.setattr(_add, "run", only_here)
    add(vector(32), vector(32))
    assert add.runs == 1


def test_compiling_leaves_the_warning_filters_alone():
    out, before = vector(), list(warnings.filters)

    def run():
        for size in 2, 4, 8, 16:
            launch(_add, (1,), (out, out), out, 0, SIZE=size)

    replay(run, [out])
    assert warnings.filters == before


def test_no_tensor_is_kept(add):
    add(a := vector(), vector())
    watcher = weakref.ref(a)
    del a
    gc.collect()
    assert watcher() is None


def test_what_is_compiled_ahead_does_not_run():
    a, out = vector(), torch.zeros(256, device="cuda")

    def run():
        launch(_add, (1,), (a, a), out, 0, SIZE=128)
        compile_ahead(lambda: launch(_add, (1,), (a, a), out, 1, SIZE=256))

    replay(run, [a, out])
    torch.testing.assert_close(out, torch.cat([3 * a[:128], 0 * a[128:]]))


def test_views_from_the_middle_follow_their_tensors():
    def double_halves(a, out):
        def run():
            for x, target in zip(a.chunk(2), out.chunk(2), strict=True):
                launch(_add, (1,), (x, x), target, 0, SIZE=128)

        replay(run, [a, out], middles=True)

    for a, out in [(vector().view(4, 64), vector().view(4, 64)) for _ in range(2)]:
        double_halves(a, out)
        torch.testing.assert_close(out, 3 * a)
