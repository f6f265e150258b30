"""What a pool, checkpoints and batch invariance each cost a chunked op's forward."""

import argparse
import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch

from dplr_ops import chunk_kda, chunk_rwkv7
from ops_common.testing._accuracy import relative_error
from tests.benchmarks import dplr, kda, measure, wy
from wy_ops import chunk_gated_delta_rule

_GATED = functools.partial(chunk_gated_delta_rule, use_qk_l2norm_in_kernel=True)
ROWS: dict[str, tuple[Any, Callable[..., Any]]] = {
    **{name: (wy.ROWS[name], _GATED) for name in ("G1", "G2", "G3", "G4")},
    **{name: (dplr.ROWS[name], chunk_rwkv7) for name in ("R1", "R3")},
    "K1": (kda.ROWS["K1"], functools.partial(chunk_kda, **kda.ROWS["K1"].options)),
}


def calls(row: Any, function: Callable[..., Any], device: str) -> dict[str, Callable[[], Any]]:
    """The first is the one that the others are compared with. All start from zero states."""
    inputs = {name: x.detach() for name, x in row.make_inputs(device)[0].items()}
    ends = getattr(row, "document_ends", ())
    offsets = torch.tensor([0, *ends], device=device) if ends else None
    call = functools.partial(function, **inputs, cu_seqlens=offsets, output_final_state=True)
    states = torch.zeros_like(call()[1])
    plain = functools.partial(call, initial_state=states)
    slots = 2 * torch.arange(len(states), device=device)
    return {
        "plain": plain,
        "pool": functools.partial(
            call, initial_state=torch.cat([states, states]), state_indices=slots
        ),
        "checkpoint_every=1024": functools.partial(plain, checkpoint_every=1024),
        "batch_invariant": functools.partial(plain, batch_invariant=True),
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m tests.benchmarks.prefill", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    args = parser.parse_args()
    measure.require_gpu(parser)

    print(f"{torch.cuda.get_device_name()}\n")
    print("| row | call | ms | of plain | output differs by |\n" + "| --- " * 5 + "|")
    for name in args.rows:
        variants = calls(*ROWS[name], "cuda")
        expected = variants["plain"]()[0]
        errors = {
            variant: relative_error(call()[0], expected) for variant, call in variants.items()
        }
        # The calls take turns, since the card's clock drifts by more than a pool costs.
        rounds = [{x: measure.median(call) for x, call in variants.items()} for _ in range(3)]
        times = {
            variant: statistics.median(each[variant] for each in rounds) for variant in variants
        }
        for variant, ms in times.items():
            cells = (
                name,
                variant,
                f"{ms:.3f}",
                f"{ms / times['plain']:.3f}",
                f"{errors[variant]:.1e}",
            )
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
