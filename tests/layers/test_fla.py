"""fla's own layers under `patch_fla`, and our layers beside them with the same weights.

With no GPU, fla's Triton kernels cannot run, so a layer that works at all has used our ops.
"""

import functools
import importlib
from unittest import mock

import pytest
import torch

import dplr_ops
import wy_ops
from ops_common.testing._accuracy import assert_alike, relative_error

pytestmark = [
    pytest.mark.transformers,
    pytest.mark.filterwarnings("ignore:Triton is not supported", "ignore:According to Bo"),
]


def fla(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"fla.{module}"), name)


def shifted(x, cu_seqlens=None, cache=None, output_cache=False):
    before = torch.zeros_like(x[:, :1]) if cache is None else cache[:, None]
    return torch.cat([before, x[:, :-1]], 1) - x, x[:, -1]


@pytest.fixture
def fla_rwkv7(device, monkeypatch):
    """On the CPU, its elementwise kernels are replaced by its own references."""
    for name, stand_in in {
        "token_shift": shifted,
        "fused_addcmul_rwkv7": fla("ops.rwkv7.fused_addcmul.torch_addcmul_rwkv7"),
        "fused_k_rwkv7": fla("ops.rwkv7.fused_k_update.k_update_ref"),
        "gate_output_correction": fla(
            "ops.rwkv7.gate_output_correction.gate_output_correction_ref"
        ),
    }.items():
        if device == "cpu":
            monkeypatch.setattr(f"fla.layers.rwkv7.{name}", stand_in)

    def make(index):
        layer = fla("layers.RWKV7Attention")
        return layer(hidden_size=32, head_dim=16, layer_idx=index, num_hidden_layers=3).to(device)

    return make


def first_result(layer):
    return lambda x, **keywords: layer(x, **keywords)[0]


@pytest.mark.parametrize("index", [0, 2])
def test_rwkv7_has_flas_weights_and_results(fla_rwkv7, make, rows, train, backend, index):
    ours, theirs = make("rwkv7", layer_idx=index, backend=backend), fla_rwkv7(index)
    theirs.load_state_dict(ours.state_dict())
    keywords = {"v_first": rows(2, 30).flip(2)} if index else {}
    with dplr_ops.patch_fla("torch"):
        expected = train(theirs, rows(2, 30), first_result(theirs), **keywords)
    assert_alike(train(ours, rows(2, 30), **keywords), expected)


def test_rwkv7_starts_as_flas_does(fla_rwkv7, device):
    ours = dplr_ops.nn.RWKV7(32, head_dim=16, layer_idx=1, num_hidden_layers=3, device=device)
    for name, x in fla_rwkv7(1).named_parameters():
        drawn = name.endswith(("proj.weight", "lora.2.weight"))
        measure = torch.linalg.svdvals if drawn else torch.clone
        torch.testing.assert_close(measure(ours.get_parameter(name)), measure(x), msg=name)


@pytest.fixture
def fla_gated(make, device):
    """With the weights of our layer, which comes second."""
    ours, layer = make("gated"), fla("layers.GatedDeltaNet")
    theirs = layer(32, 1, 16, 1, 2, layer_idx=0, norm_eps=1e-6).to(device)
    names = {"a_proj": "in_proj_a", "b_proj": "in_proj_b", "g_proj": "in_proj_z"}
    names |= {"o_proj": "out_proj", "o_norm": "norm"}
    weights = {f"{name}.weight": getattr(ours, own).weight for name, own in names.items()}
    for kind, joined in (("proj", ours.in_proj_qkv), ("conv1d", ours.conv1d)):
        parts = zip("qkv", joined.weight.split([16, 16, 32]), strict=True)
        weights |= {f"{name}_{kind}.weight": part for name, part in parts}
    theirs.load_state_dict(weights | {"A_log": ours.A_log, "dt_bias": ours.dt_bias})
    return theirs, ours


@pytest.mark.parametrize("packed", [False, True])
def test_flas_gated_layer_trains_on_our_ops(fla_gated, rows, train, backend, device, packed):
    theirs, ours = fla_gated
    keywords = {"cu_seqlens": torch.tensor([0, 9, 30], device=device)} if packed else {}
    with wy_ops.patch_fla(backend):
        results = train(theirs, rows(1, 30), first_result(theirs), **keywords)
    expected = train(ours, rows(1, 30), **keywords)
    shared = "y", "dx", "A_log", "dt_bias"
    assert_alike(
        {name: results[name] for name in shared}, {name: expected[name] for name in shared}
    )


@pytest.mark.parametrize("name", ["gated", "rwkv7"])
@torch.no_grad()
def test_flas_layers_decode_on_our_ops(fla_gated, fla_rwkv7, make, rows, name):
    theirs, ours = fla_gated if name == "gated" else (fla_rwkv7(0), make(name))
    if name == "rwkv7":
        theirs.load_state_dict(ours.state_dict())
    x, cache = rows(2, 73), fla("models.cache_utils.Cache")()
    call = functools.partial(first_result(theirs.eval()), past_key_values=cache, use_cache=True)
    with (wy_ops if name == "gated" else dplr_ops).patch_fla():
        y = torch.cat([call(part) for part in x.split([70, 1, 2], 1)], 1)
    assert relative_error(y, ours(x)) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gated", "rwkv7"])
