"""The errors that the contract suite does not reach."""

import pytest
import torch

from wy_ops import compat


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"v": (1, 100, 3, 32)}, ValueError, "v's heads must be a multiple of k's 2, got 3"),
        ({"v": (1, 100, 1, 32)}, ValueError, "v's heads must be a multiple of k's 2, got 1"),
        ({"v": (1, 100, 4, 513)}, ValueError, "v must have a head size from 1 to 512, got 513"),
        ({"k": (1, 100, 1, 32)}, ValueError, r"k must .* \[1, 100, 2, 32\], got \[1, 100, 1, 32\]"),
        ({"g": (1, 100, 2)}, ValueError, r"g must have shape \[B, T, HV\] = \[1, 100, 4\]"),
        ({"initial_state": (1, 4, 16, 32)}, ValueError, r"\[N, HV, K, V\] = \[1, 4, 32, 16\]"),
        ({"state_v_first": True}, ValueError, r"\[N, HV, V, K\] = \[1, 4, 16, 32\]"),
        ({"cu_seqlens": torch.tensor([0, 5, 100])}, ValueError, r"initial_state .* = \[2, 4, "),
        ({"use_gate_in_kernel": True}, ValueError, "A_log must be a tensor with use_gate"),
        ({"use_gate_in_kernel": True, "g": None}, ValueError, "g must be a tensor with use_gate"),
        ({"A_log": (2,)}, ValueError, r"A_log must have shape \[HV\] = \[4\]"),
        ({"dt_bias": [0.0] * 4}, TypeError, "dt_bias must be a tensor, got list"),
        ({"allow_neg_eigval": True}, ValueError, "allow_neg_eigval=True needs use_beta_sigmoid"),
        ({"use_beta_sigmoid_in_kernel": True, "beta": None}, ValueError, "beta must be a tensor"),
        ({"output_final_state": (1,)}, TypeError, "output_final_state must be True or False"),
        ({"chunk_size": 48}, ValueError, "chunk_size must be 16, 32 or 64, got 48"),
        ({"cp_context": "ring"}, ValueError, "cp_context is not supported"),
        ({"head_first": True}, TypeError, "head_first"),
    ],
    ids=lambda x: ",".join(x) if isinstance(x, dict) else "",
)
def test_the_delta_rule(rule, change, error, message):
    """A tuple stands for a tensor of that shape."""
    change = {
        name: torch.zeros(x, device=rule.device) if isinstance(x, tuple) else x
        for name, x in change.items()
    }
    with pytest.raises(error, match=message):
        rule.call(**rule.example(heads=2, group=2, key=32, value=16).replace(**change).arguments)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"chunk_size": 128}, ValueError, "chunk_size must be 16, 32 or 64, got 128"),
        ({"chunk_size": 64.0}, TypeError, "chunk_size must be an integer, got 64.0"),
        ({"head_first": True}, ValueError, r"v must have shape \[B, HV, T, V\]"),
    ],
)
def test_wy_prepare(prepare, change, error, message):
    with pytest.raises(error, match=message):
        prepare.call(**prepare.example(group=2).replace(**change).arguments)


def test_compat(prepare):
    k, v, g, beta = prepare.example(key=32).floats.values()
    Aw = k.new_zeros(1, 100, 1, 64)
    with pytest.raises(ValueError, match=r"Au must .* \[1, 100, 1, 64\], got \[1, 100, 1, 32\]"):
        compat.fwd_recompute_w_u(k, v, beta, Aw, k, None, None, False, 64)
    with pytest.raises(TypeError, match="du must be a tensor, got NoneType"):
        compat.bwd_prepare_wy_repr(k, v, g, beta, Aw, Aw, k, None, None, None, False, 64)
    with pytest.raises(ValueError, match="cu_seqlens must start at 0"):
        compat.fwd_prepare_wy_repr(k, v, g, beta, torch.tensor([0, 101]), None, False)
