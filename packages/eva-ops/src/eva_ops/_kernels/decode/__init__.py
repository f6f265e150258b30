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


def decode(out: Tensor, given: Decoding) -> None:
    q, k, v, mu, phi = map(aligned, (given.q, given.k, given.v, given.mu, given.phi))
    p = given._replace(q=q, k=k, v=v, mu=mu, phi=phi)
    progress, gathered = p.positions.new_empty(p.q.shape[0], FIELDS.value), p
    if p.order is not None:
        gathered = p._replace(k=p.k.new_empty(p.k.shape), v=p.v.new_empty(p.v.shape))
    update_summaries(p, gathered, progress)
    with staged(out) as (buffer,):
        if p.q.shape[2] <= FEW:
            attend_few(gathered, progress, buffer)
        else:
            attend_prompt(gathered, progress, buffer)
            append(gathered, progress)
