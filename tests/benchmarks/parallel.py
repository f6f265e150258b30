"""Time one rank's share of a context-parallel call on this GPU, beside the plain op on its shard.

The rank is one of eight in PyTorch's fake process group, whose all-gather repeats the rank's own
data. So the times hold no network, and the result must be the plain op's on the shard repeated.
"""

import argparse
import dataclasses
import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from dplr_ops import chunk_rwkv7
from eva_ops import eva_attention
from ops_common.testing._accuracy import relative_error
from tests.benchmarks import dplr, eva, measure, wy
from tests.benchmarks.rows import Call, Tensors
from wy_ops import chunk_gated_delta_rule

RANKS = 8
ROWS: dict[str, Any] = {
    **{name: wy.ROWS[name] for name in ("G2", "G3", "G4")},
    "R3": dplr.ROWS["R3"],
    "R3 with 64 heads": dplr.Row(1, 32768, 64),
    "R3 with size 128": dplr.Row(1, 32768, 32, 128),
    "E1": eva.ROWS["E1"],
}


def _call(row: Any, inputs: Tensors, copies: int = 1, **options: Any) -> Call:
    """A call on a row of `copies` shards. Its documents repeat, shifted to cross the shards."""
    if isinstance(row, eva.Row):
        options |= {"window_size": row.window, "chunk_size": row.chunk}
        return Call(lambda: eva_attention(*inputs.values(), **options), inputs)
    if isinstance(row, dplr.Row):
        return dplr.rwkv7(row, inputs, functools.partial(chunk_rwkv7, **options))
    if row.document_ends:
        ends = [i * row.length + end - 800 for i in range(copies) for end in row.document_ends]
        row = dataclasses.replace(row, document_ends=(*ends, copies * row.length))
    return wy.delta_rule(row, inputs, functools.partial(chunk_gated_delta_rule, **options))


def _difference(
    row: Any, rank: int, results: Tensors, inputs: Tensors, d_outs: list[Tensor]
) -> float:
    """The worst result's, from the plain op's. The fake group sums none of EVA's gradients."""
    axis, names = (2, ["out", "dq"]) if isinstance(row, eva.Row) else (1, list(results))

    def repeated(x: Tensor) -> Tensor:
        part = row.checked_part(x).detach()
        return torch.cat([part] * RANKS, axis) if part.shape[axis] == row.length else part

    whole = {name: repeated(x).requires_grad_() for name, x in inputs.items()}
    expected = measure.step(_call(row, whole, RANKS), [repeated(x) for x in d_outs])
    errors = [
        relative_error(row.checked_part(results[name]), expected[name].chunk(RANKS, axis)[rank])
        for name in names
    ]
    return float(torch.tensor(errors).max())


def _times(call: Call, d_outs: list[Tensor]) -> list[float]:
    """The forward and the step, in a CUDA graph and then eager."""
    parts = measure.parts(call, d_outs)
    return [*map(measure.graphed, parts), *map(measure.median, parts)]


def sharded(row: Any, rank: int, inputs: Tensors, d_outs: list[Tensor], then: Any) -> Any:
    """The rank's difference from the plain op, and `then(call, d_outs)`."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=RANKS)
    try:
        call = _call(row, inputs, RANKS, cp_group=dist.group.WORLD)
        difference = _difference(row, rank, measure.step(call, d_outs), inputs, d_outs)
        return difference, then(call, d_outs)
    finally:
        dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser("python -m tests.benchmarks.parallel", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    names = parser.parse_args().rows
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a GPU, and PyTorch finds none")
    print("Each cell has the plain op's ms, the rank's, and their ratio.\n")
    print("| row | rank | forward | with backward | eager forward | with backward | difference |")
    print("| --- " * 7 + "|")
    for name in names:
        inputs, d_outs = (row := ROWS[name]).make_inputs("cuda")
        plain = _times(_call(row, inputs), d_outs)
        for rank in (0, RANKS - 1) if isinstance(row, eva.Row) else (RANKS // 2,):
            difference, times = sharded(row, rank, inputs, d_outs, _times)
            cells = [f"{a:.2f}, {b:.2f}, {b / a:.2f}×" for a, b in zip(plain, times, strict=True)]
            print(f"| {name} | {rank} | {' | '.join(cells)} | {difference:.1e} |", flush=True)


if __name__ == "__main__":
    main()