def test_the_patch_changes_only_flas_rounding(fla_gated, fla_rwkv7, make, rows, train, name):
    layer = fla_gated[0] if name == "gated" else fla_rwkv7(0)
    if name == "rwkv7":
        layer.load_state_dict(make(name).state_dict())
    run = functools.partial(
        train, layer.bfloat16(), rows(2, 200, torch.bfloat16), first_result(layer)
    )
    with (wy_ops if name == "gated" else dplr_ops).patch_fla():
        results = run()
    for key, expected in run().items():
        assert relative_error(results[key], expected) < 5e-2, key


@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_flas_kda_layer_trains_and_decodes_on_our_ops(make, rows, train, device, lower_bound):
    ours = make("kda", lower_bound=lower_bound)
    theirs = fla("layers.KimiDeltaAttention")(32, 1, 16, 2, lower_bound=lower_bound, layer_idx=0)
    own = {name.removeprefix("forget_gate."): x for name, x in ours.state_dict().items()}
    for name in "fg":
        own |= {
            f"{name}_proj.{i}.weight": own.pop(f"{name}_{x}_proj.weight")
            for i, x in enumerate("ab")
        }
    own |= {
        f"{x}_conv1d.weight": y
        for x, y in zip("qkv", own.pop("conv1d.weight").chunk(3), strict=True)
    }
    own |= {"A_log": own["A_log"].flatten(), "g_proj.1.bias": torch.zeros(32)}
    theirs.to(device).load_state_dict(own)
    x, cache = rows(2, 73), fla("models.cache_utils.Cache")()
    call = functools.partial(first_result(theirs.eval()), past_key_values=cache, use_cache=True)
    with dplr_ops.patch_fla():
        results = train(theirs, x, first_result(theirs))
        with torch.no_grad():
            decoded = torch.cat([call(part) for part in x.split([70, 1, 2], 1)], 1)
    expected = train(ours, x)
    assert_alike(
        {"y": results["y"], "dx": results["dx"], "decoded": decoded},
        {"y": expected["y"], "dx": expected["dx"], "decoded": expected["y"]},
    )


def test_flas_defaults_and_positional_order_hold(device):
    q, k, v, a, b = torch.randn(5, 1, 5, 2, 16, device=device) / 4
    g, beta = -torch.rand_like(q), torch.rand_like(q[..., 0])
    with wy_ops.patch_fla(), dplr_ops.patch_fla():
        step = fla("ops.rwkv7.fused_recurrent_rwkv7")(q, g, k, v, a, b)
        chunk = fla("ops.gated_delta_rule.chunk_gated_delta_rule")
        gated = chunk(q, k, v, g[..., 0], beta, None, None, True, True, True, True, True, other=1)
    torch.testing.assert_close(step, dplr_ops.fused_recurrent_rwkv7(q, g, k, v, a, b, scale=0.25))
    options = dict.fromkeys(
        ["use_beta_sigmoid_in_kernel", "allow_neg_eigval", "state_v_first"], True
    )
    expected = wy_ops.chunk_gated_delta_rule(
        q, k, v, g[..., 0], beta, None, None, True, True, **options
    )
    torch.testing.assert_close(gated, expected)


def test_autocast_changes_no_output_type(device):
    x = torch.randn(1, 3, 1, 16, device=device) / 4
    with wy_ops.patch_fla(), dplr_ops.patch_fla(), torch.autocast(device, torch.bfloat16):
        outputs = [
            fla("ops.gated_delta_rule.fused_recurrent_gated_delta_rule")(x, x, x)[0],
            fla("ops.rwkv7.chunk_rwkv7")(x, -x.abs(), x, x, x, x)[0],
            fla("modules.norm.l2norm.l2norm")(x),
        ]
    assert {y.dtype for y in outputs} == {torch.float32}


def test_options_that_we_lack_stay_with_fla(monkeypatch):
    theirs, x = mock.Mock(return_value=(None, None)), torch.ones(1, 2, 1, 16)
    for path in (
        "gated_delta_rule.fused_recurrent.FusedRecurrentFunction",
        "gated_delta_rule.chunk.ChunkGatedDeltaRuleFunction",
    ):
        monkeypatch.setattr(fla(f"ops.{path}"), "apply", theirs)
    with wy_ops.patch_fla():
        fla("ops.gated_delta_rule.fused_recurrent_gated_delta_rule")(x, x, x, gk=x)
        context = mock.Mock(cu_seqlens=torch.tensor([0, 2]))
        chunk = fla("ops.gated_delta_rule.chunk_gated_delta_rule")
        chunk(x, x, x, x[..., 0], x[..., 0], cp_context=context)
    assert theirs.call_count == 2


@pytest.mark.parametrize("order", [1, -1])
def test_undo_restores_fla_in_either_order(order):
    def snapshot():
        registries = [*fla("backends._operation_registries").values()]
        registries += fla("backends._function_registries").values()
        return [dict(x._backends) for x in registries], fla("modules.norm.l2norm.L2NormFunction")

    for package in (wy_ops, dplr_ops):
        package.patch_fla().undo()  # it imports the modules
    before = snapshot()
    for patch in [wy_ops.patch_fla(), dplr_ops.patch_fla()][::order]:
        assert snapshot() != before
        patch.undo()
    assert snapshot() == before


def test_another_release_is_refused(monkeypatch):
    monkeypatch.setattr("fla.__version__", "0.7.0")
    with pytest.raises(RuntimeError, match=r"needs fla-core 0\.6, got 0\.7"):
        wy_ops.patch_fla()
