"""The Gluon kernels: when they are chosen, and that they agree with their plain twins."""

import contextlib
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ops_common import override_config
from ops_common.testing._accuracy import TOLERANCES, cotangent, measure, relative_error, require
from ops_common.testing._offline import CARDS, compiling_for, defects
from ops_common.testing._op import Op, plain_kernels

EVA, GATED, RWKV = "eva_attention", "chunk_gated_delta_rule", "chunk_rwkv7"
DPLR, KDA = "chunk_dplr_delta_rule", "chunk_kda"
ALL_EVA = {"_eva_forward", "_eva_grad_q", "_eva_grad_kv"}
ALL_GATED = {"_wy_inverses", "_chain", "_wy_forward", "_wy_scan", "_wy_backward"}
ALL_DPLR = {"_dplr_prepare", "_dplr_levels", "_dplr_scan"}
ALL_DPLR |= {"_dplr_backward", "_dplr_hard_gradients"}
WIDE_DPLR = {"_dplr_prepare", "_dplr_wide_scan", "_dplr_gradients"}
FLOAT16_DPLR = {"_dplr_scores", "_dplr_invert", "_dplr_float16_gradients"}
ALL_KDA = {"_kda_prepare", "_chain", "_wy_scan", "_kda_gradients"}
# The op, its type, key and value size, and the kernels that are in Gluon. The wider examples have
# too many programs to be split, so they need no `_chain`.
CASES = [
    (EVA, torch.bfloat16, 128, 128, ALL_EVA),
    (EVA, torch.bfloat16, 100, 40, ALL_EVA),
    (EVA, torch.float16, 72, 100, {"_eva_forward"}),
    (EVA, torch.bfloat16, 64, 24, ALL_EVA - {"_eva_grad_q"}),
    (GATED, torch.bfloat16, 128, 128, ALL_GATED),
    (GATED, torch.bfloat16, 72, 100, ALL_GATED),
    (GATED, torch.bfloat16, 96, 192, ALL_GATED - {"_wy_inverses", "_chain"}),
    (RWKV, torch.bfloat16, 64, 64, ALL_DPLR),
    (DPLR, torch.bfloat16, 24, 40, ALL_DPLR),
    (DPLR, torch.bfloat16, 48, 100, ALL_DPLR - {"_dplr_backward", "_dplr_hard_gradients"}),
    (RWKV, torch.bfloat16, 128, 72, WIDE_DPLR),
    (DPLR, torch.bfloat16, 100, 150, WIDE_DPLR - {"_dplr_gradients"}),
    (DPLR, torch.float16, 64, 64, FLOAT16_DPLR),
    (RWKV, torch.float16, 40, 24, FLOAT16_DPLR),
    (DPLR, torch.float16, 100, 150, FLOAT16_DPLR),
    (KDA, torch.bfloat16, 128, 128, ALL_KDA),
    (KDA, torch.bfloat16, 120, 40, ALL_KDA),
    (KDA, torch.bfloat16, 128, 192, ALL_KDA - {"_kda_gradients", "_chain"}),
]
EACH_CASE = pytest.mark.parametrize(("name", "dtype", "key", "value", "twins"), CASES)


