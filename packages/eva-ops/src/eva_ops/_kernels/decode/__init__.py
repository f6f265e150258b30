"""`eva_decode`: summarise the chunks that a call completes, attend, and then append its tokens.

Appending comes last because a call that passes a window's edge overwrites tokens that it still
reads. Tokens are counted from a row's first real one in the call, and `order` says where each is.
"""

from torch import Tensor

from eva_ops._kernels.decode.append import append
from eva_ops._kernels.decode.progress import FIELDS
from eva_ops._kernels.decode.prompt import attend_prompt
from eva_ops._kernels.decode.step import FEW, attend_few
from eva_ops._kernels.decode.update_summaries import update_summaries
from eva_ops._problems import Decoding
from ops_common._kernels.operands import aligned, staged


def aligned_tokens(p: Decoding) -> Decoding:
    q, k, v, mu, phi = map(aligned, (p.q, p.k, p.v, p.mu, p.phi))
    return p._replace(q=q, k=k, v=v, mu=mu, phi=phi)


def gather_and_summarise(p: Decoding) -> tuple[Decoding, Tensor]:
    """Returns the problem with its real keys and values first, and the rows' progress."""
    progress, gathered = p.positions.new_empty(p.k.shape[0], FIELDS.value), p
    if p.order is not None:
        k, v = (x.new_empty(*x.shape[:2], p.order.shape[1], x.shape[3]) for x in (p.k, p.v))
        gathered = p._replace(k=k, v=v)
    update_summaries(p, gathered, progress)
    return gathered, progress


def decode(out: Tensor, given: Decoding) -> None:
    p, progress = gather_and_summarise(aligned_tokens(given))
    with staged(out) as (buffer,):
        if p.q.shape[2] <= FEW:
            attend_few(p, progress, buffer)
        else:
            attend_prompt(p, progress, buffer)
            append(p, progress)
