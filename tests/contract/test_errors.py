"""Bad arguments are named, before any launch."""

import os
import subprocess
import sys

import pytest
import torch

import opregistry


def each_tensor_changed(example, change):
    for name, x in example.arguments.items():
        if torch.is_tensor(x):
            yield name, example.replace(**{name: change(x)}).arguments


@pytest.mark.parametrize(
    ("change", "error", "given"),
    [
        (torch.Tensor.tolist, TypeError, "list"),
        (lambda x: x.to(torch.complex64), TypeError, "complex64"),
        (lambda x: x[None], ValueError, r"\[1, "),
    ],
    ids=["list", "type", "rank"],
)
def test_a_bad_tensor(any_op, change, error, given):
    if error is ValueError and "norm" in any_op.name:
        pytest.skip("the op takes any rank")
    for name, arguments in each_tensor_changed(any_op.example(), change):
        with pytest.raises(error, match=rf"^{name} must .* got .*{given}"):
            any_op.call(**arguments)


def test_a_tensor_on_another_device(any_op):
    if len(any_op.example().floats) == 1:
        pytest.skip("the op takes one tensor")
    for _, arguments in each_tensor_changed(any_op.example(), lambda x: x.to("meta")):
        with pytest.raises(ValueError, match=r"must be on .*meta"):
            any_op.call(**arguments)


def test_lengths_that_differ(any_op):
    example = any_op.example()
    if len(example.axes) == 1:
        pytest.skip("the op takes one tensor")
    for name, axes in example.axes.items():
        if "t" in axes:
            short = example.arguments[name].narrow(axes.index("t"), 0, 99)
            with pytest.raises(ValueError, match=r"must have shape .*99"):
                any_op.call(**example.replace(**{name: short}).arguments)


def test_too_large_a_head(any_op):
    if any_op.example().value != "v":
        pytest.skip("the op has no heads")
    with pytest.raises(ValueError, match=r"256.*257"):
        any_op.call(**any_op.example(key=257, value=257).arguments)


@pytest.mark.parametrize(
    ("scale", "error"),
    [("1", TypeError), (torch.tensor(1.0), TypeError), (float("nan"), ValueError)],
    ids=["string", "tensor", "nan"],
)
def test_a_bad_scale(any_op, scale, error):
    example = any_op.example()
    if example.scale is None:
        pytest.skip("the op has no scale")
    with pytest.raises(error, match=f"^{example.scale} must"):
        any_op.call(**example.replace(**{example.scale: scale}).arguments)


def test_an_unknown_backend(torch_op):
    with pytest.raises(ValueError, match=r"backend.*'cuda'"):
        torch_op.function(**torch_op.example().arguments, backend="cuda")


def test_an_unknown_option_is_refused_by_name(any_op):
    with pytest.raises(TypeError, match="dropout_p"):
        any_op.call(**any_op.example().arguments, dropout_p=0.1)


WITH_NO_GPU = """
import pkgutil, sys, pytest, torch, opregistry
from ops_common.testing import Sizes, make_example
for name in opregistry.names():
    factory = pkgutil.resolve_name(opregistry.spec(name).example)
    arguments = make_example(factory, Sizes(), torch.float32, "cpu").arguments
    with pytest.raises(ValueError, match=sys.argv[1]):
        opregistry.get(name)(**arguments, backend="triton")
    opregistry.get(name)(**arguments)
    print(name)
"""


@pytest.mark.parametrize(
    ("prelude", "message"),
    [("", "TRITON_INTERPRET=1"), ("import sys; sys.modules['triton'] = None", "triton package")],
    ids=["no_gpu", "no_triton"],
)
def test_auto_works_and_triton_says_what_it_lacks(prelude, message):
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", prelude + WITH_NO_GPU, message]
    output = subprocess.check_output(command, env=environment, text=True)
    assert output.split() == opregistry.names()