def example_of(op, packed, length, **sizes):
    """For the gated rule, some heads forget within a segment and some β are small.

    Both kinds of DPLR chunk come in runs, as well as by turns.
    """
    example = op.example(batch=1 if packed else 2, length=length, group=3, **sizes)
    if op.name == GATED:
        g, beta = example.arguments["g"], example.arguments["beta"]
        rates = torch.logspace(-2, 2, g.shape[2], device=op.device)
        example = example.replace(g=g * rates, beta=beta**3)
    if op.name == DPLR:
        example.arguments["gk"][:, length // 2 : length // 2 + 700].clamp_(min=-1)
        example.arguments["gk"][:, : length // 4] *= 300
    if op.name == EVA and length < 4096:
        example = example.replace(window_size=96, chunk_size=8)
    return op.packed(example, 0, 3, 3, length - 141, length - 2) if packed else example


def in_gluon(op, example):
    with compiling_for(CARDS[2]) as kernels:
        op.run(example)
    assert defects(kernels, CARDS[2]) == []
    return {kernel.name for kernel in kernels if kernel.src.fn.is_gluon()}


@pytest.mark.offline
@EACH_CASE
def test_chosen_on_hopper(name, dtype, key, value, twins):
    op = Op(name, "triton", "cpu", dtype)
    example = example_of(op, True, 200, key=key, value=value)
    assert in_gluon(op, example) == twins


def odd_batch_stride(x):
    return torch.nn.functional.pad(x.flatten(1), (0, 16))[:, :-16].view_as(x)


@pytest.mark.offline
@pytest.mark.parametrize("reason", ["override", "negative scale", "batch stride", "head stride"])
def test_the_plain_kernels_take_the_other_calls(reason):
    op = Op(EVA, "triton", "cpu", torch.bfloat16)
    example = op.example(batch=2, heads=2)
    if reason == "negative scale":
        example = example.replace(scale=-0.1)
    k = example.arguments["k"]
    if reason == "batch stride":
        example = example.replace(k=odd_batch_stride(k))
    if reason == "head stride":
        example = example.replace(k=k[:, :1].expand_as(k))
    with plain_kernels() if reason == "override" else contextlib.nullcontext():
        assert in_gluon(op, example) == set()


@pytest.mark.gpu
@EACH_CASE
@pytest.mark.parametrize("packed", [False, True])
def test_both_twins_are_accurate_and_alike(name, dtype, key, value, twins, packed):
    op = Op(name, "triton", "cuda", dtype)
    example = example_of(op, packed, 9000, heads=2, key=key, value=value)
    results = op.run(example)
    torch.testing.assert_close(op.run(example), results, rtol=0, atol=0)
    with plain_kernels():
        plain = op.run(example)
    for found in results, plain:
        require(measure(found, Op(name, "torch", "cuda", dtype).call, example, "cuda"))
    if "_dplr_wide_scan" in twins:
        # The plain scan reads stored scores, so it has other equations. The rest are compared.
        with plain_kernels(), override_config("dplr.scan", gluon=True):
            plain = op.run(example)
    for result, x in results.items():
        assert relative_error(x, plain[result]) < TOLERANCES[dtype][0], result


FAMILIES = {
    "eva": (EVA, 128, torch.bfloat16),
    "narrow_eva": (EVA, 64, torch.bfloat16),
    "gated": (GATED, 128, torch.bfloat16),
    "dplr": (DPLR, 64, torch.bfloat16),
    "wide_dplr": (DPLR, 128, torch.bfloat16),
    "float16_dplr": (DPLR, 64, torch.float16),
    "kda": (KDA, 128, torch.bfloat16),
}


@pytest.fixture(params=FAMILIES.values(), ids=FAMILIES)
def op(request):
    """The contract's examples are float32, and so reach no Gluon kernel. These do."""
    name, size, dtype = request.param
    op = Op(name, "triton", "cuda", dtype)
    op.sizes = {"key": size, "value": size, "heads": 2}
    if name == EVA:
        make = op.example
        op.example = lambda **sizes: make(**sizes).replace(window_size=96, chunk_size=8)
    return op


@pytest.mark.gpu
@pytest.mark.parametrize("length", [1, 63, 64, 65, 129])
def test_lengths_around_a_tile(op, length):
    op.check(op.example(batch=2, length=length))


@pytest.mark.gpu
@given(
    chunk=st.sampled_from([8, 13, 16, 100, 256]),
    per_window=st.integers(1, 5),
    runs=st.lists(st.tuples(st.integers(0, 3), st.integers(1, 900)), min_size=1, max_size=4),
    by_ids=st.booleans(),
    group=st.sampled_from([1, 5]),
    size=st.sampled_from([64, 128]),
)
def test_eva_in_any_layout(chunk, per_window, runs, by_ids, group, size):
    op = Op(EVA, "triton", "cuda", torch.bfloat16)
    ids, lengths = torch.tensor([(9, 2 * chunk * per_window + 40), *runs], device="cuda").T
    example = op.example(length=int(lengths.sum()), key=size, value=size, heads=2, group=group)
    example = example.replace(window_size=chunk * per_window, chunk_size=chunk)
    if by_ids:
        example = example.replace(doc_ids=ids.repeat_interleave(lengths)[None])
    else:
        example = op.packed(example, 0, *lengths.cumsum(0).tolist())
    require(measure(op.run(example), Op(EVA, "torch", "cuda", op.dtype).call, example, "cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_eva_agg_without_masks(dtype):
    op, other = (Op("eva_agg", backend, "cuda", dtype) for backend in ("triton", "torch"))
    example = op.example(length=4500, key=128, value=128, heads=2)
    require(measure(op.run(example), other.call, example, "cuda"))


def among_nans(x):
    return torch.nn.functional.pad(x, (16, 16, 1, 2, 2, 1, 1, 1), value=torch.nan)[
        1:-1, 2:-1, 1:-2, 16:-16
    ]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "layout",
    [
        among_nans,
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
        lambda x: x[:1].expand_as(x),
        odd_batch_stride,
    ],
    ids=["among NaNs", "middle axes swapped", "batch inside", "batch broadcast", "batch stride"],
)
def test_strides(op, layout):
    example = op.example(batch=3)
    rows = {name: layout(x) for name, x in example.operands.items()}
    op.check(example.replace(**rows))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["k", "v"])
def test_broadcast_heads(op, name):
    example = op.example(batch=3)
    x = example.arguments[name]
    op.check(example.replace(**{name: x.narrow(example.axes[name].index("h"), 0, 1).expand_as(x)}))


@pytest.mark.gpu
def test_a_plain_backward_after_a_twins_forward(op):
    example = op.example(batch=3)
    results = op.run(example, incoming=lambda i, x: odd_batch_stride(cotangent(i, x)))
    require(measure(results, op.reference, example))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "key"), [(torch.bfloat16, 128), (torch.float16, 64)], ids=str)
