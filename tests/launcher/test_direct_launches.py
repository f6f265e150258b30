"""What plans hand to the CUDA driver, and what happens when a kernel fails to load."""

import gc
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl

import opregistry
from ops_common._kernels import releases
from ops_common._kernels.launcher import launch
from ops_common._linear import split
from ops_common._runtime import gpu
from ops_common._runtime.plans import planned, plans
from ops_common.testing._offline import CARDS, defects
from ops_common.testing._op import Op, unplanned

pytestmark = pytest.mark.offline

KDA_TWINS = {"_kda_prepare", "_wy_scan", "_chain", "_kda_gradients"}
GATED_TWINS = {"_wy_forward", "_wy_scan", "_wy_backward"}
DPLR_TWINS = {
    "_dplr_prepare",
    "_dplr_levels",
    "_dplr_scan",
    "_dplr_backward",
    "_dplr_hard_gradients",
}
EVA_TWINS = {"_eva_forward", "_eva_grad_q", "_eva_grad_kv"}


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


def every_release(*case):
    return pytest.param(*case, marks=pytest.mark.releases)


@pytest.mark.parametrize(
    ("name", "size", "packed", "twins"),
    [
        every_release(
            "chunk_gated_delta_rule", 128, True, GATED_TWINS | {"_wy_inverses", "_chain"}
        ),
        every_release("chunk_rwkv7", 64, True, DPLR_TWINS),
        every_release("chunk_kda", 128, True, KDA_TWINS),
        every_release("eva_attention", 128, True, EVA_TWINS),
        every_release("fused_recurrent_gated_delta_rule", 128, False, set()),
        ("chunk_gated_delta_rule", 128, False, GATED_TWINS),
        ("eva_decode", 64, False, set()),
    ],
    ids=["gated", "rwkv7", "kda", "eva", "step", "halved", "decode"],
)
def test_a_plan_launches_the_twins_as_triton_would(
    cuda, launches_of, monkeypatch, name, size, packed, twins
):
    monkeypatch.setattr(split, "_sm_count", lambda device: 132 if packed else 1)
    monkeypatch.setattr(split, "LEAST_HALVED", 0)
    op = Op(name, "triton", "cpu", torch.bfloat16)
    if name.startswith("fused"):
        op.run = lambda example: op.call(**example.arguments)
    for length in 17, 8193, 1, 16, 17, 5000:
        example = op.example(batch=1 if packed else 4, length=length, heads=2, key=size, value=size)
        if length == 16:
            example = example.replace(**{n: misaligned(x) for n, x in example.operands.items()})
        if name == "eva_attention":
            example = example.replace(window_size=96, chunk_size=8)
        if packed:
            example = op.packed(example, 0, *range(1, length, 3000), length)
        with unplanned():
            expected = launches_of(op, example)
        assert expected
        for found, wanted in zip(launches_of(op, example), expected, strict=True):
            assert found[:-1] == wanted[:-1]
            assert found[-1] == wanted[-1]

    hashes = {launch[1] for launch in expected}
    kernels = [x for x in cuda.compiled if x.hash in hashes]
    assert {x.name for x in kernels if x.src.fn.is_gluon()} == twins
    assert defects(kernels, CARDS[2]) == []
    monkeypatch.setattr(triton.JITFunction, "run", None)
    assert launches_of(op, example) == expected, "a plan calls the C launcher itself"


def test_a_plan_serves_a_prefill_as_triton_would(cuda, launches_of):
    op = Op("chunk_gated_delta_rule", "triton", "cpu", torch.bfloat16)
    op.run = lambda example: op.call(**example.arguments)
    pool, kernels = torch.zeros(30, 2, 128, 128), None
    for length, count in (70, 3), (8193, 1), (1, 1), (5000, 20):
        example = op.example(length=length, heads=2, key=128, value=128)
        example = op.packed(example, *range(count), length).replace(
            initial_state=pool,
            state_indices=torch.arange(count + 1)[length % 2 :][:count],
            checkpoint_every=128,
            out=torch.empty_like(example.arguments["v"]),
        )
        with unplanned():
            expected = launches_of(op, example)
        assert launches_of(op, example) == expected
        kernels = kernels or dict(cuda.modules)
    assert cuda.modules == kernels, "no size compiles anything new"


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


@pytest.mark.releases
def test_a_failure_to_load_is_reported_and_the_next_call_works(cuda):
    add, cuda.failures = adder(2), 1
    with pytest.raises(RuntimeError, match="out of memory"):
        add(torch.ones(9))
    assert launched(cuda) == []
    add(torch.ones(9))
    assert launched(cuda) == ["_add"]


@pytest.mark.releases
def test_too_little_shared_memory_is_reported_each_time(cuda, monkeypatch):
    add = adder(4)
    with monkeypatch.context() as patch:
        patch.setattr("triton.compiler.compiler.max_shared_mem", lambda device: -1)
        for _ in range(2):
            with pytest.raises(triton.OutOfResources, match="shared memory"):
                add(torch.ones(9))
    add(torch.ones(9))
    assert launched(cuda) == ["_add"]


@pytest.mark.releases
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


@pytest.mark.releases
@pytest.mark.skipif(releases.RELEASE >= (3, 7), reason="one C launcher serves all kernels")
def test_kernels_that_load_together_keep_their_own_launchers(cuda, launches_of, monkeypatch):
    """A second device imports the same launchers again, and each import here is slow to return."""
    op = Op("chunk_rwkv7", "triton", "cpu", torch.bfloat16)
    example = op.example(length=100, key=64, value=64)
    expected, imported = launches_of(op, example), triton.runtime.build._load_module_from_path

    def slowly(*args):
        module = imported(*args)
        time.sleep(0.3)
        return module

    monkeypatch.setattr(triton.runtime.build, "_load_module_from_path", slowly)
    monkeypatch.setattr(cuda.driver, "get_current_device", lambda: 2001)
    plans.clear()
    assert launches_of(op, example) == expected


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


def test_a_card_below_sm_80_is_refused(cuda, monkeypatch):
    monkeypatch.setattr(gpu, "current_device", lambda: gpu.Device("sm_75", 65_536, 40))
    for name in opregistry.names():
        op = Op(name, "triton", "cpu", torch.float16)
        with pytest.raises(ValueError, match=r"sm_75.*backend='torch'"):
            op.call(**op.example(length=1).arguments)
    assert cuda.launches == []
