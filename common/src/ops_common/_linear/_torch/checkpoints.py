"""Collecting checkpoints on the PyTorch backend, with no host synchronisation."""

import torch
from torch import Tensor

from ops_common._linear._torch.chunks import Slots, keys_first, token_owners
from ops_common._linear.problem import Forward


class CheckpointWriter:
    """It does nothing for a call without checkpoints. Call `finish` after the last `keep`."""

    def __init__(self, call: Forward) -> None:
        p, self._target = call.p, None
        if call.checkpoints is None:
            return
        owner, used = token_owners(p.v, p.cu_seqlens)
        count = 1 + torch.arange(owner.shape[1], device=owner.device)
        count = count if p.cu_seqlens is None else count - p.cu_seqlens[owner]
        due = used & (count % call.checkpoints.every == 0)
        # For each token, the row for the state after it. Row 0 is a spare, for all other states.
        self._rows = due.flatten().cumsum(0).view_as(due) * due
        self._target = keys_first(p, call.checkpoints.states)
        self._states = self._target.new_zeros(1 + len(self._target), *self._target.shape[1:])

    def rows(self, slots: Slots) -> Tensor | None:
        """`[B, slots]`. A chunk has at most one checkpoint, at its last token."""
        return None if self._target is None else slots.gather(self._rows[..., None]).sum((2, 3))

    def keep(self, rows: Tensor | None, states: Tensor) -> None:
        if rows is not None:
            self._states[rows] = states

    def finish(self) -> None:
        if self._target is not None:
            self._target.copy_(self._states[1:])
