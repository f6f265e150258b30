"""Against fla-core 0.6.0, rwkv-ops' native op, and the way that RWKV-LM's trainer calls."""

import functools
import importlib
import inspect
from unittest import mock

import pytest
import torch

import dplr_ops
from dplr_ops import compat
from ops_common.testing._accuracy import assert_alike, differentiate

pytestmark = pytest.mark.filterwarnings(
    "ignore:Triton is not supported on current platform", "ignore:`torch.jit"
)


def fla(module, name):
    return getattr(importlib.import_module(f"fla.ops.{module}"), name)


@pytest.mark.parametrize("name", ["dplr_recurrence", "dplr_chunkwise"])
def test_flas_references(rule, name):
    naive = fla("generalized_delta_rule.dplr.naive", name)

    def theirs(initial_state, output_final_state, **rows):
        o, final = naive(*(x.transpose(1, 2) for x in rows.values()), initial_state)
        return o.transpose(1, 2), final

    arguments = rule.example(torch.float32, length=64, heads=2, value=24).arguments
    if name == "dplr_recurrence":
        assert_alike(differentiate(rule.call, arguments), differentiate(theirs, arguments))
    else:  # it writes in place, and has no gradients
        torch.testing.assert_close(rule.call(**arguments), theirs(**arguments), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("generalized_delta_rule.dplr", "chunk_dplr_delta_rule"),
        ("rwkv7", "chunk_rwkv7"),
        ("generalized_delta_rule.dplr", "fused_recurrent_dplr_delta_rule"),
        ("rwkv7", "fused_recurrent_rwkv7"),
    ],
)
def test_flas_parameters_are_ours_too(module, name):
    theirs, ours = (
        {n: x.default for n, x in inspect.signature(f).parameters.items() if n != "kwargs"}
        for f in (fla(module, name), getattr(dplr_ops, name))
    )
    positional = 11 if name == "fused_recurrent_dplr_delta_rule" else 10
    assert list(theirs)[:positional] == list(ours)[:positional]
    if "rwkv7" in name:
        theirs["scale"] = 1.0  # fla's two RWKV-7 ops have different defaults
    assert theirs.items() <= ours.items()


def test_flas_hints_change_nothing(rwkv7):
    example = rwkv7.packed(rwkv7.example(length=40), 0, 9, 40)
    offsets = torch.tensor([0, 9, 40])
    hints = {"safe_gate": True, "chunk_size": 32, "disable_recompute": True, "lower_bound": -0.61}
    hinted = rwkv7.call(**example.arguments, **hints, cu_seqlens_cpu=offsets)
    torch.testing.assert_close(hinted, rwkv7.call(**example.arguments), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("states", "options"),
    [(2, {}), (1, {"head_first": True}), (0, {"output_final_state": False})],
    ids=["a_state_each", "one_state_and_head_first", "no_states"],
)
def test_rwkv_ops_native_op(rwkv7, monkeypatch, states, options):
    """The state is random, so a transposed one would show."""
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    monkeypatch.setenv("KERNEL_TYPE", "native")
    # Given a GPU, the package also imports its own kernels, which fails under Keras 3.16.
    importlib.import_module("keras")
    with mock.patch("torch.cuda.is_available", return_value=False):
        native = importlib.import_module("rwkv_ops.rwkv7_kernel.native_keras_op")
    ours = functools.partial(compat.generalized_delta_rule, backend=rwkv7.backend)
    given = rwkv7.example(torch.float32, batch=2, length=20, heads=2, key=16, value=16).arguments
    rows = [given[n].transpose(1, 2) if "head_first" in options else given[n] for n in "rwkvab"]
    arguments = dict(zip("rwkvab", rows, strict=True), **options)
    arguments["initial_state"] = given["initial_state"][:states] if states else None
    assert torch.is_tensor(ours(**arguments)) == (states == 0)
    expected = differentiate(native.generalized_delta_rule, arguments)
    assert_alike(differentiate(ours, arguments), expected)


@pytest.mark.skipif(not hasattr(torch.jit, "script_method"), reason="torch 2.16 has no TorchScript")
def test_torchscript_calls_rwkv7_clampw(rwkv7):
    class Mixer(torch.jit.ScriptModule):
        def __init__(self):
            super().__init__()
            self.backend = rwkv7.backend

        @torch.jit.script_method
        def forward(self, r, w, k, v, a, b):
            return compat.rwkv7_clampw(r, w, k, v, a, b, backend=self.backend)

    example = rwkv7.example(length=32, heads=2, key=64, value=64)
    example = example.replace(initial_state=None, output_final_state=False)
    mixer = Mixer()

    def scripted(**arguments):
        return mixer(*(arguments[n].flatten(2) for n in "rwkvab")).unflatten(2, (2, 64))

    expected = rwkv7.run(example)
    for _ in range(3):  # TorchScript optimises after its first calls
        results = differentiate(scripted, example.arguments)
        torch.testing.assert_close(results, expected, rtol=0, atol=0)


def test_rwkv7_clampw_compiles_for_any_shape(rwkv7):
    call = functools.partial(compat.rwkv7_clampw, head_size=16, backend=rwkv7.backend)
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, heads in (9, 2), (20, 3):
        given = rwkv7.example(length=length, heads=heads, key=16, value=16).arguments
        rows = {name: given[name].flatten(2) for name in "rwkvab"}
        results = differentiate(compiled, rows)
        torch.testing.assert_close(results, differentiate(call, rows), rtol=0, atol=0)


def test_generalized_delta_rule_rounds_only_to_rs_type(rwkv7):
    r, w, k, v, a, b = (rwkv7.example(length=20).arguments[name] for name in "rwkvab")
    call = functools.partial(compat.generalized_delta_rule, backend=rwkv7.backend)
    narrow, wide = (call(r.float(), w, k, x, a, b)[0] for x in (v, v.float()))
    torch.testing.assert_close(narrow, wide, rtol=0, atol=0)
