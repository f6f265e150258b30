"""What only `fused_recurrent_gated_delta_rule` has. The contract suite covers pools."""

import pytest
import torch

from ops_common.testing._accuracy import TOLERANCES, relative_error
from ops_common.testing._op import Op


@pytest.fixture
def step(backend, device):
    return Op("fused_recurrent_gated_delta_rule", backend, device, torch.float32)


@pytest.mark.parametrize(
    "options",
    [
        {"g": None},
        {"beta": None, "initial_state": None},
        {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True},
        {"use_gate_in_kernel": True, "dt_bias": None},
        {"use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True},
    ],
    ids=["no_decay", "no_beta", "fused", "no_bias", "doubled"],
)
def test_gates_and_their_absence(step, options):
    A_log, dt_bias = torch.tensor([[0.5, -1.0], [-2.0, 30.0]], device=step.device)
    example = step.example(batch=2, length=3, group=2).replace(A_log=A_log, dt_bias=dt_bias)
    arguments = example.replace(**options).arguments
    wide = {n: x.double() if torch.is_tensor(x) else x for n, x in arguments.items()}
    errors = map(relative_error, step.call(**arguments), step.reference(**wide))
    assert all(error < TOLERANCES[torch.float32][0] for error in errors)


def test_zero_keys_under_the_l2_norm_only_decay_the_state(step):
    example = step.example(length=1)
    zeros = torch.zeros_like(example.arguments["k"])
    out, state = step.call(**example.replace(q=zeros, k=zeros).arguments)
    assert not out.any()
    decay = example.arguments["g"][:, 0, :, None, None].exp()
    torch.testing.assert_close(state, example.arguments["initial_state"] * decay)


@pytest.mark.parametrize("name", ["gk", "gv"])
def test_flas_decays_for_each_channel_are_refused(step, name):
    arguments = step.example(length=1).arguments
    with pytest.raises(ValueError, match=f"^{name} is not supported"):
        step.call(**arguments, **{name: arguments["k"]})
