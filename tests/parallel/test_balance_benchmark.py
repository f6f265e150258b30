"""The benchmark's table of EVA's ranks, with a stand-in for the GPU's timer."""

import torch.distributed as dist

from tests.benchmarks import eva, parallel


def test_every_rank_is_checked_and_timed_under_both_layouts(capsys):
    row = eva.Row(1, 16, heads=2, head_size=16, window=8, chunk=2)
    parallel.print_balance(row, *row.make_inputs("cpu"), lambda *_: [1 + dist.get_rank(), 1, 1, 1])
    _, _, *lines = (x.strip("| ").split(" | ") for x in capsys.readouterr().out.splitlines())
    for layout in "contiguous", "zigzag":
        *ranks, summary = (cells for name, *cells in lines if name == layout)
        assert [cells[0] for cells in ranks] == list("01234567")
        assert max(float(cells[-1]) for cells in ranks) < 1e-3
        assert summary[:3] == ["slowest/mean", "1.78×", "1.00×"]
