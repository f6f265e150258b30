"""How an op describes its inputs, so that checks written once can run on any op."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """What a check asks for. An op ignores the sizes that it does not have."""

    batch: int = 1
    length: int = 100
    heads: int = 1
    """The smaller head count, where an op has two."""
    group: int = 1
    """The larger head count is `heads * group`."""
    key: int = 32
    value: int = 32


@dataclass(frozen=True)
class Example:
    """One call of an op."""

    arguments: Mapping[str, Any]
    """By keyword. Every float tensor is differentiated."""
    _: dataclasses.KW_ONLY
    axes: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """For each tensor with a batch axis, a letter an axis: `b` batch, `t` tokens, others free."""
    output_axes: tuple[str, ...] = ()
    gates: tuple[str, ...] = ()
    """The tensors that may have any float type. Their gradients get a wider tolerance."""
    scale: str | None = None
    """The name of the scale argument."""
    states: tuple[str, ...] = ()
    """The tensors that may have any float type, and whose first axis counts sequences."""
    value: str = "v"
    """The operand whose type the first output has."""
    updated: tuple[str, ...] = ()
    """What the op updates in place. Each check copies these first, and asks for no gradients."""

    def replace(self, **arguments: Any) -> "Example":
        """The same call with some arguments changed or added."""
        return dataclasses.replace(self, arguments={**self.arguments, **arguments})

    @property
    def floats(self) -> dict[str, torch.Tensor]:
        return {name: x for name, x in self.arguments.items() if is_float(x)}

    @property
    def operands(self) -> dict[str, torch.Tensor]:
        others = self.gates + self.states
        return {name: x for name, x in self.floats.items() if name not in others}


def is_float(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def make_example(
    factory: Callable[[Sizes, torch.dtype], Example],
    sizes: Sizes,
    dtype: torch.dtype,
    device: torch.device | str,
    seed: int = 0,
) -> Example:
    """Call an op's example factory, seeded and with `device` as the default device."""
    with torch.random.fork_rng(), torch.device(device):
        torch.manual_seed(seed)
        return factory(sizes, dtype)
