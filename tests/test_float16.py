"""In float16 the ops are accurate whenever the results fit, whatever lies between."""

import pytest
import torch

from ops_common.testing._accuracy import cotangent, measure, require
from ops_common.testing._op import Op

GATED, DPLR = "chunk_gated_delta_rule", "chunk_dplr_delta_rule"


@pytest.fixture(params=[GATED, DPLR])
def op(request, backend, device):
    return Op(request.param, backend, device, torch.float16)


def check(op, example, factors=(1, 1), among=None):
    """The incoming gradients are multiplied by `factors`. Every result must fit its type."""

    def scaled(function):
        def call(**arguments):
            results = function(**arguments)
            for x, factor in zip(results, factors, strict=True):
                x.register_hook(lambda grad, factor=factor: grad * factor)
            return results

        return call

    results = op.run(example, incoming=lambda i, x: cotangent(i, x) * factors[i])
    errors = measure(results, scaled(op.reference), example)
    require([error for error in errors if among is None or error.name in among])


def times(example, **factors):
    return example.replace(**{name: example.arguments[name] * x for name, x in factors.items()})


def gate_of(example):
    """In float32, which its gradient needs."""
    name = example.gates[0]
    wide = example.replace(**{n: example.arguments[n].float() for n in example.gates})
    return wide, wide.arguments[name]


def test_one_large_entry_of_the_state(op):
    example, _ = gate_of(op.example(length=5, key=64, value=64))
    example.arguments["initial_state"][0, 0, 3, 7] = 1e5
    check(op, example, (2**-5, 2**-5))


@pytest.mark.parametrize("key", [64, 128])
@pytest.mark.usefixtures("short_segments")
def test_a_large_state_under_a_small_scale(op, key):
    """The sequence is long enough to be cut."""
    example, _ = gate_of(op.example(length=135, key=key))
    check(op, times(example, initial_state=1e6, v=1e3).replace(scale=1e-5), (2**6, 2**-12))


@pytest.mark.parametrize(("size", "decay"), [(1e8, -18.0), (1e18, -torch.inf)])
def test_a_huge_state_that_the_first_gate_all_but_wipes(op, size, decay):
    """What the rest of the chunk adds is of size 1, and must keep its digits."""
    example, g = gate_of(op.example(length=70))
    g[:, 0] = decay
    if op.name == DPLR:
        example.arguments["a"][:, 0] = 0
    check(op, times(example, initial_state=size), among=("output0", "output1", "dq", "dk", "dv"))


def test_a_state_that_grows(op):
    """The inverse and the updates grow with it."""
    example, _ = gate_of(op.example(length=20))
    if op.name == GATED:
        example = example.replace(use_qk_l2norm_in_kernel=False)
    else:
        example = example.replace(**{n: x.abs() for n, x in example.operands.items()})
        example = example.replace(a=example.arguments["q"] / 4, b=example.arguments["k"] / 4)
    largest = op.call(**example.arguments)[1].abs().max().item()
    assert largest > 1e6
    check(op, example.replace(scale=10 / largest), (1, 0))


def test_large_scores(op):
    """scale q·k is beyond float16, and the values are small."""
    example, _ = gate_of(op.example(length=70))
    example = times(example, v=1e-3, initial_state=1e-3)
    check(op, example.replace(scale=2e5), (2**-12, 1))


def test_a_large_gradient_of_the_final_state(op):
    """Small keys, or a small β, keep the operands' gradients in range."""
    example, _ = gate_of(op.example(length=70))
    small = {"beta": 1e-3} if op.name == GATED else {"k": 1e-3, "v": 1e-3, "a": 1e-2, "b": 1e-2}
    check(op, times(example, initial_state=1e-3, **small), (1, 2**17))


def test_large_gradients_of_the_output(op):
    """Their products with the values are beyond float16."""
    example, _ = gate_of(op.example(length=70))
    check(op, times(example, v=100).replace(scale=1e-4), (2**13, 1))


def test_wy_prepare_with_long_keys_and_large_gradients(backend, device):
    op = Op("wy_prepare", backend, device, torch.float16)
    example, _ = gate_of(op.example(length=70))
    check(op, times(example, k=1e3, beta=1e-6, v=1e3), (2**10, 2**10))
    check(op, times(example, k=1e-2, v=100), (1, 2**10))


@pytest.mark.parametrize("name", ["eva_attention", "eva_agg"])
def test_eva_with_large_gradients_of_the_scores(backend, device, name):
    """dO·v is beyond float16, and a small scale brings dq and dk back."""
    op = Op(name, backend, device, torch.float16)
    example = op.example(length=100, key=64, value=64)
    wide = {n: example.arguments[n].float() for n in example.gates}
    example = times(example, v=100).replace(**wide, **{example.scale: 1e-3})
    results = op.run(example, incoming=lambda i, x: cotangent(i, x) * 1024)
    results = {n: x.double() / 1024 if n[0] == "d" else x for n, x in results.items()}
    require(measure(results, op.reference, example))
