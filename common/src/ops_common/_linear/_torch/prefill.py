"""A chunked op with a state pool on the PyTorch backend, which copies the states in and out."""

from collections.abc import Callable

import torch

from ops_common._linear._torch.chunks import token_owners
from ops_common._linear.pools import Requests
from ops_common._linear.problem import Forward
from ops_common._runtime.dtypes import accumulator
from ops_common._runtime.varlen import sequence_lengths


def forward_with_pool(call: Forward, forward: Callable[[Forward], None]) -> None:
    """`forward` takes a call with no pool."""
    p, pool = call.p, call.p.initial_state
    requests = Requests(len(pool), call.indices, lengths := sequence_lengths(p.v, p.cu_seqlens))
    lengths = torch.zeros_like(requests.start) + lengths
    h_in = requests.read(pool)
    h_out = h_in.new_empty(h_in.shape, dtype=accumulator(p.v.dtype))
    forward(call._replace(p=p._replace(initial_state=h_in), final_state=h_out, indices=None))

    requests.write(pool, 0, h_out, lengths > 0)
    call.out.copy_(requests.fill_idle(call.out, *token_owners(p.v, p.cu_seqlens)))
    if call.checkpoints is not None:
        states, ends = call.checkpoints.states, (lengths // call.checkpoints.every).cumsum(0)
        rows = torch.arange(len(states), device=ends.device)
        owner = torch.searchsorted(ends[:-1], rows, right=True)
        states.copy_(requests.fill_idle(states, owner, rows < ends[-1]))
