"""State pools: their checks, and reading and writing one in PyTorch with no host synchronisation.

A sequence reads its initial state from one slot, and is *padding* if that slot is negative. It is
*faulty* if one of its slots lies past the pool or belongs to another sequence too, or if its
accepted or new tokens do not fit its row of `state_indices`.

On the CPU a faulty sequence raises an error. On a GPU the host does not wait to find out, so the
sequence writes nothing and its output is NaN. Unlike a device assertion, that keeps a server's
other requests alive. Padding and empty sequences write nothing, so their slots never conflict.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ops_common._linear.problem import check_sequences, state_shape
from ops_common._runtime.checks import FLOAT, OFFSETS, check_shape, check_type


class PoolIndices(NamedTuple):
    """Both are None when `initial_state` is not a pool."""

    state_indices: Tensor | None
    num_accepted_tokens: Tensor | None


NO_POOL = PoolIndices(None, None)


def with_pool_axes(axes: dict[str, str], indices: PoolIndices) -> dict[str, str]:
    """A problem's `tensor_axes`, for a call that may have a pool."""
    if indices.state_indices is None:
        return axes
    pool = "s" + axes["initial_state"][1:]
    return axes | {"initial_state": pool, "state_indices": "nm", "num_accepted_tokens": "n"}


def with_local(record: Any, local: dict[str, Tensor]) -> Any:
    """A problem or `PoolIndices`, with those of the `local` shards that are its own."""
    return record._replace(**{name: x for name, x in local.items() if name in record._fields})


def check_indices(indices: PoolIndices, rows: Tensor, cu_seqlens: Tensor | None) -> None:
    """All but their values, for a call on `rows [B, T, …]`."""
    state_indices, num_accepted_tokens = indices
    sequences = rows.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    if state_indices is not None:
        check_type("state_indices", state_indices, OFFSETS, rows.device)
        if state_indices.dim() != 2:
            check_shape("state_indices", state_indices, "N", [sequences])
        else:
            check_shape("state_indices", state_indices, "N, n", [sequences, None])
            least = max(rows.shape[1], 1) if cu_seqlens is None else 1
            if state_indices.shape[1] < least:
                raise ValueError(
                    f"state_indices must have a slot for each of {least} tokens, "
                    f"got {state_indices.shape[1]}"
                )
    if num_accepted_tokens is not None:
        if state_indices is None or state_indices.dim() != 2:
            given = None if state_indices is None else list(state_indices.shape)
            raise ValueError(f"num_accepted_tokens needs state_indices [N, n], got {given}")
        check_type("num_accepted_tokens", num_accepted_tokens, OFFSETS, rows.device)
        check_shape("num_accepted_tokens", num_accepted_tokens, "N", [sequences])


def is_expanded(x: Tensor) -> bool:
    """Whether several of its elements are one in memory, so that it cannot be updated in place."""
    return any(size > 1 and stride == 0 for size, stride in zip(x.shape, x.stride(), strict=True))


def check_pool(pool: Any, device: torch.device, layout: str, sizes: list[Any]) -> None:
    """`layout` and `sizes` are those of one slot."""
    if pool is None:
        raise ValueError("initial_state must be the pool that state_indices indexes, got None")
    check_type("initial_state", pool, FLOAT, device)
    check_shape("initial_state", pool, f"slots, {layout}", [None, *sizes])
    if pool.shape[0] == 0 or is_expanded(pool):
        raise ValueError(
            "initial_state must be a pool with at least one slot and no expanded axis, "
            f"got shape {list(pool.shape)} and strides {list(pool.stride())}"
        )


def check_states(p: Any, indices: PoolIndices, heads: str) -> None:
    """All but the values of a problem's `cu_seqlens` and states, pooled or not."""
    pooled = indices.state_indices is not None
    check_sequences(p._replace(initial_state=None) if pooled else p, heads)
    check_indices(indices, p.v, p.cu_seqlens)
    if pooled:
        _, *sizes = state_shape(p.k, p.v, p.cu_seqlens, p.state_v_first)
        layout = f"{heads}, " + ("V, K" if p.state_v_first else "K, V")
        check_pool(p.initial_state, p.v.device, layout, sizes)


def _shares_a_slot(slots: Tensor) -> Tensor:
    """For `[N, n]`: whether a row has a slot, other than a negative one, that another has too."""
    ordered, places = slots.flatten().sort(stable=True)
    owners = places // slots.shape[1]
    first, last = (torch.searchsorted(ordered, slots, right=right) for right in (False, True))
    return ((owners[first] != owners[last - 1]) & (slots >= 0)).any(1)


class Requests:
    """Each sequence's `start` slot in a pool of `size`, and whether it is `faulty` or `live`."""

    def __init__(
        self, size: int, state_indices: Any, num_accepted_tokens: Tensor | None, lengths: Any
    ) -> None:
        slots = state_indices if state_indices.dim() == 2 else state_indices[:, None]
        self.slots = slots = slots.long()
        depth = slots.shape[1]
        column = slots.new_zeros(len(slots))
        if num_accepted_tokens is not None:
            column = num_accepted_tokens.long() - 1
        self.start = slots.gather(1, column.clamp(0, depth - 1)[:, None])[:, 0]
        self._faults = {
            f"state_indices must be below the pool's {size} slots": (slots >= size).any(1),
            f"num_accepted_tokens must be from 1 to {depth}": (column < 0) | (column >= depth),
        }
        if state_indices.dim() == 2:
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
        # A scatter cannot skip rows, so the other sequences repeat the write of one that is due.
        # If none is, one slot is rewritten with its own contents.
        source = torch.where(due, torch.arange(len(due), device=due.device), due.byte().argmax())
        target = slots[source].clamp(0, pool.shape[0] - 1)
        # The kernel writes to a pool made under `inference_mode` from outside it too.
        with torch.inference_mode(pool.is_inference()), torch.no_grad():
            pool[target] = torch.where(due.any(), states[source].to(pool.dtype), pool[target])
