"""Chunks for a PyTorch backend, with no host synchronisation. `split` numbers the slots."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ops_common._linear.problem import state_shape
from ops_common._linear.split import slot_count
from ops_common._runtime.varlen import sequence_count

# e^g is zero from here down, even in float64, and a g of −∞ would make NaN of its sums.
LOWEST_DECAY = -750.0
# Up to this many sequences are cheap to pad, however short they are.
_FEW = 32


def invert_unit_lower(lower: Tensor) -> Tensor:
    """(I + `lower`)⁻¹, by the block recursion of `solve_tril`.

    It is only matrix products, so it runs on any device and inside a CUDA graph.
    """
    index = torch.arange(lower.shape[-1], device=lower.device)
    apart = index[:, None] ^ index
    inverse = torch.where(apart == 0, 1, torch.where(apart == 1, -lower, 0))
    for level in range(1, lower.shape[-1].bit_length() - 1):
        inverse = inverse - inverse @ torch.where(apart >> level == 1, lower, 0) @ inverse
    return inverse


def widen(x: Tensor, dtype: torch.dtype, cu_seqlens: Tensor | None) -> Tensor:
    """`x [B, T, …]` as `dtype`. Rows past the last offset are zeroed, as they may hold NaN."""
    if cu_seqlens is None:
        return x.to(dtype)
    used = torch.arange(x.shape[1], device=x.device) < cu_seqlens[-1]
    return torch.where(used.view(-1, *[1] * (x.dim() - 2)), x.to(dtype), 0)


def sigmoid(x: Tensor) -> Tensor:
    """PyTorch's own has the gradient y (1 − y), which is lost as y nears 1."""
    return torch.nn.functional.logsigmoid(x).exp()


def keys_first(p: Any, state: Tensor | None) -> Tensor:
    """A caller's state as `[N, H, K, V]`."""
    if state is None:
        return p.v.new_zeros(()).expand(state_shape(p.k, p.v, p.cu_seqlens, state_v_first=False))
    return state.mT if p.state_v_first else state


