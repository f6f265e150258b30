"""How a contender's cost follows the length, and its error the likeness of the keys."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ops_common.testing._accuracy import relative_error, tensors
from tests.benchmarks import measure
from tests.benchmarks.rows import Contender

# These have one sequence already, so that the peers need compile little more.
ROWS = ("E1", "G2", "R3")
LENGTHS = (2048, 8192, 32768, 131072, 327680)
COSINES = (0, 0.5, 0.9, 0.99, 1)


def at_length(row: Any, contender: Contender, length: int, device: str = "cuda") -> dict[str, Any]:
    """A forward and backward of one sequence."""
    row = dataclasses.replace(row, length=length)
    inputs, d_outs = row.make_inputs(device)
    call = contender(row, inputs)
    measure.step(call, d_outs)
    peak, time = measure.peak_mib(call, d_outs), measure.median(measure.parts(call, d_outs)[1])
    return {"training_ms": time, "peak_mib": peak}


def prime(row: Any, contender: Contender) -> None:
    """Compile for the short lengths, while the other processes do too."""
    for length in (x for x in LENGTHS if x < row.length):
        short = dataclasses.replace(row, length=length)
        inputs, d_outs = short.make_inputs("cuda")
        measure.step(contender(short, inputs), d_outs)


def correlated_keys(like: Tensor, cosine: float) -> Tensor:
    """Unit vectors as `[B, T, H, K]`. Any two of one head have about this cosine."""
    noise = normalize(torch.randn_like(like, dtype=torch.float32), dim=-1)
    return normalize(cosine**0.5 * noise[:, :1] + (1 - cosine) ** 0.5 * noise, dim=-1).to(like)


@torch.no_grad()
def at_cosine(
    row: Any, contender: Contender, cosine: float, device: str = "cuda"
) -> dict[str, Any]:
    """A delta rule's error in the first 512 outputs, where each query is the key before it."""
    inputs = row.make_inputs(device)[0]
    inputs |= row.recalling(inputs, correlated_keys(inputs["k"], cosine))
    out = row.checked_part(tensors(contender(row, inputs).run())[0])[:, :512]
    wide = {name: row.checked_part(x)[:, :512].double() for name, x in inputs.items()}
    return {"error": relative_error(out, row.reference(wide).run())}


# Each point's curve, function and argument.
POINTS: list[tuple[str, Any, float]] = [("cosines", at_cosine, x) for x in COSINES]
POINTS += [("lengths", at_length, x) for x in LENGTHS]


def applies(curve: str, row: Any) -> bool:
    return curve == "lengths" or hasattr(row, "recalling")
