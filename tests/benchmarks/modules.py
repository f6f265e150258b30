"""The convolution and the norms, as a share of the card's copy bandwidth, and beside fla's."""

import argparse
import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import wy_ops
from ops_common.testing._accuracy import relative_error
from tests.benchmarks import measure
from tests.benchmarks.rows import Call

TOKENS = 8, 4096


class Case(NamedTuple):
    ours: Callable[..., Tensor]
    fla: str
    """The module and name of fla's function."""
    rows: list[tuple[int, ...]]
    """The shapes, after `[B, T]`, of the inputs that have tokens."""
    parameters: list[tuple[int, ...]]
    options: dict[str, Any]

    def inputs(self, tokens: tuple[int, int], device: str) -> list[Tensor]:
        shapes = [(*tokens, *shape) for shape in self.rows] + self.parameters
        return [torch.randn(x, dtype=torch.bfloat16, device=device) for x in shapes]

    def call(self, function: Callable[..., Any], inputs: list[Tensor]) -> Call:
        leaves = {str(i): x.requires_grad_() for i, x in enumerate(inputs)}
        return Call(functools.partial(function, *inputs, **self.options), leaves)

    def passes(self) -> tuple[int, int]:
        """How many tensors like x the forward must move, and the forward and backward together."""
        return len(self.rows) + 1, 3 * len(self.rows) + 2


CASES: dict[str, Any] = {
    "causal_conv1d": Case(
        wy_ops.causal_conv1d,  # type: ignore[arg-type]
        "fla.modules.convolution:causal_conv1d",
        [(8192,)],
        [(8192, 4)],
        {"activation": "silu"},
    ),
    "rms_norm_gated": Case(
        wy_ops.rms_norm_gated,
        "fla.modules.fused_norm_gate:rms_norm_gated",
        [(32, 128), (32, 128)],
        [(128,)],
        {"bias": None},
    ),
    "l2norm": Case(wy_ops.l2norm, "fla.modules.l2norm:l2norm", [(32, 128)], [], {}),
}


def worst_error(case: Case, function: Callable[..., Any], inputs: list[Tensor]) -> float:
    """Over the output and the gradients, against the PyTorch backend in float64."""
    d_out = torch.randn_like(inputs[0])
    found = measure.step(case.call(function, inputs), [d_out])
    reference = functools.partial(case.ours, backend="torch")
    wide = case.call(reference, [x.detach().double() for x in inputs])
    expected = measure.step(wide, [d_out.double()])
    return measure.worst(relative_error(found[n], x) for n, x in expected.items())


def main() -> None:
    parser = argparse.ArgumentParser("python -m tests.benchmarks.modules", description=__doc__)
    parser.add_argument("--no-peers", action="store_true", help="leave out fla")
    args = parser.parse_args()
    measure.require_gpu(parser)

    bandwidth = measure.ceilings()["bytes_per_ms"]
    print(f"{torch.cuda.get_device_name()}, copying {bandwidth / 1e9:.2f} TB/s\n")
    print("| op | | ms | of copy bandwidth | worst error |\n" + "| --- " * 5 + "|")
    for name, case in CASES.items():
        functions = {"ours": case.ours}
        if not args.no_peers:
            module, attribute = case.fla.split(":")
            functions["fla"] = getattr(importlib.import_module(module), attribute)
        for contender, function in functions.items():
            inputs = case.inputs(TOKENS, "cuda")
            parts = measure.parts(case.call(function, inputs), [torch.randn_like(inputs[0])])
            times = [min(measure.medians(part)) for part in parts]
            floors = [count * inputs[0].nbytes / bandwidth for count in case.passes()]
            shares = "/".join(f"{x / ms:.0%}" for x, ms in zip(floors, times, strict=True))
            error = worst_error(case, function, case.inputs((1, TOKENS[1]), "cuda"))
            cells = "/".join(f"{ms:.3f}" for ms in times)
            print(f"| {name} | {contender} | {cells} | {shares} | {error:.1e} |", flush=True)


if __name__ == "__main__":
    main()
