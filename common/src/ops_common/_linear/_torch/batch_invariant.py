"""The PyTorch backend's forward with `batch_invariant`: one chunk at a time.

PyTorch chooses its matmul kernels, its order of summation and its vector instructions by the shapes
of a call. Here every operation, activations included, has one chunk's shapes in any batch.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ops_common._linear._torch.checkpoints import CheckpointWriter
from ops_common._linear._torch.chunks import Slots, keys_first
from ops_common._linear.problem import Forward, token_inputs
from ops_common._linear.split import LARGEST_CHUNK
from ops_common._runtime.dtypes import accumulator


def _dense(x: Tensor) -> Tensor:
    """Unlike `contiguous`, this also fixes the strides of axes of size 1."""
    return x.clone(memory_format=torch.contiguous_format)


def forward_by_chunk(
    call: Forward, activated: Callable[[Any], Any], forward: Callable[[Forward], None]
) -> None:
    """`call.p` is packed, and not yet `activated`. `forward` is the rule's."""
    p, dtype = call.p, accumulator(call.p.v.dtype)
    slots = Slots(p.v.shape[1], p.cu_seqlens, LARGEST_CHUNK, p.v.device)
    h_in = keys_first(p, p.initial_state)
    state = h_in[:1].to(dtype)
    # Whatever is no token goes to a spare first row.
    out = p.v.new_zeros(1 + p.v.shape[1], *p.v.shape[2:], dtype=dtype)
    checkpoints = CheckpointWriter(call)
    rows = checkpoints.rows(slots)

    for slot in range(slots.count):
        tokens, filled = slots.token[slot], slots.filled[slot]
        state = _dense(slots.restart(slot, state, h_in, slots.opens).to(dtype))
        chunk = {name: _dense(x[:, tokens]) for name, x in token_inputs(p).items()}
        x = activated(
            p._replace(**chunk, initial_state=state, cu_seqlens=None, state_v_first=False)
        )
        for tensor in token_inputs(x).values():
            tensor.masked_fill_(~filled.view(-1, *[1] * (tensor.dim() - 2)), 0)
        values, state = torch.empty_like(x.v), torch.empty_like(state)
        forward(Forward(x, None, None, values, state))
        out[(1 + tokens) * filled] = values[0]
        if call.final_state is not None:
            keys_first(p, call.final_state)[slots.sequence[slot : slot + 1]] = state
        checkpoints.keep(None if rows is None else rows[:, slot], state)

    call.out.copy_(out[None, 1:])
    checkpoints.finish()
