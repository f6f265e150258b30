"""The registry's entry point. It must not import torch."""

import dataclasses

from opregistry import OpSpec, hookimpl
from ops_common._runtime.exports import COMMON_OPS, op_specs

_SUMMARIES = {
    "causal_conv1d": "A short causal convolution of each channel, with states and packing",
    "l2norm": "Each row divided by its l2 norm",
    "rms_norm_gated": "An RMS norm times an activated gate",
}


@hookimpl
def opregistry_ops() -> list[OpSpec]:
    specs = op_specs("ops_common._modules", _SUMMARIES, head_size=128)
    return [dataclasses.replace(x, target=f"{COMMON_OPS[x.name]}:{x.name}") for x in specs]
