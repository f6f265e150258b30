"""Each `nn` layer, small and with random weights: RWKV-7's own start gives an output of zero."""

import functools

import torch

import dplr_ops
import eva_ops
import wy_ops

LAYERS = {
    "gated": functools.partial(wy_ops.nn.GatedDeltaNet, head_dim=16, num_heads=1, num_v_heads=2),
    "rwkv7": functools.partial(dplr_ops.nn.RWKV7, head_dim=16),
    "kda": functools.partial(dplr_ops.nn.KimiDeltaAttention, head_dim=16),
    "eva": functools.partial(
        eva_ops.nn.EvaAttention, num_heads=2, num_kv_heads=1, window_size=8, chunk_size=2
    ),
}
WIDTH = 32


def build(name, **options):
    torch.manual_seed(0)
    layer = LAYERS[name](WIDTH, **options)
    with torch.no_grad():
        for x in layer.parameters():
            x.add_(torch.randn_like(x) / 8)
        if name == "gated":
            layer.A_log.sub_(2)  # so that a lost state would show
        if name == "kda":
            layer.forget_gate.A_log.sub_(2)
    return layer
