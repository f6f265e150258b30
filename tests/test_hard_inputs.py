"""Inputs on which both the gated rule and KDA are known to go wrong when chunked."""

import pytest
import torch

from ops_common.testing._accuracy import measure, require
from ops_common.testing._op import Op


@pytest.fixture(scope="session", params=["chunk_gated_delta_rule", "chunk_kda"])
def rule(request, backend, device):
    op = Op(request.param, backend, device, torch.bfloat16)
    if request.param == "chunk_kda":
        # The shortest keys for which its kernels work in bfloat16.
        op.sizes = {"key": 113, **op.sizes}
    return op


@pytest.mark.parametrize("decay", [0.0, -5.0, -20.0, -27.7])
def test_constant_decay(rule, decay):
    """dg is near e^decay here, and is still measured against itself."""
    example = rule.example(length=130)
    rule.check(example.replace(g=torch.full_like(example.arguments["g"], decay)))


@pytest.mark.parametrize("decay", [-100.0, -1e30, -torch.inf])
def test_one_token_wipes_the_state(rule, decay):
    example = rule.example(length=80, group=4)
    g = example.arguments["g"].clone()
    g[0, [0, 15, 16, 63], [0, 1, 2, 3]] = decay
    rule.check(example.replace(g=g))


def test_weak_decay_after_strong_keeps_float32s_digits(rule):
    example = rule.example(torch.float32, length=64)
    g = example.arguments["g"].clone()
    g[:, 2:22] -= 90
    errors = measure(rule.run(example.replace(g=g)), rule.reference, example.replace(g=g))
    assert max(error.value for error in errors) < 5e-6


@pytest.mark.parametrize(
    ("cosine", "decay", "l2norm"),
    [(0.9, -1e-3, True), (0.99, -1e-3, False), (1, -1e-3, True), (1, 0, True), (1, 0, False)],
)
def test_correlated_keys(rule, correlated, cosine, decay, l2norm):
    """With identical keys the gates' gradients and dq cancel almost wholly, so are only finite."""
    example = rule.example(length=512, key=rule.sizes.get("key", 64))
    g, k = example.arguments["g"], correlated(example.arguments["k"], cosine)
    example = example.replace(
        q=k.roll(1, 1),
        k=k,
        g=torch.full_like(g, decay),
        beta=torch.full_like(example.arguments["beta"], 0.99),
        use_qk_l2norm_in_kernel=l2norm,
    )
    cancelling = ("dq", "dg", "dbeta") if cosine == 1 else ()
    for error in measure(rule.run(example), rule.reference, example):
        assert error.value < (torch.inf if error.name in cancelling else 3e-2), error


@pytest.mark.parametrize("beta", [0.99, 1.99])
def test_identical_keys_in_float32(rule, correlated, beta):
    example = rule.example(torch.float32, length=128)
    g, k = example.arguments["g"], correlated(example.arguments["k"], 1)
    beta = torch.full_like(example.arguments["beta"], beta)
    rule.check(example.replace(k=k, g=g / 30, beta=beta))


def test_rows_of_zeros_with_the_l2_norm(rule, dtype):
    example = rule.example(dtype, length=70)
    q, k = (example.arguments[name].clone() for name in "qk")
    q[:, 20:40], k[:, 30:50] = 0, 0
    rule.check(example.replace(q=q, k=k))


@pytest.mark.parametrize("small", [0.0, 1e-30, 1e-4, 0.002, 0.06])
def test_small_beta(rule, dtype, small):
    """The gated rule's kernels find dβ in two ways, and each must be right row by row."""
    example = rule.example(dtype, length=70, value=80)
    beta = example.arguments["beta"].float()
    beta[:, ::3] = small
    example = example.replace(beta=beta)
    results = rule.run(example)
    require(measure(results, rule.reference, example))
    assert small or not results["dv"][:, ::3].any()


def test_long_keys_with_small_beta(rule):
    """Keys of any norm are fine while β‖k‖² is at most 2. Their products are far beyond float16."""
    example = rule.example(length=100)
    k = example.arguments["k"] * torch.logspace(-1, 3, 100, device=rule.device)[:, None, None]
    beta = example.arguments["beta"] / k.square().sum(-1)
    rule.check(example.replace(k=k.bfloat16(), beta=beta, use_qk_l2norm_in_kernel=False))
