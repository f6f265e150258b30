"""float16 on Hopper, where one path takes every decay, so no chunk is sorted as mild or hard.

Scores, states and updates are float32, and are multiplied as TF32. In that type the plain kernels
spill most of their tiles. The twins here split a chunk into four *subchunks* of 16 tokens, and give
a thread one channel of one subchunk, so that decays are plain products. The scans stay plain.
"""

from typing import Any

import torch

from dplr_ops._kernels.operands import Operands
from ops_common._kernels.operands import gluon_twin


def float16_twin(x: Operands, name: str) -> Any:
    """The module `name` of `hopper`, if it serves this call."""
    config = x.config("dplr.float16_gradients")
    return x.k.dtype == torch.float16 and gluon_twin(config, f"{__package__}.{name}")
