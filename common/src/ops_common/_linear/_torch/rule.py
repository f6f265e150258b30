"""A delta rule's PyTorch backend: all chunks at once, with a loop only for the state."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from ops_common._linear._torch.checkpoints import CheckpointWriter
from ops_common._linear._torch.chunks import Slots, slot_groups
from ops_common._linear.context_parallel import ContextParallel, scan_across
from ops_common._linear.problem import Backward, Forward

Step = Callable[[int, Tensor], tuple[Tensor, Tensor]]
"""From a slot and the state that enters it, to its chunk's updates and the state that leaves it."""


class ChunkedRule(abc.ABC):
    """A rule's tensors for some slots, as `[B, slots, H, chunk, …]`.

    `forward` and `backward` are the two functions that `Chunked` asks of a backend.
    """

    CHUNK: ClassVar[int]

    def __init__(self, p: Any, slots: Slots) -> None:
        self.slots, self.v = slots, slots.gather(p.v)

    @abc.abstractmethod
    def step(self, v: Tensor) -> Step:
        """The forward's step. Under context parallelism, `v` may be wider than `self.v`."""

    @abc.abstractmethod
    def reverse_step(self, do: Tensor) -> Step:
        """The step of the state's gradient, which goes through the slots backwards."""

    @abc.abstractmethod
    def output(self, states: Tensor, updates: Tensor, /) -> Tensor:
        """From each chunk's incoming state, and the updates of `step`."""

    @abc.abstractmethod
    def gradients(
        self, do: Tensor, states: Tensor, updates: Tensor, d_states: Tensor, d_updates: Tensor, /
    ) -> dict[str, Tensor]:
        """Those of the problem's inputs by name, from the results of both scans."""

    def _scan(
        self, values: Tensor, h_in: Tensor, cp: ContextParallel | None, reverse: bool
    ) -> tuple[Tensor, ...]:
        """For each slot, the state that enters, the updates and the state that leaves."""
        slots, order = self.slots, -1 if reverse else 1
        starts, ends = (slots.closes, slots.first) if reverse else (slots.opens, slots.last)

        def scan(values: Tensor, h_in: Tensor) -> tuple[Tensor, ...]:
            step = self.reverse_step(values) if reverse else self.step(values)
            state, results = h_in[: values.shape[0]], []
            for slot in range(slots.count)[::order]:
                incoming = slots.restart(slot, state, h_in, starts)
                updates, state = step(slot, incoming)
                results.append((incoming, updates, state))
            return tuple(torch.stack(x, 1) for x in zip(*results[::order], strict=True))

        return scan_across(cp, scan, values, h_in, ends, reverse)

    @classmethod
    def forward(cls, call: Forward) -> None:
        p, checkpoints = call.p, CheckpointWriter(call)
        for slots in slot_groups(p.v, p.cu_seqlens, cls.CHUNK, whole=call.cp is not None):
            x, h_in = cls(p, slots), slots.read_states(p, p.initial_state)
            states, updates, outgoing = x._scan(x.v, h_in, call.cp, reverse=False)
            slots.write(call.out, x.output(states, updates))
            slots.write_states(p, call.final_state, outgoing, slots.last)
            checkpoints.keep(checkpoints.rows(slots), outgoing)
        checkpoints.finish()

    @classmethod
    def backward(cls, call: Backward) -> None:
        p = call.p
        for slots in slot_groups(p.v, p.cu_seqlens, cls.CHUNK, whole=call.cp is not None):
            cls(p, slots)._backward(call)

    def _backward(self, call: Backward) -> None:
        """A method of its own, so that one group's tensors are freed before the next is made."""
        p, slots, do = call.p, self.slots, self.slots.gather(call.d_out)
        h_in, dh_in = (slots.read_states(p, h) for h in (p.initial_state, call.d_final_state))
        states, updates, _ = self._scan(self.v, h_in, call.cp, reverse=False)
        d_states, d_updates, d_incoming = self._scan(do, dh_in, call.cp, reverse=True)
        for name, grad in self.gradients(do, states, updates, d_states, d_updates).items():
            slots.write(getattr(call.grads, name), grad)
        slots.write_states(p, call.grads.initial_state, d_incoming, slots.first)
