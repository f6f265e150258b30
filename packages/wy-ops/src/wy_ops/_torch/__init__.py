"""The PyTorch backend. It computes in float32, or float64 if given that."""

from wy_ops._torch.activations import activated
from wy_ops._torch.recurrence import delta_rule, delta_rule_backward
from wy_ops._torch.representation import recompute, represent, represent_backward
from wy_ops._torch.step import advance

__all__ = [
    "activated",
    "advance",
    "delta_rule",
    "delta_rule_backward",
    "recompute",
    "represent",
    "represent_backward",
]
