"""How a contender's cost follows the length, and its error the likeness of the keys."""

import dataclasses
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ops_common.testing._accuracy import relative_error, tensors
from tests.benchmarks import measure
from tests.benchmarks.rows import Contender

ROWS = ("E1", "G1", "R1")
LENGTHS = (2048, 8192, 32768, 131072, 327680)
COSINES = (0, 0.5, 0.9, 0.99, 1)


def at_length(row: Any, contender: Contender, length: int, device: str = "cuda") -> dict[str, Any]:
    """A forward and backward of one sequence."""
    row = dataclasses.replace(row, batch=1, length=length)
    inputs, d_outs = row.make_inputs(device)
    call = contender(row, inputs)
    measure.step(call, d_outs)
    peak, time = measure.peak_mib(call, d_outs), measure.median(partial(measure.step, call, d_outs))
    del inputs, d_outs, call
    torch.cuda.empty_cache()
    return {"training_ms": time, "peak_mib": peak}


def correlated_keys(like: Tensor, cosine: float) -> Tensor:
    """Unit vectors as `[B, T, H, K]`. Any two of one head have about this cosine."""
    noise = normalize(torch.randn_like(like, dtype=torch.float32), dim=-1)
    return normalize(cosine**0.5 * noise[:, :1] + (1 - cosine) ** 0.5 * noise, dim=-1).to(like)


@torch.no_grad()
def at_cosine(
    row: Any, contender: Contender, cosine: float, device: str = "cuda"
) -> dict[str, Any]:
    """A delta rule's output error over 512 tokens, where each query is the key before it."""
    row = dataclasses.replace(row, batch=1, length=512)
    inputs = row.make_inputs(device)[0]
    inputs |= row.recalling(inputs, correlated_keys(inputs["k"], cosine))
    out = row.checked_part(tensors(contender(row, inputs).run())[0])
    wide = {name: row.checked_part(x).double() for name, x in inputs.items()}
    return {"error": relative_error(out, row.reference(wide).run())}


def points(row: Any) -> list[tuple[str, Any, float]]:
    """Each curve's name, function and argument. The likeliest to fail come last."""
    cosines = COSINES if hasattr(row, "recalling") else ()
    return [("cosines", at_cosine, x) for x in cosines] + [
        ("lengths", at_length, x) for x in LENGTHS
    ]
