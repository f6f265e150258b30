"""What is particular to each layer, and the names and shapes that checkpoints rely on."""

import pytest
import torch

import dplr_ops
import eva_ops
import wy_ops
from ops_common.testing._accuracy import assert_alike, relative_error
from ops_common.testing._offline import CARDS, compiling_for, defects


def low_rank(name, rank, bias=True):
    shapes = {f"{name}_lora.lora.0.weight": (rank, 256), f"{name}_lora.lora.2.weight": (256, rank)}
    return shapes | ({f"{name}_lora.lora.2.bias": (256,)} if bias else {})


# Format 1 of each `state_dict`, at a width of 256 with the default sizes. Users have stored these.
FORMATS = {
    "gated": {
        "in_proj_qkv.weight": (768, 256),
        **dict.fromkeys(["in_proj_z.weight", "out_proj.weight"], (256, 256)),
        **dict.fromkeys(["in_proj_a.weight", "in_proj_b.weight"], (2, 256)),
        **dict.fromkeys(["A_log", "dt_bias"], (2,)),
        "conv1d.weight": (768, 1, 4),
        "norm.weight": (128,),
    },
    "rwkv7": {
        **{f"x_{name}": (1, 1, 256) for name in "rwkvag"},
        **{f"{name}_proj.weight": (256, 256) for name in "rkvo"},
        **dict.fromkeys(["k_k", "k_a", "g_norm.weight", "g_norm.bias"], (256,)),
        "r_k": (4, 64),
        **low_rank("w", 32) | low_rank("a", 32) | low_rank("v", 32) | low_rank("g", 64, bias=False),
    },
    "kda": {
        **{f"{name}_proj.weight": (256, 256) for name in "qkvo"},
        **dict.fromkeys(["forget_gate.f_a_proj.weight", "g_a_proj.weight"], (128, 256)),
        **dict.fromkeys(["forget_gate.f_b_proj.weight", "g_b_proj.weight"], (256, 128)),
        "forget_gate.A_log": (1, 1, 2, 1),
        "forget_gate.dt_bias": (256,),
        "b_proj.weight": (2, 256),
        "conv1d.weight": (768, 1, 4),
        "o_norm.weight": (128,),
    },
    "eva": {
        **{f"{name}_proj.weight": (256, 256) for name in "qkvo"},
        **dict.fromkeys(["adaptive_mu_k", "adaptive_phi"], (1, 2, 1, 1, 128)),
    },
}
DEFAULTS = {
    "gated": lambda **where: wy_ops.nn.GatedDeltaNet(256, **where),
    "rwkv7": lambda **where: dplr_ops.nn.RWKV7(256, layer_idx=1, **where),
    "kda": lambda **where: dplr_ops.nn.KimiDeltaAttention(256, **where),
    "eva": lambda **where: eva_ops.nn.EvaAttention(256, **where),
}


def test_the_stored_format(name):
    layer = DEFAULTS[name](device="meta", dtype=torch.bfloat16).to_empty(device="cpu")
    assert {key: x.shape for key, x in layer.state_dict().items()} == FORMATS[name]
    assert not list(layer.buffers())
    for module in list(layer.modules())[::-1]:
        getattr(module, "reset_parameters", lambda: None)()
    assert all(x.isfinite().all() and x.dtype == torch.bfloat16 for x in layer.parameters())


def test_rwkv7_passes_on_the_first_layers_values(make, rows, device):
    first, later, x = make("rwkv7"), make("rwkv7", layer_idx=1), rows(2, 9)
    mask = torch.arange(9, device=device) >= torch.tensor([[3], [0]], device=device)

    def both(x, **keywords):
        y, v_first = first(x, **keywords, return_v_first=True)
        y, passed = later(y, **keywords, v_first=v_first, return_v_first=True)
        assert passed is v_first
        return y

    torch.testing.assert_close(both(x, attention_mask=mask)[:1, 3:], both(x[:1, 3:]))
    for layer, v_first in ((first, x), (later, None)):
        with pytest.raises(ValueError, match="v_first must be None in the first layer"):
            layer(x, v_first=v_first)


def test_within_a_window_eva_is_causal_attention_with_rotary_positions(make, rows):
    layer, x = make("eva").cpu().double(), rows(1, 8, torch.float64).cpu()
    q, k, v = (
        f(x).unflatten(2, (-1, 16)).transpose(1, 2)
        for f in (layer.q_proj, layer.k_proj, layer.v_proj)
    )
    index = torch.arange(8, dtype=torch.float64)
    turn = (1j * index[:, None] * 1e4 ** (-index / 8)).exp()
    q, k = (torch.view_as_real(torch.complex(*t.chunk(2, 3)) * turn).flatten(3) for t in (q, k))
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(layer(x), layer.o_proj(out.transpose(1, 2).flatten(2)))


@pytest.mark.parametrize(
    "sizes",
    [
        {"head_dim": 24, "head_v_dim": 40},
        {"head_dim": 48, "head_v_dim": 272},
        {"conv_size": 1, "allow_neg_eigval": True},
    ],
    ids=["unaligned", "too_wide_to_fuse_a_step", "options"],
)
def test_gated_layers_of_other_sizes(make, rows, train, backend, sizes):
    layer, exact = make("gated", **sizes, backend=backend), make("gated", **sizes, backend="torch")
    expected = train(exact.double(), rows(2, 12, torch.float64))
    assert_alike(train(layer, rows(2, 12)), expected)
    with torch.no_grad():
        cache = layer.new_cache(2)
        y = torch.cat([layer(part, cache=cache) for part in rows(2, 12).split([11, 1], 1)], 1)
    assert relative_error(y, expected["y"]) < 1e-4


def test_the_fused_layer_keeps_no_convolution_output(make, rows):
    layer, kept = make("gated", backend="triton"), {}

    def keep(x):
        kept[x.untyped_storage().data_ptr()] = x.shape
        return x

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        layer(rows(1, 20))
    assert list(kept.values()).count((1, 20, 64)) == 1  # the projection


@pytest.mark.offline
@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.arch)
def test_a_decode_step_is_two_launches(card):
    layer = wy_ops.nn.GatedDeltaNet(256, num_v_heads=4, backend="triton", dtype=torch.bfloat16)
    with compiling_for(card) as kernels, torch.no_grad():
        layer(torch.zeros(20, 1, 256, dtype=torch.bfloat16), cache=layer.new_cache(20))
    assert [x.name for x in kernels] == ["_convolve", "_fused_recurrent"]
    assert defects(kernels, card) == []


@pytest.mark.offline
def test_fused_training_takes_the_gluon_twins_and_copies_nothing():
    from ops_common._runtime.plans import plans

    layer = wy_ops.nn.GatedDeltaNet(256, num_v_heads=4, backend="triton", dtype=torch.bfloat16)
    with compiling_for(CARDS[2]) as kernels:
        y = layer(torch.zeros(2, 100, 256, dtype=torch.bfloat16))
        y.backward(torch.zeros_like(y))
        assert not any(".copy_(" in plan.source for plan in plans.values())
    heavy = [x for x in kernels if x.name in ("_wy_forward", "_wy_scan", "_wy_backward")]
    assert len({x.name for x in heavy if x.src.fn.is_gluon()}) == 3
    assert [x.name for x in kernels].count("_convolve") == 2
