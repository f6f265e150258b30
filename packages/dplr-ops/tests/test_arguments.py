"""The errors that the contract suite does not reach."""

import pytest
import torch

from dplr_ops import compat


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"decay": "exp"}, ValueError, "decay must be 'log', 'loglog' or 'logit', got 'exp'"),
        ({"decay": (1,)}, ValueError, "decay must be 'log', 'loglog' or 'logit', got tensor"),
        ({"w": (1, 100, 2)}, ValueError, r"w must have shape \[B, T, H, K\] = \[1, 100, 2, 32\]"),
        ({"a": (1, 100, 2, 16)}, ValueError, r"a must .* got \[1, 100, 2, 16\]"),
        ({"v": (1, 100, 4, 16)}, ValueError, r"v must .* \[B, T, H, V\] = \[1, 100, 2, \*\]"),
        ({"v": (1, 100, 2, 513)}, ValueError, "v must have a head size from 1 to 512, got 513"),
        ({"initial_state": (1, 2, 16, 32)}, ValueError, r"\[N, H, K, V\] = \[1, 2, 32, 16\]"),
        ({"state_v_first": True}, ValueError, r"\[N, H, V, K\] = \[1, 2, 16, 32\]"),
        ({"cu_seqlens": torch.tensor([0, 5, 100])}, ValueError, r"initial_state .* = \[2, 2, "),
        ({"output_final_state": (1,)}, TypeError, "output_final_state must be True or False"),
        ({"lower_bound": 0.5}, ValueError, "lower_bound must be a log decay, at most 0, got 0.5"),
        ({"lower_bound": "-1"}, TypeError, "lower_bound must be a number or None, got str"),
        ({"chunk_size": 0}, ValueError, "chunk_size must be from 1 to 256, got 0"),
        ({"cp_context": "ring"}, ValueError, "cp_context is not supported"),
        ({"head_first": True}, TypeError, "head_first"),
    ],
    ids=lambda x: ",".join(x) if isinstance(x, dict) else "",
)
def test_rwkv7(rwkv7, change, error, message):
    """A tuple stands for a tensor of that shape."""
    change = {
        name: torch.zeros(x, device=rwkv7.device) if isinstance(x, tuple) else x
        for name, x in change.items()
    }
    with pytest.raises(error, match=message):
        rwkv7.call(**rwkv7.example(heads=2, value=16).replace(**change).arguments)


def test_generalized_delta_rule():
    rows = [*torch.zeros(6, 3, 5, 2, 8)]
    with pytest.raises(ValueError, match="mask is not supported"):
        compat.generalized_delta_rule(*rows, mask=torch.ones(3, 5))
    with pytest.raises(ValueError, match=r"initial_state .* \[3, 2, 8, 8\], got \[2, 2, 8, 8\]"):
        compat.generalized_delta_rule(*rows, torch.zeros(2, 2, 8, 8))
    with pytest.raises(ValueError, match=r"initial_state .* got \[1, 2, 8, 4\]"):
        compat.generalized_delta_rule(*rows, torch.zeros(1, 2, 8, 4))
    with pytest.raises(ValueError, match=r"b must have shape \[B, H, T, K\]"):
        compat.generalized_delta_rule(*rows[:5], rows[5][0], head_first=True)


def test_rwkv7_clampw():
    rows = [*torch.zeros(6, 1, 5, 96)]
    with pytest.raises(ValueError, match="head_size must divide the 96 channels of r, got 64"):
        compat.rwkv7_clampw(*rows)
    with pytest.raises(ValueError, match=r"b must have shape \[B, T, C\] = \[1, 5, 96\]"):
        compat.rwkv7_clampw(*rows[:5], rows[5][..., :64], 32)
    with pytest.raises(ValueError, match="head_size must be from 1 to 256, got 0"):
        compat.rwkv7_clampw(*rows, 0)
