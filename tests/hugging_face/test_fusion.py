"""The whole linear layer in place of transformers' own, and when it must stand back."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import dplr_ops
import wy_ops
from ops_common.testing._accuracy import assert_alike, differentiate
from wy_ops._integrations import fusion

from .conftest import GATED, assert_same, cache_of, solo, with_gradients

pytestmark = pytest.mark.transformers

LAYERS = ["linear_attention", "full_attention"]


@pytest.fixture
def mix():
    with mock.patch.object(fusion, "mix", wraps=fusion.mix) as spy:
        yield spy


def linear_layer(model):
    return next(x for x in model.modules() if type(x).__name__.endswith("GatedDeltaNet"))


@torch.no_grad()
@pytest.mark.parametrize("name", GATED.tested)
def test_every_family_fuses_a_call_without_a_cache_and_a_step(build, name, tokens, mix):
    model, ids = build(name), tokens(2, 7)
    expected = model(ids).logits
    with wy_ops.patch_transformers():
        assert_same(model(ids, use_cache=False).logits, expected)
        cache = cache_of(model(ids[:, :5]))
        steps = [model(ids[:, t : t + 1], past_key_values=cache).logits for t in (5, 6)]
    assert_same(torch.cat(steps, 1), expected[:, 5:])
    assert [call.args[2] is not None for call in mix.call_args_list] == [False] * 2 + [True] * 4


@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear"])
def test_our_layers_load_the_weights_and_give_the_results(build, name, backend, device):
    options = {"head_dim": 16, "backend": backend, "device": device}
    if name == "qwen3_5":
        theirs = linear_layer(build())
        ours = wy_ops.nn.GatedDeltaNet(32, num_heads=1, num_v_heads=2, head_v_dim=32, **options)
    else:
        theirs = build(name).model.layers[0].self_attn
        ours = dplr_ops.nn.KimiDeltaAttention(32, **options)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 70, 32, generator=torch.Generator().manual_seed(0)).to(device)

    def run(layer):
        def call(x, **parameters):
            return torch.func.functional_call(layer, parameters, x)

        return differentiate(call, {"x": x, **dict(layer.named_parameters())})

    assert_alike(run(ours), run(theirs))


def test_lora(build, packed, mix):
    import peft

    targets = ["in_proj_qkv", "in_proj_z", "in_proj_a", "out_proj"]
    config = peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(build(layer_types=LAYERS), config)
    expected = with_gradients(model, solo(model, packed["input_ids"]))
    with wy_ops.patch_transformers():
        assert_alike(with_gradients(model, model(**packed).logits), expected)
    assert mix.called


class Quantised(torch.nn.Module):
    """Like the libraries' quantised layers, it has no float weight."""

    def __init__(self, linear):
        super().__init__()
        self.register_buffer("codes", (linear.weight * 64).round().to(torch.int8))

    def forward(self, x):
        return x @ (self.codes.T / 64)


@torch.no_grad()
def test_quantised_projections(build, tokens, mix):
    model, ids = build(layer_types=LAYERS), tokens(1, 9)
    for name, module in (layer := linear_layer(model)).named_children():
        if isinstance(module, torch.nn.Linear):
            setattr(layer, name, Quantised(module))
    expected = model(ids).logits
    with wy_ops.patch_transformers():
        assert_same(model(ids, use_cache=False).logits, expected)
    assert mix.called


@pytest.mark.parametrize("wrapped", ["layer", "every_module"])
def test_fsdp2(build, tokens, tmp_path, mix, wrapped):
    from torch.distributed.fsdp import fully_shard

    model, ids = build(layer_types=LAYERS).cpu(), tokens(1, 9).cpu()
    expected = with_gradients(model, model(ids, use_cache=False).logits)
    layer = linear_layer(model := copy.deepcopy(model))
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        mesh = dist.device_mesh.init_device_mesh("cpu", (1,))
        for module in [layer.norm, layer.in_proj_z] if wrapped == "every_module" else []:
            fully_shard(module, mesh=mesh)
        for module in (layer, model):
            fully_shard(module, mesh=mesh)
        with wy_ops.patch_transformers():
            results = with_gradients(model, model(ids, use_cache=False).logits)
        whole = {name: x if name == "logits" else x.full_tensor() for name, x in results.items()}
    finally:
        dist.destroy_process_group()
    assert_alike(whole, expected)
    assert mix.called == (wrapped == "layer")


@pytest.mark.parametrize("change", ["hook", "bias", "class_forward", "newer_release"])
@torch.no_grad()
def test_it_skips_nobodys_code(build, tokens, mix, monkeypatch, change):
    model, ids = build(layer_types=LAYERS), tokens(1, 9)
    layer = linear_layer(model)
    if change == "hook":
        layer.norm.register_forward_hook(lambda module, args, y: 2 * y)
    elif change == "bias":
        layer.conv1d.bias = torch.nn.Parameter(layer.conv1d.weight[:, 0, 0].clone())
    elif change == "class_forward":
        stock = type(layer).forward
        monkeypatch.setattr(
            type(layer),
            "forward",
            lambda self, hidden_states, **rest: 2 * stock(self, hidden_states, **rest),
        )
    else:
        monkeypatch.setattr("transformers.__version__", "5.170.0")
        monkeypatch.setattr(
            "ops_common._integrations.transformers._checked", lambda _, found, __: found
        )
    expected = model(ids).logits
    with wy_ops.patch_transformers():
        assert_same(model(ids, use_cache=False).logits, expected)
    assert not mix.called


@pytest.mark.parametrize("change", ["norm", "convolution", "global_hook"])
@torch.no_grad()
def test_nor_code_that_comes_after_the_patch(build, installed, tokens, change):
    model, ids = build(layer_types=LAYERS), tokens(1, 9)
    norm = type(linear_layer(model).norm)
    with wy_ops.patch_transformers(), contextlib.ExitStack() as stack:
        if change == "global_hook":
            register = torch.nn.modules.module.register_module_forward_hook
            stack.enter_context(register(lambda x, _, y: 2 * y if type(x) is norm else y))
        else:
            module = installed["qwen3_5"].module
            owner, name = (norm, "forward") if change == "norm" else (module, "causal_conv1d_fn")
            inner = getattr(owner, name)
            stack.enter_context(mock.patch.object(owner, name, lambda *a, **k: 2 * inner(*a, **k)))
        assert_same(model(ids, use_cache=False).logits, model(ids, use_cache=True).logits)


@torch.no_grad()
def test_a_cache_whose_rows_share_memory_raises_as_in_stock(build, tokens):
    model = build(layer_types=LAYERS)
    with wy_ops.patch_transformers("triton"):
        cache = cache_of(model(tokens(2, 3)))
        states = cache.layers[0].conv_states
        states[0] = states[0][:1].expand_as(states[0])
        with pytest.raises(RuntimeError, match="single memory location"):
            model(tokens(2, 1), past_key_values=cache)


def test_too_large_a_head_is_named(build, tokens):
    model = build(layer_types=LAYERS, linear_key_head_dim=512)
    with wy_ops.patch_transformers("triton"), pytest.raises(ValueError, match=r"256, got 512"):
        model(tokens(1, 3), use_cache=False)
