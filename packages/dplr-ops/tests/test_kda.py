"""KDA's options, and the hard inputs that it does not share with the gated rule."""

import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dplr_ops
from ops_common.testing._accuracy import TOLERANCES, relative_error
from ops_common.testing._op import Op


@pytest.fixture(scope="session")
def kda(backend, device):
    """Its keys are the shortest that work in bfloat16."""
    op = Op("chunk_kda", backend, device, torch.bfloat16)
    op.sizes = {"key": 113, **op.sizes}
    return op


def with_gate(example, lower_bound, **changes):
    """The gate as Kimi-Linear first draws it, and β as logits."""
    g, generator = example.arguments["g"], torch.Generator().manual_seed(2)
    heads, key = g.shape[2:]
    rate, step = (
        torch.rand(size, generator=generator).to(g.device) for size in (heads, heads * key)
    )
    gate = {
        "g": torch.randn(g.shape, generator=generator).to(g),
        "A_log": (1 + 15 * rate).log(),
        "dt_bias": (1e-3 * 100**step).expm1().log(),
    }
    flags = dict.fromkeys(["use_gate_in_kernel", "use_beta_sigmoid_in_kernel"], True)
    example = example.replace(**gate | flags | {"lower_bound": lower_bound} | changes)
    return dataclasses.replace(example, gates=("g", "beta", "A_log", "dt_bias"))


@pytest.mark.parametrize("lower_bound", [None, -5.0, -0.1])
@pytest.mark.parametrize("name", ["chunk_kda", "fused_recurrent_kda"])
def test_both_gates(name, backend, device, dtype, lower_bound):
    op = Op(name, backend, device, dtype)
    example = op.example(length=70, heads=2, group=2, key=op.sizes.get("key", 24))
    op.check(op.packed(with_gate(example, lower_bound, allow_neg_eigval=True), 0, 3, 3, 69))


@pytest.mark.parametrize("absent", [["A_log"], ["dt_bias"], ["A_log", "dt_bias"]], ids=str)
def test_the_bounded_gate_needs_no_parameters(kda, absent):
    kda.check(with_gate(kda.example(length=40), -5.0, **dict.fromkeys(absent)))


@pytest.mark.parametrize("op", [dplr_ops.chunk_kda, dplr_ops.fused_recurrent_kda])
def test_the_parameters_in_the_shapes_that_models_keep(kda, op):
    arguments = with_gate(kda.example(length=3, heads=2, key=16), None).arguments
    shaped = {
        "A_log": arguments["A_log"].view(1, 1, 2, 1),
        "dt_bias": arguments["dt_bias"].view(2, 16),
    }
    found, expected = (op(**arguments | x, backend=kda.backend) for x in (shaped, {}))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_strided_bias(backend, device):
    op = Op("fused_recurrent_kda", backend, device, torch.float32)
    example = with_gate(op.example(length=3, heads=2), None)
    op.check(example.replace(dt_bias=example.arguments["dt_bias"].repeat_interleave(3)[::3]))


@given(
    st.integers(1, 140),
    st.integers(1, 2),
    st.sampled_from([16, 40]),
    st.floats(-8, 5),
    st.booleans(),
)
def test_any_shape_and_decay(kda, length, group, key, strength, v_first):
    example = kda.example(torch.float32, length=length, group=group, key=key, value=24)
    g, state = example.arguments["g"], example.arguments["initial_state"]
    # The first channel keeps a weak decay, so that dg never underflows as a whole.
    g = -(torch.rand(g.shape, generator=torch.Generator().manual_seed(0)).to(g) ** 4)
    g[..., 1:] *= torch.e**strength
    kda.check(
        example.replace(g=g, initial_state=state.mT if v_first else state, state_v_first=v_first)
    )


def test_it_is_the_dplr_rule(kda):
    arguments = kda.example(torch.float32, length=90).arguments
    q, k, v, g, beta, state = (arguments[x] for x in ("q", "k", "v", "g", "beta", "initial_state"))
    k = torch.nn.functional.normalize(k, dim=-1)
    written = beta[..., None] * k
    expected = dplr_ops.chunk_dplr_delta_rule(
        q, written, v, k * g.exp(), -written, g, None, state, True, backend="torch"
    )
    found = kda.call(q, k, v, g, beta, None, state, True)
    assert max(map(relative_error, found, expected)) < TOLERANCES[torch.float32][0]


def test_one_decay_for_all_channels_is_the_gated_rule(kda):
    gated = pytest.importorskip("wy_ops").chunk_gated_delta_rule
    arguments = kda.example(torch.float32, length=70, group=2).arguments
    g = arguments["g"][..., 1:2]
    found = kda.call(**arguments | {"g": g.expand_as(arguments["g"])})
    expected = gated(**arguments | {"g": g[..., 0]}, backend="torch")
    assert max(map(relative_error, found, expected)) < TOLERANCES[torch.float32][0]


