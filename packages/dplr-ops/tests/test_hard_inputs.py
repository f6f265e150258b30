"""Inputs on which chunked DPLR kernels are known to go wrong."""

import pytest
import torch

from ops_common.testing._accuracy import measure, require


def with_decay(example, value):
    return example.replace(gk=torch.full_like(example.arguments["gk"], value))


@pytest.mark.parametrize("decay", [0.0, -1.24, -1.5, -20.0, -27.7])
def test_constant_decay(rule, decay):
    """−1.24 is the strongest that a mild chunk has. dgk is measured against itself throughout."""
    rule.check(with_decay(rule.example(length=128), decay))


@pytest.mark.parametrize("length", [1, 5, 70])
@pytest.mark.parametrize("decay", [-8.0, -12.0])
def test_strong_decay_in_a_short_chunk(rule, length, decay):
    """Its total would be small enough to centre, but dgk would then be lost in rounding."""
    rule.check(with_decay(rule.example(length=length), decay))


@pytest.mark.parametrize("decay", [-100.0, -1e30, -torch.inf])
def test_one_token_wipes_the_state(rule, decay):
    example = with_decay(rule.example(length=70, heads=4), -0.02)
    example.arguments["gk"][0, [0, 15, 16, 63], [0, 1, 2, 3]] = decay
    rule.check(example)


@pytest.mark.parametrize("decay", ["loglog", "logit"])
def test_huge_arguments_of_the_other_forms(rwkv7, decay):
    example = rwkv7.example(length=70).replace(decay=decay)
    w = example.arguments["w"]
    w[:, 5::9, :, ::3], w[:, 7::9, :, 1::3] = 200, -200
    w[:, 6::18, :, ::3], w[:, 8::18, :, 1::3] = torch.inf, -torch.inf
    rwkv7.check(example)


def test_weak_decay_after_strong_keeps_float32s_digits(rule):
    example = with_decay(rule.example(torch.float32, length=32), -0.01)
    example.arguments["gk"][:, 2:12] -= 90
    assert max(error.value for error in measure(rule.run(example), rule.reference, example)) < 5e-6


@pytest.mark.parametrize(
    ("cosine", "decay", "size"),
    [(0.9, -1e-3, 64), (0.99, -1e-3, 64), (1, -1e-3, 64), (1, 0, 64), (0.99, -1e-3, 128)],
)
def test_correlated_keys(rule, correlated, cosine, decay, size):
    example = with_decay(rule.example(length=512, key=size), decay)
    k = correlated(example.arguments["k"], cosine)
    example = example.replace(q=k.roll(1, 1), k=k, a=-k, b=0.99 * k)
    results = rule.run(example)
    assert all(x.isfinite().all() for x in results.values())
    for error in measure(results, rule.reference, example)[:2]:
        assert error.value < 3e-2, error


@pytest.mark.parametrize("period", [1, 3])
def test_repeated_tokens(rule, period):
    example = with_decay(rule.example(length=192), -1e-3)
    repeat = torch.arange(192, device=rule.device) % period
    q, v, a = (example.arguments[name][:, repeat] for name in "qva")
    example = example.replace(q=q, k=-a, v=v, a=a, b=-0.99 * a)
    for error in measure(rule.run(example), rule.reference, example)[:2]:
        assert error.value < 3e-2, error


def test_identical_keys_in_float32(rule, correlated):
    example = with_decay(rule.example(torch.float32, length=96), -1e-3)
    k = correlated(example.arguments["k"], 1)
    rule.check(example.replace(k=k, a=-k, b=0.99 * k))


def test_rows_of_zeros(rule):
    example = rule.example(length=70)
    for name in "qkab":
        example.arguments[name][:, 20:50] = 0
    rule.check(example)


def test_a_and_b_may_share_their_size_out_unevenly(rule):
    """Their products, and the inverse's entries, are then far beyond float16."""
    example = with_decay(rule.example(length=100), -0.02)
    size = torch.logspace(-4, 4, 100, device=rule.device)[:, None, None]
    a, b = example.arguments["a"] * size, example.arguments["b"] / size
    rule.check(example.replace(a=a.bfloat16(), b=b.bfloat16()))


def test_a_growing_state_stays_finite_while_the_answer_is(rule):
    """No sign is mixed. With mixed signs, one rounding of a and b can move the answer by half."""
    example = with_decay(rule.example(length=30), -0.02)
    example = example.replace(**{n: x.abs() for n, x in example.floats.items() if n != "gk"})
    q, k = example.arguments["q"], example.arguments["k"]
    example = example.replace(a=q.flip(1) / 2, b=k.flip(1) / 2)
    results = rule.run(example)
    assert results["output0"].abs().max() > 1e21, "its square must pass float32's range"
    assert all(x.isfinite().all() for x in results.values())
    require(measure(results, rule.reference, example)[:2])


def test_a_saturated_logit_keeps_its_gradient(rwkv7):
    example = rwkv7.example(torch.float32, length=20).replace(decay="logit")
    rwkv7.check(example.replace(w=example.arguments["w"] / 10 + 17))


@pytest.mark.parametrize("decay", [-0.1, -0.15, -0.2, -0.3])
def test_what_is_left_of_a_decayed_state(rule, decay):
    """Terms below float16's range leave the inverse, so the first state is a measure too."""
    example = with_decay(rule.example(length=64, key=64), decay)
    example = example.replace(v=0 * example.arguments["v"])
    wide = {name: x.double().cpu() for name, x in example.floats.items()}
    _, expected = rule.reference(**example.arguments | wide)
    error = rule.call(**example.arguments)[1].cpu() - expected
    assert error.norm() < 6e-3 * expected.norm() + 1e-8 * wide["initial_state"].norm()
