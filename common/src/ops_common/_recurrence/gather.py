"""Chunks for a PyTorch backend, with no host synchronisation. `plan` numbers the slots."""

import torch
from torch import Tensor

from ops_common._recurrence.plan import slot_count


class Slots:
    """Moves tensors between `[B, T, H, …]` and `[B, slots, H, chunk, …]`.

    Every sequence has at least one slot. Places that hold no token are zero.
    """

    def __init__(
        self, length: int, offsets: Tensor | None, chunk: int, device: torch.device
    ) -> None:
        self.chunk, self.packed = chunk, offsets is not None
        if offsets is None:
            self.count = slot_count(1, length, None, chunk)
            offsets = torch.arange(2, device=device) * length
        else:
            self.count = slot_count(1, length, offsets.shape[0] - 1, chunk)
        offsets = offsets.long()
        starts, stops = offsets[:-1], offsets[1:]
        bounds = offsets // chunk + torch.arange(offsets.shape[0], device=device)
        slots, tokens = torch.arange(self.count, device=device), torch.arange(length, device=device)

        self.sequence = (torch.searchsorted(bounds[:-1], slots, right=True) - 1).clamp(min=0)
        within = slots - bounds[self.sequence]
        self.opens = within == 0
        """Whether a slot is its sequence's first."""
        self.first = bounds[:-1]
        self.last = (bounds[1:] - 1).clamp(0, self.count - 1)
        """Each sequence's last slot, which may be empty."""
        self.closes = slots == self.last[self.sequence]

        token = (starts[self.sequence] + within * chunk)[:, None]
        token = token + torch.arange(chunk, device=device)
        self.filled = token < stops[self.sequence, None]
        self._token = token.clamp(0, length - 1)
        owner = (torch.searchsorted(starts, tokens, right=True) - 1).clamp(min=0)
        self._place = (bounds[owner] * chunk + tokens - starts[owner]).clamp(
            0, self.count * chunk - 1
        )
        self._used = tokens < stops[-1]

    def gather(self, x: Tensor) -> Tensor:
        filled = self.filled.view(*self.filled.shape, *[1] * (x.dim() - 2))
        return torch.where(filled, x[:, self._token], 0).transpose(2, 3).contiguous()

    def scatter(self, x: Tensor) -> Tensor:
        """Rows past the last offset are zero."""
        rows = x.transpose(2, 3).flatten(1, 2)[:, self._place]
        return torch.where(self._used.view(-1, *[1] * (rows.dim() - 2)), rows, 0)

    def restart(self, slot: int, state: Tensor, given: Tensor, edges: Tensor) -> Tensor:
        """`state`, or its sequence's entry of `given` if the slot is one of `edges`."""
        if not self.packed:
            return state
        return torch.where(edges[slot], given[self.sequence[slot : slot + 1]], state)

    def per_sequence(self, x: Tensor, slots: Tensor) -> Tensor:
        """From `[B, slots, …]` to `[N, …]`, taking each sequence's entry from `slots`."""
        return x[:, slots].flatten(0, 1)
