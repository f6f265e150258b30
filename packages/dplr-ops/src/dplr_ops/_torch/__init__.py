"""The PyTorch backend. It computes in float32, or float64 if given that."""

from dplr_ops._torch.recurrence import delta_rule, delta_rule_backward

__all__ = ["delta_rule", "delta_rule_backward"]
