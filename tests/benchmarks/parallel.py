"""Time one rank's share of a context-parallel call on this GPU, beside the plain op on its shard.

The rank is one of eight in PyTorch's fake process group, whose all-gather repeats the rank's own
data. So the times hold no network, and the result must be the plain op's on the shard repeated.
EVA's ranks differ in their work, so a second table times each in turn, under both layouts.
"""

import argparse
import dataclasses
import functools
import statistics
from typing import Any, get_args

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from dplr_ops import chunk_rwkv7
from eva_ops import cp_shard, eva_attention
from eva_ops._layouts import Layout, parts_per_rank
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
    row: Any, layout: Layout, results: Tensors, inputs: Tensors, d_outs: list[Tensor]
) -> float:
    """The worst result's, from the plain op's. The fake group sums none of EVA's gradients."""
    axis, names = (2, ["out", "dq"]) if isinstance(row, eva.Row) else (1, list(results))

    def repeated(x: Tensor) -> Tensor:
        checked = row.checked_part(x).detach()
        if checked.shape[axis] != row.length:
            return checked
        parts = checked.chunk(parts_per_rank(layout), axis)
        return torch.cat([part for part in parts for _ in range(RANKS)], axis)

    whole = {name: repeated(x).requires_grad_() for name, x in inputs.items()}
    expected = measure.step(_call(row, whole, RANKS), [repeated(x) for x in d_outs])
    own = functools.partial(cp_shard, cp_group=dist.group.WORLD, dim=axis, cp_layout=layout)
    errors = [relative_error(row.checked_part(results[x]), own(expected[x])) for x in names]
    return measure.worst(errors)


def _times(call: Call, d_outs: list[Tensor]) -> list[float]:
    """The forward and the step, in a CUDA graph and then eager."""
    parts = measure.parts(call, d_outs)
    return [*map(measure.graphed, parts), *map(measure.median, parts)]


def sharded(
    row: Any,
    rank: int,
    inputs: Tensors,
    d_outs: list[Tensor],
    then: Any,
    layout: Layout = "contiguous",
) -> Any:
    """The rank's difference from the plain op, and `then(call, d_outs)`."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=RANKS)
    try:
        options = {"cp_layout": layout} if isinstance(row, eva.Row) else {}
        call = _call(row, inputs, RANKS, cp_group=dist.group.WORLD, **options)
        difference = _difference(row, layout, measure.step(call, d_outs), inputs, d_outs)
        return difference, then(call, d_outs)
    finally:
        dist.destroy_process_group()


def print_balance(row: eva.Row, inputs: Tensors, d_outs: list[Tensor], timer: Any) -> None:
    """Each rank's times under each layout, and the slowest rank's over their mean."""
    _print_header("layout")
    for layout in get_args(Layout):
        table = []
        for rank in range(RANKS):
            difference, times = sharded(row, rank, inputs, d_outs, timer, layout)
            _print_row(layout, rank, *(f"{x:.2f}" for x in times), f"{difference:.1e}")
            table.append(times)
        ratios = (max(times) / statistics.mean(times) for times in zip(*table, strict=True))
        _print_row(layout, "slowest/mean", *(f"{x:.2f}×" for x in ratios), "")


def _print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def _print_header(first: str) -> None:
    times = "forward", "with backward", "eager forward", "with backward"
    _print_row(first, "rank", *times, "difference")
    _print_row(*["---"] * 7)


def main() -> None:
    parser = argparse.ArgumentParser("python -m tests.benchmarks.parallel", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    names = parser.parse_args().rows
    measure.require_gpu(parser)
    print("Each cell has the plain op's ms, the rank's, and their ratio.\n")
    _print_header("row")
    for name in names:
        inputs, d_outs = (row := ROWS[name]).make_inputs("cuda")
        plain = _times(_call(row, inputs), d_outs)
        for rank in (0, RANKS - 1) if isinstance(row, eva.Row) else (RANKS // 2,):
            difference, times = sharded(row, rank, inputs, d_outs, _times)
            cells = [f"{a:.2f}, {b:.2f}, {b / a:.2f}×" for a, b in zip(plain, times, strict=True)]
            _print_row(name, rank, *cells, f"{difference:.1e}")
    for name in names:
        if isinstance(row := ROWS[name], eva.Row):
            print(f"\n{name}: each rank's ms, under both layouts.\n")
            print_balance(row, *row.make_inputs("cuda"), _times)


if __name__ == "__main__":
    main()
