"""Layers that are built on EVA attention."""

from eva_ops.nn._attention import EvaAttention

__all__ = ["EvaAttention"]
