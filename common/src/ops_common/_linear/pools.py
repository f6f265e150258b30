"""State pools: their checks, and reading and writing one in PyTorch with no host synchronisation.

A sequence *starts* from one slot. It is padding if that slot is negative. It is *faulty* if a slot
of its lies past the pool or is another sequence's too, or if its accepted or new tokens do not fit
its row of slots. On the CPU that is an error. On a GPU, which the host does not wait for, it writes
nothing and its output is NaN: unlike a device assertion, that leaves a server's other requests
alive. Padding and empty sequences write nothing, so they share no slot with anyone.
"""

from typing import Any

import torch
from torch import Tensor

from ops_common._linear.operator import check_sequences, state_shape
from ops_common._runtime.checks import FLOAT, OFFSETS, check_shape, check_type


def check_states(p: Any, indices: Any, accepted: Any, heads: str) -> None:
    """All but the values of a problem's offsets and states, pooled or not."""
    pool, device = p.initial, p.v.device
    check_sequences(p.k, p.v, p.cu_seqlens, pool if indices is None else None, p.v_first, heads)
    sequences, *sizes = state_shape(p.k, p.v, p.cu_seqlens, p.v_first)
    if indices is not None:
        check_type("state_indices", indices, OFFSETS, device)
        if indices.dim() != 2:
            check_shape("state_indices", indices, "N", [sequences])
        else:
            check_shape("state_indices", indices, "N, n", [sequences, None])
            least = max(p.v.shape[1], 1) if p.cu_seqlens is None else 1
            if indices.shape[1] < least:
                raise ValueError(
                    f"state_indices must have a slot for each of {least} tokens, "
                    f"got {indices.shape[1]}"
                )
        if pool is None:
            raise ValueError("initial_state must be the pool that state_indices indexes, got None")
        check_type("initial_state", pool, FLOAT, device)
        layout = f"slots, {heads}, " + ("V, K" if p.v_first else "K, V")
        check_shape("initial_state", pool, layout, [None, *sizes])
        axes = zip(pool.shape, pool.stride(), strict=True)
        if pool.shape[0] == 0 or any(size > 1 and stride == 0 for size, stride in axes):
            raise ValueError(
                "initial_state must be a pool with at least one slot and no expanded axis, "
                f"got shape {list(pool.shape)} and strides {list(pool.stride())}"
            )
    if accepted is not None:
        if indices is None or indices.dim() != 2:
            given = None if indices is None else list(indices.shape)
            raise ValueError(f"num_accepted_tokens needs state_indices [N, n], got {given}")
        check_type("num_accepted_tokens", accepted, OFFSETS, device)
        check_shape("num_accepted_tokens", accepted, "N", [sequences])


def _shares_a_slot(slots: Tensor) -> Tensor:
    """For `[N, n]`: whether a row has a slot, other than a negative one, that another has too."""
    ordered, places = slots.flatten().sort(stable=True)
    owners = places // slots.shape[1]
    first, last = (torch.searchsorted(ordered, slots, right=right) for right in (False, True))
    return ((owners[first] != owners[last - 1]) & (slots >= 0)).any(1)


class Requests:
    """Where each sequence stands with a pool of `size` slots. The fields are `[N]`."""

    def __init__(self, size: int, indices: Tensor, accepted: Tensor | None, lengths: Any) -> None:
        self.slots = slots = (indices if indices.dim() == 2 else indices[:, None]).long()
        depth = slots.shape[1]
        column = torch.zeros_like(slots[:, :1]) if accepted is None else accepted[:, None] - 1
        self.start = slots.gather(1, column.long().clamp(0, depth - 1))[:, 0]
        self._faults = {
            f"state_indices must be below the pool's {size} slots": (slots >= size).any(1),
            f"num_accepted_tokens must be from 1 to {depth}": ((column < 0) | (column >= depth))[
                :, 0
            ],
        }
        if indices.dim() == 2:
            rule = f"a sequence must have at most the {depth} tokens that state_indices allows"
            self._faults[rule] = torch.zeros_like(self.start) + lengths > depth
        writes = (self.start >= 0) & (torch.zeros_like(self.start) + lengths > 0)
        rule = "state_indices must give each sequence slots of its own"
        self._faults[rule] = _shares_a_slot(slots.where(writes[:, None], -1).contiguous())
        self.faulty = torch.stack(list(self._faults.values())).any(0) & (self.start >= 0)
        self.live = (self.start >= 0) & ~self.faulty

    def check(self) -> None:
        """Raise for a fault. This reads the values, so it is for the CPU."""
        for rule, broken in self._faults.items():
            if found := (broken & self.faulty).nonzero()[:, 0].tolist():
                rows = (f"sequence {n} with slots {self.slots[n].tolist()}" for n in found[:2])
                raise ValueError(f"{rule}, got otherwise for {' and '.join(rows)}")

    def read(self, pool: Tensor) -> Tensor:
        return pool[self.start.clamp(0, pool.shape[0] - 1)]

    def write(self, pool: Tensor, column: int, states: Tensor, due: Tensor) -> None:
        """Store the states of the live sequences that are `due`, at this column's slots."""
        slots = self.slots[:, column]
        due = due & self.live & (slots >= 0)
        # The other sequences repeat one that is due. If none is, a slot gets its own contents.
        source = torch.where(due, torch.arange(len(due), device=due.device), due.byte().argmax())
        target = slots[source].clamp(0, pool.shape[0] - 1)
        # The kernel writes to a pool made under `inference_mode` from outside it too.
        with torch.inference_mode(pool.is_inference()), torch.no_grad():
            pool[target] = torch.where(due.any(), states[source].to(pool.dtype), pool[target])
