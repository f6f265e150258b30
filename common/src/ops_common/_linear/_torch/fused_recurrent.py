"""The recurrent ops in PyTorch: a loop over a few tokens, or else the chunked op."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ops_common._linear._torch.chunks import keys_first
from ops_common._linear.pools import Requests

# Up to here a loop is less work than one padded chunk.
_FEW = 8


def decayed(state: Tensor, g: Tensor) -> Tensor:
    """e^g S. Near 1 the factor would round the same way at every token, so its change is added."""
    weak = g > -0.05
    return torch.addcmul(state * torch.where(weak, 1, g.exp()), state, g.expm1() * weak)


def run_in_torch(
    p: Any,
    advance: Callable[..., tuple[Tensor, Tensor]],
    chunked: Callable[..., tuple[Tensor, Any]],
    requests: Requests | None,
    pool: Tensor | None,
    every_token: bool,
) -> tuple[Tensor, Tensor]:
    """The output and the final states of an `activated` problem.

    `advance(S, *rows)` takes in one token of each sequence, and gives Sᵀq and the new S.
    """
    batch, length = p.v.shape[:2]
    tokens = torch.arange(length, device=p.v.device)
    if p.cu_seqlens is None:
        row = torch.arange(batch, device=p.v.device)
        starts, counts, owner = row * 0, row * 0 + length, row[:, None]
    else:
        starts, counts = p.cu_seqlens[:-1].long(), p.cu_seqlens.diff()
        row, owner = starts * 0, (torch.searchsorted(starts, tokens[None], right=True) - 1).relu()
    steps = min(length, requests.slots.shape[1]) if requests and every_token else length

    if every_token or length <= _FEW:
        state = keys_first(p, p.initial)
        # Sequences that have ended write to a spare token.
        out = p.v.new_zeros(batch, length + 1, *p.v.shape[2:])
        rows = [x for x in p[: p._fields.index("initial")] if x is not None]
        for step in range(steps):
            due, token = step < counts, (starts + step).clamp(max=length - 1)
            read, advanced = advance(state, *(x[row, token] for x in rows))
            state = torch.where(due[:, None, None, None], advanced, state)
            out[row, torch.where(due, token, length)] = read * p.scale
            if requests and pool is not None and every_token:
                requests.write(pool, step, keys_first(p, state), due)
        out, final = out[:, :length], keys_first(p, state)
    else:
        out, final = chunked(p, True, "torch")

    if requests and pool is not None:
        if not every_token:
            requests.write(pool, 0, final, counts > 0)
        inside = tokens < (starts + counts)[owner]
        out = out.masked_fill(~requests.live[owner][..., None, None], 0)
        out = out.masked_fill((requests.faulty[owner] & inside)[..., None, None], torch.nan)
    return out, final
