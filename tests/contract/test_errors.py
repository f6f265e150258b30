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
def test_a_bad_tensor(op, change, error, given):
    for name, arguments in each_tensor_changed(op.example(), change):
        with pytest.raises(error, match=rf"^{name} must .* got .*{given}"):
            op.call(**arguments)


def test_a_tensor_on_another_device(op):
    for _, arguments in each_tensor_changed(op.example(), lambda x: x.to("meta")):
        with pytest.raises(ValueError, match=r"must be on .*meta"):
            op.call(**arguments)


def test_lengths_that_differ(op):
    example = op.example()
    for name, axes in example.axes.items():
        if "t" in axes:
            short = example.arguments[name].narrow(axes.index("t"), 0, 99)
            with pytest.raises(ValueError, match=r"must have shape .*99"):
                op.call(**example.replace(**{name: short}).arguments)


def test_too_large_a_head(op):
    with pytest.raises(ValueError, match=r"256.*257"):
        op.call(**op.example(key=257, value=257).arguments)


@pytest.mark.parametrize(
    ("scale", "error"),
    [("1", TypeError), (torch.tensor(1.0), TypeError), (float("nan"), ValueError)],
    ids=["string", "tensor", "nan"],
)
def test_a_bad_scale(op, scale, error):
    example = op.example()
    if example.scale is None:
        pytest.skip("the op has no scale")
    with pytest.raises(error, match=f"^{example.scale} must"):
        op.call(**example.replace(**{example.scale: scale}).arguments)


def test_an_unknown_backend(torch_op):
    with pytest.raises(ValueError, match=r"backend.*'cuda'"):
        torch_op.function(**torch_op.example().arguments, backend="cuda")


def test_an_unknown_option_is_refused_by_name(op):
    with pytest.raises(TypeError, match="dropout_p"):
        op.call(**op.example().arguments, dropout_p=0.1)


WITH_NO_GPU = """
import pkgutil, sys, pytest, torch, opregistry
from ops_common.testing import Sizes, make_example
for name in opregistry.names():
    factory = pkgutil.resolve_name(opregistry.spec(name).example)
    arguments = make_example(factory, Sizes(), torch.float32, "cpu").arguments
    opregistry.get(name)(**arguments)
    with pytest.raises(ValueError, match=sys.argv[1]):
        opregistry.get(name)(**arguments, backend="triton")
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
