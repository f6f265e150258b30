"""float16 under any decay. On Hopper these reach its twins, whose subchunks have 16 tokens.

The decay is float32, so that its gradient is measured however small it is.
"""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ops_common.testing._accuracy import cotangent, measure, require
from ops_common.testing._op import Op


@pytest.fixture(scope="module")
def rule(backend, device):
    return Op("chunk_dplr_delta_rule", backend, device, torch.float16)


def with_decay(example, value):
    return example.replace(gk=torch.full_like(example.arguments["gk"], value, dtype=torch.float32))


@pytest.mark.parametrize("decay", [0.0, -0.3, -1.5, -20.0, -27.7])
def test_constant_decay(rule, decay):
    rule.check(with_decay(rule.example(length=100), decay))


@pytest.mark.parametrize("decay", [-100.0, -torch.inf])
def test_each_channel_is_wiped_at_another_token(rule, decay):
    example = with_decay(rule.example(length=70, key=64), -0.02)
    example.arguments["gk"][0, range(64), 0, range(64)] = decay
    rule.check(example)


def test_a_strongly_decayed_state_keeps_its_digits(rule):
    """Only the final state has a loss, so the first one's gradient is 1e-8 of what came in."""
    example = with_decay(rule.example(length=64, key=64), -0.3)
    example.arguments["gk"][..., 0] = -5

    def reference(**arguments):
        out, state = rule.reference(**arguments)
        out.register_hook(torch.zeros_like)
        return out, state

    results = rule.run(example, incoming=lambda i, x: cotangent(i, x) * i)
    assert 0 < results["dinitial_state"].abs().max() < 1e-6
    require([x for x in measure(results, reference, example) if x.name == "dinitial_state"])


@pytest.mark.gpu
@given(
    lengths=st.lists(st.integers(0, 150), min_size=1, max_size=4),
    key=st.sampled_from([24, 64, 128]),
    strongest=st.sampled_from([0.01, 1, 30]),
)
def test_any_sequences_and_decays(lengths, key, strongest):
    rule = Op("chunk_dplr_delta_rule", "triton", "cuda", torch.float16)
    offsets = torch.tensor([0, 9, *lengths]).cumsum(0).tolist()
    example = rule.packed(rule.example(length=offsets[-1], heads=2, key=key), *offsets)
    rule.check(example.replace(gk=-strongest * example.arguments["q"].flip(1).float().abs()))