def test_dplrs_settings_may_change_before_the_backward(dtype, key):
    op = Op(DPLR, "triton", "cuda", dtype)
    example = example_of(op, True, 400, key=key)
    with contextlib.ExitStack() as stack:

        def incoming(i, x):
            stack.enter_context(plain_kernels())
            return cotangent(i, x)

        results = op.run(example, incoming=incoming)
    require(measure(results, op.reference, example))


@pytest.mark.gpu
def test_a_nan_changes_no_bit_of_another_sequence(op):
    example = op.packed(op.example(length=300), 0, 70, 199, 300)
    before = op.run(example)
    for name, x in example.operands.items():
        x.narrow(example.axes[name].index("t"), 70, 129).fill_(torch.nan)
    after = op.run(example)
    for name in "output0", "dk", "dv":
        old, new = (
            x[name].split([70, 129, 101], example.axes["v"].index("t")) for x in (before, after)
        )
        assert new[1].isnan().any()
        torch.testing.assert_close(new[::2], old[::2], rtol=0, atol=0)


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_other_values(op):
    static, other = (op.example(batch=2, length=129, seed=seed) for seed in range(2))
    incoming = {}
    op.run(static, incoming=lambda i, x: incoming.setdefault(i, cotangent(i, x)))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = op.run(static, incoming=lambda i, x: incoming[i])
    graph.replay()
    for name, x in static.floats.items():
        x.copy_(other.arguments[name])
    graph.replay()
    torch.testing.assert_close(results, op.run(other), rtol=0, atol=0)


@pytest.fixture(scope="module")
def shared_gpu():
    """Another process keeps the GPU busy, so that kernels are preempted."""
    busy = (
        "import torch\nx = torch.ones(4096, 4096).cuda()\nprint(flush=True)\nwhile (x @ x).any(): 0"
    )
    with subprocess.Popen([sys.executable, "-c", busy], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield
        process.kill()


@pytest.mark.gpu
@pytest.mark.usefixtures("shared_gpu")
def test_bits_repeat_on_a_shared_gpu(op):
    """The rules split this sequence, so some programs start by loading a state."""
    example = op.example(length=16384, heads=8, group=2)
    if op.name == KDA:
        example = example.replace(use_gate_in_kernel=True, lower_bound=-5.0)
    incoming = {}
    first = op.run(example, incoming=lambda i, x: incoming.setdefault(i, cotangent(i, x)))
    for _ in range(200):
        results = op.run(example, incoming=lambda i, x: incoming[i])
        assert [name for name, x in results.items() if not torch.equal(x, first[name])] == []


@pytest.mark.gpu
def test_small_ragged_case(op):
    """These are the cases to run under compute-sanitizer."""
    sizes = {"key": op.sizes["key"] - 24, "value": op.sizes["value"] - 40}
    op.check(op.packed(op.example(length=250, **sizes), 0, 3, 3, 209, 248))
