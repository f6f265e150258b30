"""`eva_decode`: summarise the chunks that a call completes, attend, and then append its tokens.

Appending comes last because a call that passes a window's edge overwrites tokens that it still
reads. Tokens are counted from a row's first real one in the call, and `order` says where each is.
"""

import torch
from torch import Tensor

from eva_ops._kernels.decode.absorb import absorb
from eva_ops._kernels.decode.append import append
from eva_ops._kernels.decode.prompt import attend_prompt
from eva_ops._kernels.decode.step import FEW, allocate_parts, attend_few
from eva_ops._problems import Decoding
from ops_common._launch import aligned, staged
from ops_common._replay import replay


def decode(out: Tensor, given: Decoding) -> None:
    p = Decoding._make([*map(aligned, given[:5]), *given[5:]])
    progress = p.positions.new_empty(p.q.shape[0], 2)
    parts = allocate_parts(p) if p.q.shape[2] <= FEW else None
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
