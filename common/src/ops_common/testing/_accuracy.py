"""Errors as ‖x − ref‖ / ‖ref‖, against a float64 reference on the same rounded inputs."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ops_common.testing._examples import Example, is_float

# Outputs, gradients, and gradients of gates.
TOLERANCES = {
    torch.bfloat16: (6e-3, 1e-2, 2e-2),
    torch.float16: (3e-3, 5e-3, 1e-2),
    torch.float32: (1e-4, 1e-4, 1e-3),
    torch.float64: (1e-11, 1e-11, 1e-10),
}


@dataclass(frozen=True)
class Error:
    name: str
    value: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.value <= self.tolerance

    def __str__(self) -> str:
        sign = "<=" if self.passed else "ABOVE"
        return f"{self.name:12} {self.value:.1e} {sign} {self.tolerance:.0e}"


def relative_error(x: Tensor, reference: Tensor) -> float:
    """NaN if `x` holds one, and infinite if the shapes differ.

    A reference of exactly zero is a gradient whose terms all cancel (q's at length 1). Examples
    make those terms of size 1, so the error is then measured against 1 for each element.
    """
    if x.shape != reference.shape:
        return math.inf
    reference = reference.to(x.device, torch.float64)
    size = reference.norm().item() or math.sqrt(max(x.numel(), 1))
    return float((x.double() - reference).norm()) / float(size)


def tensors(result: Any) -> list[Tensor]:
    """An op's outputs as a list."""
    return [result] if isinstance(result, Tensor) else [x for x in result if x is not None]


def cotangent(index: int, output: Tensor) -> Tensor:
    """A seeded gradient for an output. Its values are exact in every float type."""
    generator = torch.Generator().manual_seed(index)
    values = torch.randn(output.shape, generator=generator, dtype=torch.float32, device="cpu")
    return values.mul(32).round().div(32).to(output)


def differentiate(
    function: Callable[..., Any],
    arguments: Mapping[str, Any],
    incoming: Callable[[int, Tensor], Tensor] = cotangent,
) -> dict[str, Tensor]:
    """The outputs as `output0`, …, and the gradient of each float tensor `x` as `dx`."""
    leaves = {name: x.detach().requires_grad_() for name, x in arguments.items() if is_float(x)}
    outputs = tensors(function(**{**arguments, **leaves}))
    live = {i: x for i, x in enumerate(outputs) if x.requires_grad}
    grads = torch.autograd.grad(
        list(live.values()),
        list(leaves.values()),
        [incoming(i, x) for i, x in live.items()],
        materialize_grads=True,
    )
    results = {f"output{i}": x.detach() for i, x in enumerate(outputs)}
    return results | {f"d{name}": grad for name, grad in zip(leaves, grads, strict=True)}


def evaluate(function: Callable[..., Any], example: Example, **options: Any) -> dict[str, Tensor]:
    """`differentiate`, or only the outputs of an op that updates its arguments."""
    if not example.updated:
        return differentiate(function, example.arguments, **options)
    copies = {name: copy.deepcopy(example.arguments[name]) for name in example.updated}
    outputs = tensors(function(**{**example.arguments, **copies}))
    return {f"output{i}": x for i, x in enumerate(outputs)}


def _for_reference(x: Any, device: str) -> Any:
    if not isinstance(x, Tensor):
        return x
    return x.to(device, torch.float64 if is_float(x) else x.dtype).contiguous()


def measure(
    results: Mapping[str, Tensor],
    reference: Callable[..., Any],
    example: Example,
    device: str = "cpu",
) -> list[Error]:
    """The errors of `differentiate`'s results. The coarsest operand type sets the tolerances."""
    arguments = {name: _for_reference(x, device) for name, x in example.arguments.items()}
    expected = evaluate(reference, example.replace(**arguments))
    output, gradient, gate = max(TOLERANCES[x.dtype] for x in example.operands.values())
    tolerances = {f"d{name}": gate if name in example.gates else gradient for name in arguments}
    return [
        Error(name, relative_error(results[name], x), tolerances.get(name, output))
        for name, x in expected.items()
    ]


def compare(
    function: Callable[..., Any], reference: Callable[..., Any], example: Example
) -> list[Error]:
    """The error of each output and gradient, with `name`, `value`, `tolerance` and `passed`."""
    return measure(evaluate(function, example), reference, example)


def require(errors: list[Error]) -> None:
    if not all(error.passed for error in errors):
        raise AssertionError("\n".join(["errors against float64:", *map(str, errors)]))


def assert_alike(results: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    """Two float32 implementations gave the same results to `differentiate`."""
    if results.keys() != expected.keys():
        raise AssertionError(f"expected {list(expected)}, got {list(results)}")
    require([Error(name, relative_error(results[name], x), 1e-4) for name, x in expected.items()])


def assert_accurate(
    function: Callable[..., Any], reference: Callable[..., Any], example: Example
) -> None:
    """Raise `AssertionError` unless every output and gradient is within its tolerance."""
    require(compare(function, reference, example))
