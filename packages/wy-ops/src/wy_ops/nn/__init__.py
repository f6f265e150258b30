"""Layers that are built on the gated delta rule."""

from ops_common._modules.layer import RecurrentCache
from wy_ops.nn._gated_deltanet import GatedDeltaNet

__all__ = ["GatedDeltaNet", "RecurrentCache"]
