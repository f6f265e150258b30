"""Any length, head size and memory layout."""

import contextlib

import pytest
import torch

from ops_common._linear import split
from ops_common._runtime.plans import plans
from ops_common.testing._accuracy import cotangent, measure, require, tensors
from ops_common.testing._op import Op, plain_kernels


@pytest.mark.parametrize("length", [1, 2, 47, 48, 49, 129])
def test_lengths(any_op, length):
    any_op.check(any_op.example(length=length))


@pytest.mark.parametrize("empty", ["length", "batch", "heads"])
def test_empty_input(any_op, empty):
    example = any_op.example(**{empty: 0})
    results = any_op.run(example)
    expected = tensors(any_op.reference(**example.arguments))
    assert [results[f"output{i}"].shape for i in range(len(expected))] == [
        x.shape for x in expected
    ]
    for name, x in {} if example.updated else example.floats.items():
        assert results[f"d{name}"].shape == x.shape
        assert name in example.states or not results[f"d{name}"].any()
    if example.states:
        any_op.check(example)


def test_head_counts(any_op):
    any_op.check(any_op.example(torch.bfloat16, length=52, heads=3, group=3))


def among_nans(x, gap):
    """A copy of `x` with NaN before it, after it, and in `gap` elements after each row."""
    rows = x.new_full((x.numel() // x.shape[-1] + 32, x.shape[-1] + gap), torch.nan)
    return rows[16:-16, : x.shape[-1]].view(x.shape).copy_(x)


@pytest.mark.parametrize(
    ("key", "value", "gap"),
    [(24, 60, 0), (60, 24, 4), (100, 100, 0), (96, 192, 16), (256, 256, 0)],
)
def test_head_sizes_with_nan_all_around(any_op, key, value, gap):
    example = any_op.example(torch.bfloat16, length=70, key=key, value=value)
    any_op.check(example.replace(**{n: among_nans(x, gap) for n, x in example.floats.items()}))


def test_head_size_one(any_op):
    any_op.check(any_op.example(length=70, key=1, value=1))


@pytest.mark.parametrize("key", [1, 2])
def test_tiny_keys_in_bfloat16(any_op, key):
    """They cannot help being correlated."""
    any_op.check(any_op.example(torch.bfloat16, length=128, key=key))


def reversed_axes(x):
    order = list(reversed(range(x.dim())))
    return x.permute(order).contiguous().permute(order)


def middle_axes_swapped(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2) if x.dim() > 3 else x


def sliced_from_a_projection(x):
    return torch.cat([x, x, x], -1)[..., x.shape[-1] : 2 * x.shape[-1]]


def misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def expanded_in_front(x):
    return x[:1].expand(x.shape)


def expanded_on_axis_1(x):
    return x[:, :1].expand(x.shape) if x.dim() > 2 else x


@pytest.mark.parametrize(
    "lay_out",
    [
        reversed_axes,
        middle_axes_swapped,
        sliced_from_a_projection,
        misaligned,
        expanded_in_front,
        expanded_on_axis_1,
    ],
)
def test_strides_change_no_result_and_no_input(any_op, lay_out, same_bits):
    example = any_op.example(torch.bfloat16, batch=2, length=52, heads=2)
    strided = {n: lay_out(x) for n, x in example.arguments.items() if torch.is_tensor(x)}
    dense = {name: x.clone(memory_format=torch.contiguous_format) for name, x in strided.items()}
    results = any_op.run(example.replace(**strided), incoming=lambda i, x: lay_out(cotangent(i, x)))
    same_bits(strided, dense)
    # No Gluon twin takes broadcast heads, and the plain kernels round in other places.
    heads_broadcast = lay_out is expanded_on_axis_1 and "bhtd" in example.output_axes
    with plain_kernels() if heads_broadcast else contextlib.nullcontext():
        expected = any_op.run(
            example.replace(**dense), incoming=lambda i, x: lay_out(cotangent(i, x)).contiguous()
        )
    torch.testing.assert_close(results, expected)


def test_the_gradient_of_a_sum(op, same_bits):
    """Its incoming gradient is one element with all strides zero."""
    example = op.example(length=60)
    results = op.run(example, incoming=lambda i, x: x.new_ones(()).expand(x.shape))
    same_bits(results, op.run(example, incoming=lambda i, x: torch.ones_like(x)))


def test_one_input_alone_may_need_a_gradient(op):
    example = op.example(length=60)
    v = example.arguments[example.value].clone().requires_grad_()
    outputs = tensors(op.call(**example.replace(**{example.value: v}).arguments))
    sum((x * cotangent(i, x)).sum() for i, x in enumerate(outputs)).backward()
    require(measure(op.run(example) | {f"d{example.value}": v.grad}, op.reference, example))


def overlapped(example):
    """The first three operands a batch row apart in one tensor, or 80 GB would not hold it all."""
    v = example.arguments["v"]
    rows = torch.cat([v[-2:].flip(-1), v])
    names = list(example.operands)[:3]
    return example.replace(**{name: rows[i : i + len(v)] for i, name in enumerate(names)})


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize(
    "sizes",
    [
        {"batch": 130, "length": 4096, "heads": 32, "key": 128, "value": 128},
        {"batch": 2050, "length": 100, "heads": 32},
        {"batch": 2, "length": 2**20, "key": 64, "value": 64},
    ],
    ids=["over_2^31_elements", "over_65535_heads", "2^20_tokens"],
)
def test_the_last_row_of_a_huge_call_equals_that_row_alone(triton_op, sizes, same_bits):
    torch.cuda.empty_cache()
    example = triton_op.example(torch.bfloat16, **sizes)
    if len(example.operands) > 4:
        example = overlapped(example)
    batched = [name for name in example.axes if example.arguments[name] is not None]
    alone = example.replace(**{name: example.arguments[name][-1:] for name in batched})

    def incoming(index, x):
        return cotangent(index, x[-1:]).expand(x.shape)

    results, expected = (triton_op.run(x, incoming=incoming) for x in (example, alone))
    same_bits(results["output0"][-1:], expected["output0"])
    for name in set(batched) & set(example.floats):
        # A small batch may split a sum over more programs, which changes its rounding.
        torch.testing.assert_close(results[f"d{name}"][-1:], expected[f"d{name}"], **LAST_BIT)


LAST_BIT = {"rtol": 2**-7, "atol": 2**-9}


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_gpu(any_op):
    any_op.device = "cuda:1"
    any_op.check(any_op.example(torch.bfloat16))
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("name", ["chunk_gated_delta_rule", "chunk_rwkv7"])
@pytest.mark.parametrize("sizes", [{"key": 24}, {"key": 64, "value": 64}], ids=["small", "64"])
def test_a_backward_in_two_halves(name, sizes, device, monkeypatch):
    monkeypatch.setattr(split, "_sm_count", lambda device: 1)
    op = Op(name, "triton", device, torch.bfloat16)
    example = op.example(batch=4, length=70, group=4, **sizes)
    if "g" in example.arguments:
        rate, bias = torch.tensor([[-3.0] * 4, [0.5] * 4], device=device)
        example = example.replace(use_gate_in_kernel=True, A_log=rate, dt_bias=bias)
    whole = op.run(example)
    monkeypatch.setattr(split, "LEAST_HALVED", 0)
    plans.clear()
    assert split.worth_halving(example.arguments["k"], example.arguments["v"])
    halved = op.run(example)
    require(measure(halved, op.reference, example))
    for result in halved, op.run(example), op.run(example):
        torch.testing.assert_close(result, whole, rtol=0, atol=0)
