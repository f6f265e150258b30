"""The options of `chunk_dplr_delta_rule` and `chunk_rwkv7`."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ops_common.testing import assert_accurate
from ops_common.testing._accuracy import cotangent, measure, require
from ops_common.testing._op import Op


def test_two_tokens_by_hand(rule):
    def tokens(*rows):
        return torch.tensor(rows, dtype=torch.float32, device=rule.device)[None, :, None]

    q, k, v = tokens([1, 0], [1, 1]), tokens([1, 2], [0, 1]), tokens([4], [3])
    a, b, decay = tokens([9, 9], [-1, 0]), tokens([9, 9], [0.25, 1]), tokens([1, 1], [0.5, 0.25])
    o, state = rule.call(q, k, v, a, b, decay.log(), 2, None, True)
    # S = (4, 8). It decays to (2, 2), a recalls −4 from before that, and k adds (0, 3).
    torch.testing.assert_close(state.flatten().tolist(), [1.0, 1.0], rtol=1e-5, atol=0)
    torch.testing.assert_close(o.flatten().tolist(), [8.0, 4.0], rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("decay", "w", "kept"),
    [("log", -2, math.exp(-2)), ("loglog", 0, 1 / math.e), ("logit", 0, 0.738403)],
)
def test_what_each_decay_form_keeps_of_the_state(rwkv7, decay, w, kept):
    one = torch.ones(1, 1, 1, 1, device=rwkv7.device)
    o, final = rwkv7.call(one, w * one, *[0 * one] * 4, initial_state=one, decay=decay)
    assert o.item() == pytest.approx(kept, rel=1e-5)
    assert final is None


@pytest.mark.parametrize("gate_type", [torch.bfloat16, torch.float32], ids=str)
def test_loglog_decay(rwkv7, gate_type):
    """The first chunk is mild, and the second is not."""
    example = rwkv7.example(length=100)
    w = example.arguments["w"].to(gate_type, copy=True)
    w[:, :64] -= 6
    rwkv7.check(example.replace(w=w, decay="loglog"))


def test_rwkv7_is_the_same_rule_with_a_scale_of_one(rule, rwkv7):
    q, k, v, a, b, gk, *_ = rule.example(length=50).arguments.values()
    expected = rule.call(q, k, v, a, b, gk, 1.0)[0]
    assert torch.equal(rwkv7.call(q, gk, k, v, a, b)[0], expected)


def test_values_first(rule):
    example = rule.packed(rule.example(length=80, key=24, value=40), 0, 9, 80)
    example = example.replace(initial_state=example.arguments["initial_state"].mT)
    results = rule.run(example := example.replace(state_v_first=True))
    assert results["output1"].shape == (2, 1, 40, 24)
    require(measure(results, rule.reference, example))


def test_two_calls_joined_by_a_state_equal_one(rule):
    def in_two(initial_state, **arguments):
        outputs = []
        for part in slice(37), slice(37, None):
            rows = {n: x[:, part] for n, x in arguments.items() if torch.is_tensor(x)}
            o, initial_state = rule.call(**arguments | rows, initial_state=initial_state)
            outputs.append(o)
        return torch.cat(outputs, 1), initial_state

    assert_accurate(in_two, rule.reference, rule.example(torch.float32, length=60))


def test_the_owner_may_overwrite_the_state_before_the_backward(rule):
    example = rule.example(length=70)
    expected = rule.run(example)
    leaves = {name: example.arguments[name].clone().requires_grad_() for name in ("a", "gk")}
    o, final = rule.call(**example.replace(**leaves).arguments)
    example.arguments["initial_state"].copy_(final.detach())
    torch.autograd.backward([o, final], [cotangent(0, o), cotangent(1, final)])
    for name, x in leaves.items():
        assert torch.equal(x.grad, expected[f"d{name}"])


def test_a_second_backward_gives_the_same(rule):
    example = rule.example(length=70, key=64)
    gk = example.arguments["gk"].requires_grad_()
    o, _ = rule.call(**example.arguments)
    first, second = (torch.autograd.grad(o, gk, o.detach(), retain_graph=True) for _ in range(2))
    assert torch.equal(*first, *second)


def test_a_wrong_lower_bound_changes_nothing(rule):
    arguments = rule.example(length=50).arguments
    assert torch.equal(rule.call(**arguments, lower_bound=-0.61)[0], rule.call(**arguments)[0])


@given(
    lengths=st.lists(st.integers(0, 70), min_size=1, max_size=2).filter(lambda x: sum(x) > 1),
    spare=st.integers(0, 3),
    sizes=st.sampled_from([(32, 32), (24, 60), (72, 16)]),
    strength=st.sampled_from([0, 0.03, 1.2, 2.5, 20]),
    seed=st.integers(0, 99),
)
def test_any_packing_and_decay(rule, lengths, spare, sizes, strength, seed):
    example = rule.example(seed=seed, length=sum(lengths) + spare, key=sizes[0], value=sizes[1])
    example = example.replace(gk=-strength * example.arguments["q"].flip(1).sigmoid())
    rule.check(rule.packed(example, 0, *torch.tensor(lengths).cumsum(0).tolist()))


@pytest.mark.parametrize("name", ["chunk_dplr_delta_rule", "fused_recurrent_rwkv7"])
@pytest.mark.parametrize(("key", "value"), [(256, 512), (64, 300)])
def test_values_of_up_to_512(backend, device, name, key, value):
    op = Op(name, backend, device, torch.bfloat16)
    op.check(op.example(length=36 if name.startswith("chunk") else 5, key=key, value=value))
