"""Chunks for a PyTorch backend, with no host synchronisation. `plan` numbers the slots."""

from typing import Any

import torch
from torch import Tensor

from ops_common._recurrence.operator import state_shape
from ops_common._recurrence.plan import slot_count

# e^g is zero from here down, even in float64, and a g of −∞ would make NaN of its sums.
LOWEST_DECAY = -750.0


def invert_unit_lower(lower: Tensor) -> Tensor:
    """(I + `lower`)⁻¹, by the block recursion of `inverse`.

    It is only matrix products, so it runs on any device and inside a CUDA graph.
    """
    index = torch.arange(lower.shape[-1], device=lower.device)
    apart = index[:, None] ^ index
    inverse = torch.where(apart == 0, 1, torch.where(apart == 1, -lower, 0))
    for level in range(1, lower.shape[-1].bit_length() - 1):
        inverse = inverse - inverse @ torch.where(apart >> level == 1, lower, 0) @ inverse
    return inverse


def widen(x: Tensor, dtype: torch.dtype, cu_seqlens: Tensor | None) -> Tensor:
    """`x [B, T, …]` as `dtype`. What lies past the last offset gives no gradient 0 × NaN."""
    if cu_seqlens is None:
        return x.to(dtype)
    used = torch.arange(x.shape[1], device=x.device) < cu_seqlens[-1]
    return torch.where(used.view(-1, *[1] * (x.dim() - 2)), x.to(dtype), 0)


def sigmoid(x: Tensor) -> Tensor:
    """PyTorch's own has the gradient y (1 − y), which is lost as y nears 1."""
    return torch.nn.functional.logsigmoid(x).exp()


def keys_first(p: Any, state: Tensor | None) -> Tensor:
    """A caller's state as `[N, H, K, V]`, for a problem of `operator`."""
    if state is None:
        return p.v.new_zeros(()).expand(state_shape(p.k, p.v, p.cu_seqlens, v_first=False))
    return state.mT if p.v_first else state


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

    def write_states(self, p: Any, target: Tensor | None, states: Tensor, slots: Tensor) -> None:
        """From `[B, slots, H, K, V]` to a caller's states, taking each one from its `slots`."""
        if target is not None:
            keys_first(p, target).copy_(states[:, slots].flatten(0, 1))
