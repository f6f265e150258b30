"""What the benchmark needs of a row and of a contender."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

from torch import Tensor

NINE_DOCUMENTS = (5003, 5710, 14001, 14130, 16555, 27011, 28000, 31001, 32768)

Tensors = dict[str, Tensor]


class Call(NamedTuple):
    run: Callable[[], Tensor | tuple[Tensor, ...]]
    leaves: Tensors
    """What the backward differentiates, if there is one. Those named like inputs are checked."""
    sources: Tensors | None = None
    """The op's inputs, if the leaves were computed from them. These are then checked instead."""


Contender = Callable[..., Call]
"""Takes the row and its inputs."""


class Row(Protocol):
    def work(self) -> dict[str, tuple[float, float]]:
        """The least FLOPs and bytes, of the `forward` and of `training`."""

    def make_inputs(self, device: str) -> tuple[Tensors, list[Tensor]]:
        """The op's tensors, and the outputs' gradients."""

    def checked_part(self, x: Tensor) -> Tensor:
        """The few heads of an input or a result on which errors are measured."""

    def reference(self, inputs: Tensors) -> Call:
        """The op on the PyTorch backend."""

    def variations(self) -> dict[str, Callable[[Tensors], object]]:
        """In-place changes to the inputs, after each of which the call is timed again."""

    def contenders(self, peers: bool, upstream: Path | None) -> dict[str, Contender]:
        """Ours, with `peers` the installed ones, and those whose files are in `upstream`."""
