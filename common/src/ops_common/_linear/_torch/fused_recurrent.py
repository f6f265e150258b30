"""The recurrent ops in PyTorch: a loop over a few tokens, or else the chunked op."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ops_common._linear._torch.chunks import keys_first, token_owners
from ops_common._linear.chunk import Chunked
from ops_common._linear.pools import PoolIndices, Requests
from ops_common._linear.problem import inputs
from ops_common._runtime.varlen import sequence_lengths

# Up to here a loop is less work than one padded chunk.
_FEW = 8


def decayed(state: Tensor, g: Tensor) -> Tensor:
    """e^g S. An e^g near 1 would round the same way at every token, so S + (e^g − 1) S is used."""
    weak = g > -0.05
    return torch.addcmul(state * torch.where(weak, 1, g.exp()), state, g.expm1() * weak)


def run_in_torch(
    p: Any, indices: PoolIndices, advance: Callable[..., tuple[Tensor, Tensor]], chunked: Chunked
) -> tuple[Tensor, Tensor]:
    """The output and the final states. A pool is updated too.

    `advance(S, *inputs)` takes in one token of each sequence, and returns Sᵀq and the new S.
    """
    requests, pool, every_token = None, p.initial_state, False
    if indices.state_indices is not None:
        requests = Requests(pool.shape[0], indices, sequence_lengths(p.v, p.cu_seqlens))
        p, every_token = (
            p._replace(initial_state=requests.read(pool)),
            indices.state_indices.dim() == 2,
        )
    p = chunked.activated(p)
    batch, length = p.v.shape[:2]
    if p.cu_seqlens is None:
        row = torch.arange(batch, device=p.v.device)
        starts, counts = row * 0, row * 0 + length
    else:
        starts, counts = p.cu_seqlens[:-1].long(), p.cu_seqlens.diff()
        row = starts * 0
    steps = min(length, requests.slots.shape[1]) if requests and every_token else length

    final_state: Any
    if every_token or length <= _FEW:
        state = keys_first(p, p.initial_state)
        # Sequences that have ended write to a spare token.
        out = p.v.new_zeros(batch, length + 1, *p.v.shape[2:])
        rows = [x for x in inputs(p).values() if x is not None]
        history = [state]
        for step in range(steps):
            if requests and requests.parents is not None:
                state = torch.stack(history)[
                    requests.parents[:, step] + 1, torch.arange(len(state), device=row.device)
                ]
            due, token = step < counts, (starts + step).clamp(max=length - 1)
            read, advanced = advance(state, *(x[row, token] for x in rows))
            state = torch.where(due[:, None, None, None], advanced, state)
            history += [state] if requests and requests.parents is not None else []
            out[row, torch.where(due, token, length)] = read * p.scale
            if requests and every_token:
                requests.write(pool, step, keys_first(p, state), due)
        out, final_state = out[:, :length], keys_first(p, state)
    else:
        out, final_state = chunked(p, True, "torch")

    if requests:
        if not every_token:
            requests.write(pool, 0, final_state, counts > 0)
        out = requests.fill_idle(out, *token_owners(p.v, p.cu_seqlens))
    return out, final_state