def token_owners(rows: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """For each token of `rows [B, T, …]`: its sequence, and whether it belongs to one at all."""
    batch, length = rows.shape[:2]
    if cu_seqlens is None:
        owner = torch.arange(batch, device=rows.device)[:, None].expand(batch, length)
        return owner, owner >= 0
    tokens = torch.arange(length, device=rows.device)[None]
    owner = torch.searchsorted(cu_seqlens[:-1].long(), tokens, right=True) - 1
    return owner.relu(), tokens < cu_seqlens[-1]


class Slots:
    """Moves tensors between `[B, T, H, …]` and `[B, slots, H, chunk, …]`.

    Every sequence has at least one slot. Places that hold no token are zero.
    """

    sequences: slice | Tensor = slice(None)
    """Which of the call's sequences these slots hold."""

    def __init__(
        self, length: int, cu_seqlens: Tensor | None, chunk: int, device: torch.device
    ) -> None:
        self.chunk, self.packed = chunk, cu_seqlens is not None
        if cu_seqlens is None:
            self.count = slot_count(1, length, None, chunk)
            cu_seqlens = torch.arange(2, device=device) * length
        else:
            self.count = slot_count(1, length, cu_seqlens.shape[0] - 1, chunk)
        cu_seqlens = cu_seqlens.long()
        starts, stops = cu_seqlens[:-1], cu_seqlens[1:]
        bounds = cu_seqlens // chunk + torch.arange(cu_seqlens.shape[0], device=device)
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
        self.token = token.clamp(0, length - 1)
        owner = (torch.searchsorted(starts, tokens, right=True) - 1).clamp(min=0)
        self._place = (bounds[owner] * chunk + tokens - starts[owner]).clamp(
            0, self.count * chunk - 1
        )
        self._used = tokens < stops[-1]

    def gather(self, x: Tensor) -> Tensor:
        filled = self.filled.view(*self.filled.shape, *[1] * (x.dim() - 2))
        return torch.where(filled, x[:, self.token], 0).transpose(2, 3).contiguous()

    def scatter(self, x: Tensor) -> Tensor:
        """Rows past the last offset are zero."""
        rows = x.transpose(2, 3).flatten(1, 2)[:, self._place]
        return torch.where(self._used.view(-1, *[1] * (rows.dim() - 2)), rows, 0)

    def write(self, target: Tensor, x: Tensor) -> None:
        target.copy_(self.scatter(x))

    def restart(self, slot: int, state: Tensor, h_in: Tensor, edges: Tensor) -> Tensor:
        """`state`, or its sequence's entry of `h_in` if the slot is one of `edges`."""
        if not self.packed:
            return state
        return torch.where(edges[slot], h_in[self.sequence[slot : slot + 1]], state)

    def read_states(self, p: Any, states: Tensor | None) -> Tensor:
        return keys_first(p, states)[self.sequences]

    def write_states(self, p: Any, target: Tensor | None, states: Tensor, slots: Tensor) -> None:
        """From `[B, slots, H, K, V]` to a caller's states, taking each one from its `slots`."""
        if target is not None:
            keys_first(p, target)[self.sequences] = states[:, slots].flatten(0, 1).to(target.dtype)


def _fitting(length: int) -> int:
    """The smallest chunk that holds this many tokens."""
    return 1 << max(length - 1, 1).bit_length()


class _SomeRows(Slots):
    """Part of a plain batch, in one chunk each."""

    def __init__(self, rows: slice, length: int, device: torch.device) -> None:
        super().__init__(length, None, _fitting(length), device)
        self.sequences = rows

    def gather(self, x: Tensor) -> Tensor:
        return super().gather(x[self.sequences])

    def write(self, target: Tensor, x: Tensor) -> None:
        super().write(target[self.sequences], x)


class _SomeSequences(Slots):
    """Some of a packed row's sequences: a batch if the `longest` fits a chunk, or else packed."""

    def __init__(
        self,
        sequences: Tensor,
        cu_seqlens: Tensor,
        length: int,
        longest: int,
        chunk: int,
        clear: bool,
    ) -> None:
        """With `clear`, `write` first zeroes the rows of all the other sequences."""
        starts = cu_seqlens[sequences].long()
        lengths = cu_seqlens[sequences + 1] - starts
        if longest <= chunk:
            chunk = _fitting(longest)
            super().__init__(chunk, None, chunk, cu_seqlens.device)
            self.filled = self.token < lengths[:, None, None]
            token = self.token + starts[:, None, None]
        else:
            joined = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
            super().__init__(length, joined, chunk, cu_seqlens.device)
            self.filled = self.filled[None]
            token = self.token[None] + (starts - joined[:-1])[self.sequence, None]
        self.sequences, self.token, self._clear = sequences, token.clamp(0, length - 1), clear

    def _masked(self, x: Tensor) -> Tensor:
        return torch.where(self.filled.view(*self.filled.shape, *[1] * (x.dim() - 3)), x, 0)

    def gather(self, x: Tensor) -> Tensor:
        return self._masked(x[0, self.token]).transpose(2, 3).contiguous()

    def write(self, target: Tensor, x: Tensor) -> None:
        """Each token gets one value and otherwise zeros, so the order of the sum changes no bit."""
        if self._clear:
            target.zero_()
        rows = self._masked(x.transpose(2, 3)).flatten(0, 2).to(target.dtype)
        target[0].index_add_(0, self.token.flatten(), rows)


def slot_groups(x: Tensor, cu_seqlens: Tensor | None, chunk: int, whole: bool) -> Iterator[Slots]:
    """The slots of `x [B, T, …]`, in groups to run one after another, or in one if `whole`.

    Padding each of many short sequences to a whole chunk would waste memory. So they are sorted by
    length and taken T / chunk at a time. The n-th longest has at most T / n tokens, so the host
    knows that later groups fit smaller chunks without reading `cu_seqlens`.
    """
    batch, length = x.shape[:2]
    count = sequence_count(x, cu_seqlens)
    size = max(batch * length // chunk, _FEW)
    if whole or count <= size:
        yield Slots(length, cu_seqlens, chunk, x.device)
    elif cu_seqlens is None:
        for first in range(0, count, size):
            yield _SomeRows(slice(first, first + size), length, x.device)
    else:
        lengths, order = cu_seqlens.diff().sort(descending=True, stable=True)
        for first in range(0, count, size):
            longest = int(lengths[first]) if lengths.is_cpu else length // (first + 1)
            sequences = order[first : first + size]
            yield _SomeSequences(sequences, cu_seqlens, length, longest, chunk, clear=first == 0)
