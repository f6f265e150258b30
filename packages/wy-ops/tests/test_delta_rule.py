"""The options of `chunk_gated_delta_rule`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ops_common.testing import Example, assert_accurate
from ops_common.testing._accuracy import cotangent, measure, require
from ops_common.testing._op import Op


def unit_keys(example):
    k = torch.nn.functional.normalize(example.arguments["k"], dim=-1)
    return example.replace(k=k, use_qk_l2norm_in_kernel=False)


def fused_gates(example, bias=True):
    g, beta = example.arguments["g"], example.arguments["beta"]
    heads = torch.linspace(-1, 1, g.shape[2], device=g.device)
    arguments = example.replace(
        g=(200 * g + 1).to(beta.dtype),
        beta=beta.logit(),
        A_log=heads - 2,
        dt_bias=-heads - 1 if bias else None,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
    ).arguments
    return Example(arguments, gates=("g", "beta", "A_log", "dt_bias"), states=example.states)


def values_first(example):
    return example.replace(initial_state=example.arguments["initial_state"].mT, state_v_first=True)


def test_two_tokens_by_hand(rule):
    def tokens(*rows):
        return torch.tensor(rows, dtype=torch.float32, device=rule.device)[None, :, None]

    q, k, v = tokens([1, 0], [1, 1]), tokens([1, 0], [0.6, 0.8]), tokens([4], [3])
    o, state = rule.call(q, k, v, tokens(1, 0.5).log(), tokens(0.5, 1), 2, None, True)
    # S = (2, 0), which halves, recalls 0.6 for the second key, and gains 2.4 of that key.
    torch.testing.assert_close(state.flatten().tolist(), [2.44, 1.92], rtol=1e-5, atol=0)
    torch.testing.assert_close(o.flatten().tolist(), [4.0, 8.72], rtol=1e-5, atol=0)


@pytest.mark.parametrize("absent", [("g",), ("beta", "initial_state")], ids=str)
def test_optional_tensors(rule, absent):
    rule.check(rule.example(length=100).replace(**dict.fromkeys(absent)))


def test_the_defaults_are_the_plain_delta_rule(rule):
    q, k, v = list(unit_keys(rule.example(length=100)).arguments.values())[:3]
    assert rule.call(q, k, v)[1] is None
    rule.check(Example({"q": q, "k": k, "v": v}))


def test_without_the_l2_norm(rule, dtype):
    rule.check(unit_keys(rule.example(dtype, length=100, group=2)))


@pytest.mark.parametrize(("bias", "doubled"), [(True, False), (False, True)])
def test_fused_gates(rule, bias, doubled):
    example = fused_gates(rule.example(length=100, group=3), bias)
    rule.check(example.replace(allow_neg_eigval=doubled))


def test_fused_gates_keep_their_digits_at_the_extremes(rule):
    example = fused_gates(rule.example(torch.float32, length=40, group=4))
    bias = torch.tensor([-30.0, -12.0, -3.0, 100.0], device=rule.device)
    example = example.replace(dt_bias=bias, A_log=-torch.nn.functional.softplus(bias).log() - 3)
    rule.check(example)


def test_fused_gates_ignore_rows_past_the_last_offset(rule):
    example = fused_gates(rule.packed(rule.example(length=90), 0, 0, 70))
    junk = {name: example.arguments[name].clone() for name in ("q", "k", "v", "g", "beta")}
    for x in junk.values():
        x[:, 70:] = torch.nan
    require(measure(rule.run(example.replace(**junk)), rule.reference, example))


def test_the_gates_parameters_are_read_only_on_request(rule):
    example = rule.example(length=20)
    given = example.replace(A_log=torch.ones(1, device=rule.device))
    assert torch.equal(rule.call(**given.arguments)[0], rule.call(**example.arguments)[0])


def test_values_first(rule):
    example = values_first(rule.packed(rule.example(length=80, key=24, value=40), 0, 9, 80))
    assert rule.run(example)["output1"].shape == (2, 1, 40, 24)
    rule.check(example)


def test_two_calls_joined_by_a_state_equal_one(rule):
    example = rule.example(torch.float32, length=90)

    def in_two(initial_state, **arguments):
        outputs = []
        for part in slice(37), slice(37, None):
            rows = {n: x[:, part] for n, x in arguments.items() if torch.is_tensor(x)}
            o, initial_state = rule.call(**arguments | rows, initial_state=initial_state)
            outputs.append(o)
        return torch.cat(outputs, 1), initial_state

    assert_accurate(in_two, rule.reference, example)


def test_an_empty_sequence_keeps_its_state_and_passes_its_gradient(rule):
    example = rule.packed(rule.example(length=70), 0, 0, 64, 64, 70, 70)
    results = rule.run(example)
    assert torch.equal(results["output1"][::2], example.arguments["initial_state"][::2])
    assert torch.equal(results["dinitial_state"][::2], cotangent(1, results["output1"])[::2])


def test_offsets_with_no_sequence(rule):
    example = rule.example(length=5, key=32, value=32).replace(initial_state=None)
    results = rule.run(rule.packed(example, 0))
    assert results["output1"].shape == (0, 1, 32, 32)
    assert not any(x.any() for x in results.values())


@pytest.mark.parametrize("output", [0, 1])
def test_one_output_alone_may_be_used(rule, output):
    example = rule.example(length=70)
    results = rule.run(example, incoming=lambda i, x: cotangent(i, x) * (i == output))
    v = example.arguments["v"].clone().requires_grad_()
    used = rule.call(**example.replace(v=v).arguments)[output]
    used.backward(cotangent(output, used))
    assert torch.equal(v.grad, results["dv"])


def test_the_owner_may_overwrite_the_state_and_offsets_before_the_backward(rule):
    example = rule.packed(rule.example(length=70), 0, 30, 70)
    expected = rule.run(example)
    leaves = {name: example.arguments[name].clone().requires_grad_() for name in "qk"}
    o, final = rule.call(**example.replace(**leaves).arguments)
    example.arguments["initial_state"].copy_(final.detach())
    example.arguments["cu_seqlens"][1] = 5
    torch.autograd.backward([o, final], [cotangent(0, o), cotangent(1, final)])
    for name, x in leaves.items():
        assert torch.equal(x.grad, expected[f"d{name}"])


@given(
    lengths=st.lists(st.integers(0, 80), min_size=1, max_size=3).filter(any),
    spare=st.integers(0, 3),
    group=st.integers(1, 2),
    sizes=st.sampled_from([(32, 32), (24, 60)]),
    decay=st.sampled_from([0, 1, 30]),
    strength=st.sampled_from([0.003, 1, 2]),
    seed=st.integers(0, 99),
)
def test_any_packing_and_gates(rule, lengths, spare, group, sizes, decay, strength, seed):
    key, value = sizes
    example = rule.example(
        seed=seed, length=sum(lengths) + spare, group=group, key=key, value=value
    )
    g, beta = example.arguments["g"], example.arguments["beta"]
    example = example.replace(g=g * decay, beta=beta * strength)
    rule.check(rule.packed(example, 0, *torch.tensor(lengths).cumsum(0).tolist()))


@pytest.mark.parametrize("name", ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"])
@pytest.mark.parametrize(("key", "value"), [(256, 512), (128, 300)])
def test_values_of_up_to_512(backend, device, name, key, value):
    """Keys of 256 with values of 512 are the default of fla's layer."""
    op = Op(name, backend, device, torch.bfloat16)
    op.check(op.example(length=36 if name.startswith("chunk") else 5, key=key, value=value))


@pytest.mark.parametrize("name", ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"])
def test_fused_gates_beyond_float32s_range(backend, device, name):
    """Each head has one extreme. In the last, e^A_log overflows but the log decay is mild."""
    op = Op(name, backend, device, torch.float32)
    example = fused_gates(op.example(length=20, group=7))
    g, beta, A_log, dt_bias = (example.arguments[name] for name in example.gates)
    g[0, 3, 0], g[0, 9, 0], g[0, 12, 0] = torch.inf, -torch.inf, 3e38
    beta[0, 4, 1], beta[0, 8, 1] = torch.inf, -torch.inf
    A_log[2], A_log[3], A_log[4], dt_bias[5] = 100, torch.inf, -torch.inf, torch.inf
    A_log[6], dt_bias[6] = 100, -100
    op.check(example)
