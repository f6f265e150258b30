"""What only the two recurrent DPLR ops have. The contract suite covers pools."""

import pytest
import torch

from dplr_ops import _reference, fused_recurrent_dplr_delta_rule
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
    expected = _reference.chunk_rwkv7(**wide, scale=24**-0.5)
    del arguments["output_final_state"]
    results = step.call(**arguments)
    errors = map(relative_error, results, expected)
    assert all(error < TOLERANCES[torch.float32][0] for error in errors)

    rows, state = [arguments[name] for name in "rkvabw"], arguments["initial_state"]
    options = {"decay": decay, "backend": step.backend}
    same = fused_recurrent_dplr_delta_rule(*rows, None, state, True, **options)
    torch.testing.assert_close(same, results, rtol=0, atol=0)


def test_flas_reverse_is_refused():
    with pytest.raises(ValueError, match=r"^reverse is not supported"):
        fused_recurrent_dplr_delta_rule(*torch.zeros(6, 1, 1, 1, 16), reverse=True)
