"""`eva_decode`: summarise the chunks that a call completes, attend, and then append its tokens.

Appending comes last because a call that passes a window's edge overwrites tokens that it still
reads. Tokens are counted from a row's first real one in the call, and `order` says where each is.
"""

from typing import Any

import torch
from torch import Tensor

from eva_ops._kernels.decode.absorb import absorb
from eva_ops._kernels.decode.append import append
from eva_ops._kernels.decode.prompt import attend_prompt
from eva_ops._kernels.decode.step import FEW, attend_few, parts_shape
from eva_ops._problems import Decoding
from ops_common._launch import aligned, staged
from ops_common._replay import Repeater, replay


def decode(out: Tensor, given: Decoding) -> None:
    p = Decoding._make([*map(aligned, given[:5]), *given[5:]])
    progress = p.positions.new_empty(p.q.shape[0], 2)
    parts = p.q.new_empty(parts_shape(p), dtype=torch.float32) if p.q.shape[2] <= FEW else None
    gathered = p
    if p.order is not None:
        k, v = (torch.empty_like(x, memory_format=torch.contiguous_format) for x in (p.k, p.v))
        gathered = p._replace(k=k, v=v)

    def run() -> None:
        absorb(p, gathered, progress)
        if parts is None:
            attend_prompt(gathered, progress, *buffers)
            append(gathered, progress)
        else:
            attend_few(gathered, progress, parts, *buffers)

    with staged(out) as buffers:
        copies = () if gathered is p else gathered[1:3]
        replay(run, [*p[:10], *copies, progress, parts, *buffers], *p[10:])


class Steps:
    """`decode` for calls with one problem's layouts, with the host's work done once."""

    @staticmethod
    def serves(p: Decoding) -> bool:
        """Whether the call is a few tokens that need no copies."""
        few = p.q.numel() > 0 and p.q.shape[2] <= FEW and p.order is None
        return few and all(aligned(x) is x for x in p[:5])

    def __init__(self, p: Decoding) -> None:
        self._parts, self._parameters, self._settings = parts_shape(p), p.mu.shape, p[10:]
        self._repeat = Repeater()

    def __call__(self, out: Tensor, *tensors: Any) -> None:
        """`tensors` are a problem's, but `mu` and `phi` may have the caller's shape."""
        progress = out.new_empty(self._parts[0], 2, dtype=torch.int32)
        parts = out.new_empty(self._parts, dtype=torch.float32)

        def run() -> None:
            p = Decoding._make([*tensors, *self._settings])
            p = p._replace(mu=p.mu.view(self._parameters), phi=p.phi.view(self._parameters))
            absorb(p, p, progress)
            attend_few(p, progress, parts, out)

        self._repeat(run, (out, progress, parts, *tensors))
