"""What plans hand to the CUDA driver, and what happens when a kernel fails to load."""

import gc
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl

from ops_common._launcher import launch
from ops_common._plans import planned, plans
from ops_common._recurrence import plan
from ops_common.testing._op import Op, unplanned

pytestmark = pytest.mark.offline


@pytest.fixture
def launches_of(cuda, monkeypatch):
    """A call's launches. Addresses become a buffer's number in that launch, and an offset."""
    storages = []

    def keeping(allocate):
        def call(*args, **named):
            storages.append((x := allocate(*args, **named)).untyped_storage())
            return x

        return call

    for name in "empty", "zeros", "empty_strided":
        monkeypatch.setattr(torch, name, keeping(getattr(torch, name)))
        monkeypatch.setattr(
            torch.Tensor, f"new_{name}", keeping(getattr(torch.Tensor, f"new_{name}"))
        )

    def located(parameters):
        buffers = {}
        for x in parameters:
            if isinstance(x, tuple):
                holding = (s.data_ptr() for s in storages if 0 <= x[0] - s.data_ptr() < s.nbytes())
                start = next(holding, x[0])
                x = buffers.setdefault(start, len(buffers)), x[0] - start, *x[1:]
            yield x

    def run(op, example):
        cuda.launches.clear()
        before = len(storages)
        op.run(example)
        found = [(*rest, list(located(parameters))) for *rest, parameters in cuda.launches]
        del storages[before:]
        return found

    return run


def misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


@pytest.mark.parametrize(
    ("name", "size", "packed"),
    [
        ("chunk_gated_delta_rule", 128, False),
        ("chunk_gated_delta_rule", 128, True),
        ("chunk_rwkv7", 64, True),
        ("eva_attention", 128, True),
        ("eva_decode", 64, False),
        ("fused_recurrent_gated_delta_rule", 128, False),
    ],
)
def test_a_plan_launches_what_triton_would(launches_of, monkeypatch, name, size, packed):
    monkeypatch.setattr(plan, "_processors", lambda device: 132 if packed else 1)
    monkeypatch.setattr(plan, "LEAST_HALVED", 0)
    op = Op(name, "triton", "cpu", torch.bfloat16)
    if name.startswith("fused"):
        op.run = lambda example: op.call(**example.arguments)
    for length in 17, 8193, 1, 16, 17, 5000:
        example = op.example(batch=1 if packed else 4, length=length, heads=2, key=size, value=size)
        if length == 16:
            example = example.replace(**{n: misaligned(x) for n, x in example.operands.items()})
        if packed:
            example = op.packed(example, 0, *range(1, length, 3000), length)
        with unplanned():
            expected = launches_of(op, example)
        assert expected
        for found, wanted in zip(launches_of(op, example), expected, strict=True):
            assert found[:-1] == wanted[:-1]
            assert found[-1] == wanted[-1]


@triton.jit(do_not_specialize=["amount"])
def _add(x, amount, SIZE: tl.constexpr):
    tl.store(x + tl.arange(0, SIZE), amount)


def adder(*sizes):
    """Each test names sizes of its own, so that its kernels have not been loaded."""

    @planned
    def add(x, tag=None):
        for size in sizes:
            launch(_add, (1,), x, x.shape[0], SIZE=size)

    return add


def launched(cuda):
    """The names are None for a handle that is not loaded."""
    return [name for name, *_ in cuda.launches]


def test_a_failure_to_load_is_reported_and_the_next_call_works(cuda):
    add, cuda.failures = adder(2), 1
    with pytest.raises(RuntimeError, match="out of memory"):
        add(torch.ones(9))
    assert launched(cuda) == []
    add(torch.ones(9))
    assert launched(cuda) == ["_add"]


def test_too_little_shared_memory_is_reported_each_time(cuda, monkeypatch):
    add = adder(4)
    with monkeypatch.context() as patch:
        patch.setattr("triton.compiler.compiler.max_shared_mem", lambda device: -1)
        for _ in range(2):
            with pytest.raises(triton.OutOfResources, match="shared memory"):
                add(torch.ones(9))
    add(torch.ones(9))
    assert launched(cuda) == ["_add"]


def test_a_kernel_outlives_its_plan_and_tritons_cache(cuda):
    """A CUDA graph may hold it."""
    add, together = adder(8), threading.Barrier(2)

    def first_call(tag):
        together.wait()
        add(torch.ones(9), tag)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(first_call, "ab"))
    loaded = dict(cuda.modules)
    _add.device_caches.clear()
    gc.collect()
    add(torch.ones(9), "a")
    add(torch.ones(9), "b")
    assert launched(cuda) == ["_add"] * 4
    plans.clear()
    gc.collect()
    assert cuda.modules == loaded


def test_with_no_threads_to_be_had(cuda, monkeypatch):
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    adder(16)(torch.ones(9))
    assert launched(cuda) == ["_add"]


def test_a_failure_to_compile_in_a_thread_is_retried(cuda, monkeypatch):
    run, caller = _add.run, threading.current_thread()

    def only_here(*args, **named):
        if threading.current_thread() is not caller:
            raise SystemError("AST constructor recursion depth mismatch")
        return run(*args, **named)

    monkeypatch.setattr(_add, "run", only_here)
    adder(32)(torch.ones(9))
    assert launched(cuda) == ["_add"]


def test_compiling_leaves_the_warning_filters_alone(cuda):
    before = list(warnings.filters)
    adder(64, 128, 256, 512)(torch.ones(9))
    assert warnings.filters == before


@pytest.mark.parametrize(("before", "after"), [(3, 2**31), (2**31, 3)])
def test_an_integer_that_outgrows_32_bits_arrives_whole(cuda, before, after):
    add = adder(1024)
    for size in before, after:
        add(torch.ones(1).expand(size))
    assert [parameters[1] for *_, parameters in cuda.launches] == [before, after]
