"""The benchmark's arithmetic, and that its contenders compute the same thing."""

import pytest
import torch

from tests.benchmarks import __main__ as command
from tests.benchmarks import eva

SMALL = eva.Row(1, 256, heads=2, head_size=32, window=64, chunk=2, document_ends=(5, 150, 256))


def test_work_counts_the_pairs_that_are_seen():
    # The second document's queries see 1, then 1 + 1 and 2 + 1 keys; the first sees 1.
    row = eva.Row(1, 4, heads=1, head_size=1, window=2, chunk=2, document_ends=(1, 4))
    assert row.work() == {"forward": (4 * 7, 32), "training": (14 * 7, 96)}


def test_the_floor_is_the_slower_of_arithmetic_and_memory():
    fast_memory = command.floor(eva.ROWS["E1"], {"flops_per_ms": 788e9, "bytes_per_ms": 3.02e9})
    assert fast_memory == pytest.approx({"forward_ms": 1.35, "training_ms": 4.73}, abs=0.01)
    slow_memory = command.floor(eva.ROWS["E1"], {"flops_per_ms": 788e9, "bytes_per_ms": 2**28})
    assert slow_memory == {"forward_ms": 4, "training_ms": 12}


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("contender", [eva.composed, eva.flex])
def test_contenders_agree(contender, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    inputs = {name: x.detach().float() for name, x in eva.make_inputs(SMALL, "cpu")[0].items()}
    call = contender(SMALL, inputs)
    for leaf in call.leaves.values():
        leaf.requires_grad_(False)
    torch.testing.assert_close(call.run(), eva.fused(SMALL, inputs).run())


def test_the_table_shows_failures_and_nan():
    good = {"forward_ms": [2, 1], "training_ms": [3, 4], "peak_mib": 5, "first_call_s": 6}
    good["errors"] = {"out": 1e-3, "dq": 1e-3, "dk": float("nan")}
    row = {"floor": {"f": 0.5, "t": 2}, "results": {"a": good, "b": {"failure": "no memory"}}}
    lines = command.table({"rows": {"E1": row}}).splitlines()
    assert lines[3] == "| E1 | a | 1.00 | 3.00 | 5 | 6 | 1.0e-03 | nan |"
    assert lines[4] == "| E1 | b | failed: no memory |"
