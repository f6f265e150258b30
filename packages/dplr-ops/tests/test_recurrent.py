"""What only the two recurrent DPLR ops have. The contract suite covers pools."""

import pytest
import torch

from dplr_ops import _reference, chunk_rwkv7, fused_recurrent_dplr_delta_rule
from ops_common.testing._accuracy import TOLERANCES, relative_error
from ops_common.testing._op import Op


@pytest.fixture
def step(backend, device):
    return Op("fused_recurrent_rwkv7", backend, device, torch.float32)


@pytest.mark.parametrize("decay", ["log", "loglog", "logit"])
def test_each_form_of_the_decay(step, decay):
    arguments = dict(step.example(length=3, key=24).arguments, decay=decay)
    arguments["w"] = -arguments["w"].abs() if decay == "log" else 30 * arguments["w"]
    wide = {n: x.double() if torch.is_tensor(x) else x for n, x in arguments.items()}
    expected = _reference.chunk_rwkv7(**wide)
    del arguments["output_final_state"]
    results = step.call(**arguments)
    errors = map(relative_error, results, expected)
    assert all(error < TOLERANCES[torch.float32][0] for error in errors)

    rows, state = [arguments[name] for name in "rkvabw"], arguments["initial_state"]
    options = {"decay": decay, "backend": step.backend}
    same = fused_recurrent_dplr_delta_rule(*rows, 1.0, state, True, **options)
    torch.testing.assert_close(same, results, rtol=0, atol=0)


def test_flas_reverse_is_refused():
    with pytest.raises(ValueError, match=r"^reverse is not supported"):
        fused_recurrent_dplr_delta_rule(*torch.zeros(6, 1, 1, 1, 16), reverse=True)


def test_a_prompt_and_its_steps_agree_with_default_arguments(step):
    rows = [step.example(length=9, key=64).arguments[name] for name in "rwkvab"]
    rows[1], options = -rows[1].sigmoid(), {"backend": step.backend}
    whole, _ = chunk_rwkv7(*rows, **options)
    _, state = chunk_rwkv7(*(x[:, :6] for x in rows), output_final_state=True, **options)
    steps, _ = step.call(*(x[:, 6:] for x in rows), initial_state=state)
    assert relative_error(steps, whole[:, 6:]) < TOLERANCES[torch.float32][0]


@pytest.mark.parametrize("name", ["chunk_rwkv7", "fused_recurrent_rwkv7"])
def test_a_scale_of_none_is_refused_with_both_its_meanings(name):
    op = Op(name, "torch", "cpu", torch.float32)
    with pytest.raises(ValueError, match=r"^scale .*1\.0.*K \*\* -0\.5"):
        op.call(**op.example(length=1).arguments, scale=None)
