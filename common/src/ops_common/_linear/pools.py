"""State pools: their checks, and reading and writing one in PyTorch with no host synchronisation.

A sequence reads its initial state from one slot, and is *padding* if that slot is negative or
`pad_slot_id`. It is *faulty* if one of its slots lies past the pool or belongs to another sequence
too, if its accepted or new tokens do not fit its row of `state_indices`, or if a token's parent
does not come before it.

On the CPU a faulty sequence raises an error. On a GPU the host does not wait to find out, so the
sequence writes nothing and its output is NaN. Unlike a device assertion, that keeps a server's
other requests alive. Padding and empty sequences write nothing, so their slots never conflict.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ops_common._linear.problem import check_sequences, state_shape
from ops_common._runtime.aliasing import guard_aliases, is_expanded
from ops_common._runtime.checks import FLOAT, IDS, OFFSETS, check_integer, check_shape, check_type
from ops_common._runtime.dispatch import needs_gradient
from ops_common._runtime.dtensor import Results, on_local_shards
from ops_common._runtime.varlen import sequence_count, sequence_lengths

NO_GRADIENT = "there are no gradients with state_indices, since the pool is updated in place"


class PoolIndices(NamedTuple):
    """All are None when `initial_state` is not a pool."""

    state_indices: Tensor | None = None
    num_accepted_tokens: Tensor | None = None
    has_initial_state: Tensor | None = None
    parents: Tensor | None = None
    pad_slot_id: int | None = None


NO_POOL = PoolIndices()


def pool_indices(
    state_indices: Any,
    num_accepted_tokens: Any,
    has_initial_state: Any,
    parents: Any,
    pad_slot_id: Any,
) -> PoolIndices:
    """From a caller's arguments. `check_indices` checks the tensors."""
    if pad_slot_id is not None:
        pad_slot_id = check_integer("pad_slot_id", pad_slot_id, -(2**31), 2**31 - 1)
        # Negative indices are padding anyway.
        pad_slot_id = None if pad_slot_id < 0 or state_indices is None else pad_slot_id
    return PoolIndices(state_indices, num_accepted_tokens, has_initial_state, parents, pad_slot_id)


def updatable(pool: Tensor) -> Tensor:
    """The pool, once it is known to be safe to update."""
    if needs_gradient([pool]):
        raise ValueError(
            f"initial_state must not require a gradient, got one that does: {NO_GRADIENT}"
        )
    guard_aliases(pool)
    return pool


def on_local_problem(
    run: Callable[[Any, PoolIndices], Results],
    p: Any,
    indices: PoolIndices,
    axes: dict[str, str],
    leader: str,
) -> Results:
    """`on_local_shards` for `run(p, indices)`. `axes` are the problem's in a call with no pool."""
    if indices.state_indices is not None:
        axes = axes | {"initial_state": "s" + axes["initial_state"][1:]}
        axes |= {"state_indices": "nm", "parents": "nm"}
        axes |= {"num_accepted_tokens": "n", "has_initial_state": "n"}

    def with_local(record: Any, local: dict[str, Tensor]) -> Any:
        return record._replace(**{name: x for name, x in local.items() if name in record._fields})

    named = p._asdict() | indices._asdict()
    return on_local_shards(
        lambda local: run(with_local(p, local), with_local(indices, local)),
        *({name: named[name] for name in axes}, axes, leader),
    )


def check_indices(indices: PoolIndices, rows: Tensor, cu_seqlens: Tensor | None) -> None:
    """All but their values, for a call on `rows [B, T, …]`."""
    state_indices = indices.state_indices
    sequences = sequence_count(rows, cu_seqlens)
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
    given = None if state_indices is None else list(state_indices.shape)
    if indices.has_initial_state is not None:
        if state_indices is None:
            raise ValueError("has_initial_state needs state_indices, got None")
        check_type("has_initial_state", indices.has_initial_state, IDS, rows.device)
        check_shape("has_initial_state", indices.has_initial_state, "N", [sequences])
    for name, layout, axes in (("num_accepted_tokens", "N", 1), ("parents", "N, n", 2)):
        if (x := getattr(indices, name)) is not None:
            if given is None or len(given) != 2:
                raise ValueError(f"{name} needs state_indices [N, n], got {given}")
            check_type(name, x, OFFSETS, rows.device)
            check_shape(name, x, layout, given[:axes])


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


def check_slots(pool: Any, indices: PoolIndices, rows: Tensor, cu_seqlens: Tensor | None) -> None:
    """Raise for a faulty sequence, if the indices are on the CPU."""
    if indices.state_indices is not None and indices.state_indices.is_cpu:
        Requests(pool.shape[0], indices, sequence_lengths(rows, cu_seqlens)).check()


class Requests:
    """Each sequence's `start` slot in a pool of `size`, and whether it is `faulty` or `live`."""

    def __init__(self, size: int, indices: PoolIndices, lengths: Any) -> None:
        state_indices: Any = indices.state_indices
        slots = (state_indices if state_indices.dim() == 2 else state_indices[:, None]).long()
        if indices.pad_slot_id is not None:
            slots = slots.masked_fill(slots == indices.pad_slot_id, -1)
        self.slots, self._resumes = slots, indices.has_initial_state
        depth = slots.shape[1]
        column = slots.new_zeros(len(slots))
        if indices.num_accepted_tokens is not None:
            column = indices.num_accepted_tokens.long() - 1
        self.start = slots.gather(1, column.clamp(0, depth - 1)[:, None])[:, 0]
        self._faults = {
            f"state_indices must be below the pool's {size} slots": (slots >= size).any(1),
            f"num_accepted_tokens must be from 1 to {depth}": (column < 0) | (column >= depth),
        }
        if state_indices.dim() == 2:
            rule = f"a sequence must have at most the {depth} tokens that state_indices allows"
            self._faults[rule] = torch.zeros_like(self.start) + lengths > depth
        self.parents = None
        """Each token's, made safe to index with even where it is faulty or unused."""
        if indices.parents is not None:
            token = torch.arange(depth, device=slots.device)
            self.parents = indices.parents.long().clamp(min=-1).minimum(token - 1)
            used = token < (torch.zeros_like(self.start) + lengths)[:, None]
            rule = "parents must give each token -1 or an earlier token"
            self._faults[rule] = ((self.parents != indices.parents) & used).any(1)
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

    def fill_idle(self, x: Tensor, owner: Tensor, used: Tensor) -> Tensor:
        """`x`, with zeros where its `owner` is padding and NaN where that is faulty.

        `owner` and `used` have the first axes of `x`. What is not `used` belongs to no sequence.
        """
        rest = [1] * (x.dim() - owner.dim())
        x = x.masked_fill(~self.live[owner].view(*owner.shape, *rest), 0)
        faulty = self.faulty[owner] & used
        return x.masked_fill(faulty.view(*faulty.shape, *rest), torch.nan)

    def read(self, pool: Tensor) -> Tensor:
        states = pool[self.start.clamp(0, pool.shape[0] - 1)]
        if self._resumes is None:
            return states
        return states.where(self._resumes.bool().view(-1, *[1] * (states.dim() - 1)), 0)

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
