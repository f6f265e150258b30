"""Accuracy in every type, and which type each result has."""

import pytest
import torch

from ops_common.testing._accuracy import measure, require


def outputs_of(results):
    return [x for name, x in results.items() if name.startswith("output")]


def test_accurate(op, dtype):
    example = op.example(dtype, batch=2, length=75, group=2)
    results = op.run(example)
    require(measure(results, op.reference, example))
    assert results["output0"].dtype == dtype
    assert all(results[f"d{name}"].dtype == x.dtype for name, x in example.floats.items())


def test_the_torch_backend_takes_float64(torch_op):
    torch_op.check(torch_op.example(torch.float64, batch=2, length=300, heads=2, group=2))


def test_triton_refuses_float64(triton_op):
    with pytest.raises(TypeError, match="float64"):
        triton_op.run(triton_op.example(torch.float64))


@pytest.mark.parametrize("gate_type", [torch.float16, torch.float32, torch.float64], ids=str)
def test_gates_may_have_any_float_type(op, gate_type):
    example = op.example(torch.bfloat16, length=60)
    free = example.gates + example.states
    example = example.replace(**{n: example.arguments[n].to(gate_type) for n in free})
    results = op.run(example)
    require(measure(results, op.reference, example))
    assert results["output0"].dtype == torch.bfloat16
    assert all(results[f"d{name}"].dtype == gate_type for name in free)


def test_mixed_operands_are_promoted(op, same_bits):
    wide = op.example(torch.float32, length=60)
    if len(wide.floats) == 1:
        pytest.skip("it has one operand")
    narrow = wide.arguments[wide.value].bfloat16()
    mixed, expected = (op.run(wide.replace(**{wide.value: x})) for x in (narrow, narrow.float()))
    for name in ("output0", f"d{wide.value}"):
        same_bits(mixed[name], expected[name].bfloat16())


def test_autocast_casts_operands_and_leaves_gates(op, same_bits):
    wide = op.example(torch.float32, length=60)
    expected = op.run(wide.replace(**{n: x.bfloat16() for n, x in wide.operands.items()}))
    with torch.autocast(op.device, torch.bfloat16):
        results = op.run(wide)
    same_bits(outputs_of(results), outputs_of(expected))
    for name in wide.floats:
        same_bits(results[f"d{name}"], expected[f"d{name}"].float())


@pytest.mark.parametrize("scale", [0.0, -0.2, 1])
def test_a_scale_means_itself(any_op, scale):
    example = any_op.example(length=100)
    if example.scale is None:
        pytest.skip("the op has no scale")
    any_op.check(example.replace(**{example.scale: scale}))


@pytest.mark.gpu
def test_float32_obeys_the_matmul_precision(triton_op):
    example = triton_op.example(length=200)
    if example.value != "v":
        pytest.skip("the op has no matrix product")

    def worst_error(precision):
        torch.set_float32_matmul_precision(precision)
        try:
            results = triton_op.run(example)
        finally:
            torch.set_float32_matmul_precision("highest")
        return max(error.value for error in measure(results, triton_op.reference, example))

    assert 10 * worst_error("highest") < worst_error("high") < 1e-2
