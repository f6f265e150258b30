"""The PyTorch backend. It computes in float32, or float64 if given that."""

from dplr_ops._torch.recurrence import backward, forward
from dplr_ops._torch.step import advance

__all__ = ["advance", "backward", "forward"]
