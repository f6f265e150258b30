"""The PyTorch backend. It computes in float32, or float64 if given that."""

from wy_ops._torch.recurrence import backward, forward
from wy_ops._torch.representation import recompute, represent, represent_backward
from wy_ops._torch.step import advance

__all__ = [
    "advance",
    "backward",
    "forward",
    "recompute",
    "represent",
    "represent_backward",
]
