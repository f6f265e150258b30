"""Layers that are built on the DPLR delta rule and KDA."""

from dplr_ops.nn._kda import KimiDeltaAttention
from dplr_ops.nn._rwkv7 import RWKV7
from ops_common._modules.layer import RecurrentCache

__all__ = ["RWKV7", "KimiDeltaAttention", "RecurrentCache"]