@pytest.mark.parametrize("lower_bound", [None, -5.0, -1e4])
def test_extreme_inputs_to_the_gate(kda, lower_bound):
    example = with_gate(kda.example(length=40, group=4), lower_bound)
    g, A_log = example.arguments["g"].clone(), example.arguments["A_log"].clone()
    g[0, 5:9, :, 0] = g.new_tensor([1e30, -1e30, torch.inf, -torch.inf])[:, None]
    A_log[:2] = A_log.new_tensor([200, -20])
    kda.check(example.replace(g=g, A_log=A_log))


@pytest.mark.parametrize(
    ("key", "decay"), [(24, 3e-3), (64, 3e-3), (112, 3e-3), (113, 3e-3), (113, 0), (128, 1e-3)]
)
def test_negative_eigenvalues_with_little_decay(kda, key, decay):
    example = kda.example(length=512, key=key)
    g, beta = example.arguments["g"], example.arguments["beta"]
    kda.check(example.replace(g=g.clamp(min=-0.03) * (decay / 0.03), beta=2 * beta))


@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_later_tokens_change_no_earlier_bit(kda, dtype, lower_bound):
    arguments, others = (
        with_gate(kda.example(dtype, seed, length=96), lower_bound).arguments for seed in range(2)
    )
    others["g"][:, ::5] = 30
    expected = kda.call(**arguments)[0]
    for t in 1, 20, 67:
        names = "q", "k", "v", "g", "beta"
        changed = {n: torch.cat([arguments[n][:, :t], others[n][:, t:]], 1) for n in names}
        found = kda.call(**arguments | changed)[0]
        assert torch.equal(found[:, :t], expected[:, :t])
        assert not torch.equal(found[:, t], expected[:, t])


@pytest.mark.usefixtures("short_segments")
@pytest.mark.parametrize("offsets", [None, (0, 5, 290, 300)], ids=str)
def test_a_split_sequence(kda, offsets):
    example = kda.example(length=300)
    example = example.replace(g=example.arguments["g"] / 8, beta=example.arguments["beta"] / 4)
    kda.check(example if offsets is None else kda.packed(example, *offsets))


def test_a_backward_in_two_halves(device, monkeypatch):
    op = Op("chunk_kda", "triton", device, torch.bfloat16)
    example = with_gate(op.example(batch=2, length=20, group=2), -5.0)
    expected = op.run(example)
    monkeypatch.setattr("ops_common._linear.batch_split.worth_halving", lambda k, v: True)
    monkeypatch.setattr("ops_common._runtime.plans.cache.plans", {})
    torch.testing.assert_close(op.run(example), expected, rtol=0, atol=0)


def test_flas_hints_change_nothing(kda):
    arguments = kda.example(length=20).arguments
    hints = {"safe_gate": True, "chunk_size": 32, "disable_recompute": True, "use_graph": True}
    hints |= {"lower_bound": 0.0, "A_log": torch.zeros(3, 3)}
    torch.testing.assert_close(
        kda.call(**arguments, **hints), kda.call(**arguments), rtol=0, atol=0
    )


@pytest.mark.parametrize("op", [dplr_ops.chunk_kda, dplr_ops.fused_recurrent_kda])
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"g": torch.zeros(1, 4, 1)}, ValueError, "g must"),
        ({"beta": None}, TypeError, "beta must"),
        ({"A_log": None}, ValueError, "A_log must be a tensor"),
        ({"dt_bias": torch.zeros(1)}, ValueError, "dt_bias must"),
        ({"dt_bias": torch.zeros(2, 16)}, ValueError, "dt_bias must"),
        ({"A_log": torch.zeros(32)}, ValueError, "A_log must"),
        ({"lower_bound": 0.0}, ValueError, "lower_bound must be negative"),
        ({"lower_bound": -torch.inf}, ValueError, "lower_bound must be finite"),
        ({"lower_bound": torch.tensor(-5.0)}, TypeError, "lower_bound must be a number"),
        ({"allow_neg_eigval": True}, ValueError, "needs use_beta_sigmoid_in_kernel"),
    ],
)
def test_bad_arguments(op, changes, error, message):
    arguments = Op("chunk_kda", "torch", "cpu", torch.float32).example(length=4).arguments
    with pytest.raises(error, match=message):
        op(**arguments | {"use_gate_in_kernel": True, "A_log": torch.zeros(1)} | changes)
