"""Hard inputs for the gated rule alone. Those that it shares with KDA are in the root's tests."""

import pytest
import torch

from ops_common.testing._accuracy import cotangent, measure, require


@pytest.mark.parametrize("period", [1, 2, 3])
def test_repeated_tokens(rule, period):
    example = rule.example(length=192)
    repeat = torch.arange(192, device=rule.device) % period
    rows = {name: example.arguments[name][:, repeat] for name in "qkv"}
    g = example.arguments["g"]
    example = example.replace(**rows, g=torch.zeros_like(g), beta=torch.full_like(g, 0.99))
    for error in measure(rule.run(example), rule.reference, example)[:2]:
        assert error.value < 3e-2, error


@pytest.mark.parametrize(("norm", "value"), [(0, 100), (1e-5, 100), (100, 0.01)])
def test_the_l2_norm_stays_within_float16s_range(rule, norm, value):
    """Here v over the norm of k is beyond that range, or below it."""
    example = rule.example(torch.float16, length=70).replace(initial_state=None)
    q, k, v = (example.arguments[name].clone() for name in "qkv")
    rows = slice(None) if norm > 1 else slice(30, 50)
    q[:, rows] *= norm
    k[:, rows] *= norm
    example = example.replace(q=q, k=k, v=v * value)
    # Gradients of this size keep the true dq and dk in range too.
    factor = 2**-7 if value > 1 else 2**7
    results = rule.run(example, incoming=lambda i, x: cotangent(i, x) * factor)
    results = {n: x.double() / factor if n[0] == "d" else x for n, x in results.items()}
    require(measure(results, rule.reference, example))


def test_negative_eigenvalues_with_no_decay(rule):
    example = rule.example(length=512, key=rule.sizes.get("key", 64)).replace(g=None)
    rule.check(example.replace(beta=2 * example.arguments["beta"]))


def test_the_l2_norm_at_size_one(rule):
    """dq and dk all but cancel, so they are measured against the gradients before the norm."""
    example = rule.example(torch.float32, key=1)
    normed = example.replace(use_qk_l2norm_in_kernel=True)
    results = rule.run(normed)
    errors = {e.name: e for e in measure(results, rule.reference, normed)}
    q, k = (example.arguments[name] for name in "qk")
    before = rule.run(example.replace(q=q.sign(), k=k.sign()))
    for name, x in ("dq", q), ("dk", k):
        error = errors.pop(name).value * results[name].norm()
        assert error < 1e-4 * (before[name] / x).norm()
    require(list(errors.values()))


def test_a_growing_state_stays_finite_while_the_answer_is(rule):
    example = rule.example(length=24).replace(use_qk_l2norm_in_kernel=False)
    results = rule.run(example)
    assert results["output0"].abs().max() > 1e6
    assert all(x.isfinite().all() for x in results.values())
    assert all(error.value < 3e-2 for error in measure(results, rule.reference, example)[:2])


def test_a_saturated_beta_keeps_its_gradient(rule):
    example = rule.example(torch.float32, length=20).replace(use_beta_sigmoid_in_kernel=True)
    rule.check(example.replace(beta=example.arguments["beta"] + 17))


def test_later_tokens_change_no_earlier_bit(rule, dtype):
    arguments, others = (rule.example(dtype, seed, length=96).arguments for seed in range(2))
    others["g"][:, ::5] = -30
    expected = rule.call(**arguments)[0]
    for t in 1, 20, 67:
        names = "q", "k", "v", "g", "beta"
        changed = {n: torch.cat([arguments[n][:, :t], others[n][:, t:]], 1) for n in names}
        found = rule.call(**arguments | changed)[0]
        assert torch.equal(found[:, :t], expected[:, :t])
        assert not torch.equal(found[:, t], expected[:, t])
