"""The benchmark's arithmetic, and that its contenders compute the same thing."""

import dataclasses
import functools
import json
import math
import os
import pkgutil
import sys
import time
import types

import pytest
import torch

from dplr_ops import chunk_kda
from tests.benchmarks import __main__ as command
from tests.benchmarks import (
    changing,
    charts,
    curves,
    dplr,
    eva,
    kda,
    measure,
    modules,
    parallel,
    prefill,
    schedule,
    wy,
)
from wy_ops import chunk_gated_delta_rule, compat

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
    inputs = {name: x.detach().float() for name, x in SMALL.make_inputs("cpu")[0].items()}
    call = contender(SMALL, inputs)
    for leaf in call.leaves.values():
        leaf.requires_grad_(False)
    torch.testing.assert_close(call.run(), eva.fused(SMALL, inputs).run())


@pytest.mark.parametrize(
    ("row", "floor"),
    [("W1", (0.36, 0.89)), ("G1", (0.27, 0.71)), ("G3", (0.06, 0.14)), ("R1", (0.62, 1.78))],
)
def test_the_delta_rules_floor_is_its_bytes(row, floor):
    times = command.floor(command.ROWS[row], {"flops_per_ms": 788e9, "bytes_per_ms": 3.02e9})
    assert tuple(times.values()) == pytest.approx(floor, abs=0.005)


@pytest.mark.parametrize(
    ("row", "contender"),
    [
        (wy.Row(1, 128, 4, 8, 16, document_ends=(5, 128)), wy.delta_rule),
        (wy.PrepareRow(2, 128, 4, 4, 16), wy.prepare),
        (wy.PrepareRow(2, 128, 4, 4, 16), functools.partial(wy.from_parts, module=compat)),
        (dplr.Row(2, 70, 3, 16), dplr.rwkv7),
        (dplr.Row(2, 70, 3, 16, bounded=False), dplr.rwkv7),
    ],
)
def test_the_checked_heads_depend_on_no_others(row, contender):
    inputs, d_outs = row.make_inputs("cpu")
    errors = measure.errors(row, measure.step(contender(row, inputs), d_outs), inputs, d_outs)
    assert len(errors) == len(inputs) + len(d_outs)
    assert max(errors.values()) < 6e-3


@pytest.mark.parametrize(
    "row",
    [
        wy.Row(1, 1024, 2, 2, 16, document_ends=(900, 1024)),
        dplr.Row(1, 8, 2, 16),
        eva.Row(1, 64, heads=2, head_size=16, window=32),
    ],
)
def test_a_fake_rank_gets_the_repeated_rows_result(row):
    difference, _ = parallel.sharded(row, 4, *row.make_inputs("cpu"), lambda *args: None)
    assert difference < 1e-3


@pytest.mark.parametrize("cosine", [0, 0.9, 1])
def test_correlated_keys_have_their_cosine(cosine):
    keys = curves.correlated_keys(torch.empty(1, 200, 1, 256), cosine)[0, 1:, 0]
    assert (keys[1:] * keys[:-1]).sum(1).mean() == pytest.approx(cosine, abs=0.02)


@pytest.mark.parametrize(
    ("row", "contender"),
    [(wy.Row(2, 9, 2, 4, 16), wy.delta_rule), (dplr.Row(2, 9, 3, 16), dplr.rwkv7)],
)
def test_the_error_on_correlated_keys_is_against_float64(row, contender):
    assert 1e-4 < curves.at_cosine(row, contender, 0.9, "cpu")["error"] < 3e-3


def test_a_block_mask_in_slabs_is_the_whole_one():
    def sees(batch, head, query, key):
        return (key <= query) & (key >= query // 1000 * 1000)

    whole = eva.create_block_mask(sees, None, None, 4500, 4600, "cpu")
    found = eva.block_mask(sees, 4500, 4600, "cpu")
    torch.testing.assert_close(found.as_tuple()[2:10], whole.as_tuple()[2:10])


@pytest.fixture
def packed_peers(monkeypatch):
    """Our ops behind the interfaces of FlashInfer and cuDNN."""

    def packed(op, q, k, v, g, beta, **options):
        assert g.dtype == beta.dtype == torch.float32
        assert all(x.is_contiguous() for x in (q, k, v, g, beta))
        return op(*(x[None] for x in (q, k, v, g, beta)), **options)[0][0]

    def flashinfer(q, k, v, g, beta, *, max_seqlen, backend, **options):
        assert max_seqlen == options["cu_seqlens"].diff().max()
        return packed(chunk_gated_delta_rule, q, k, v, g.log(), beta, **options)

    def cudnn(op, q, k, v, g, beta, cu_seqlens):
        assert q.shape == k.shape == v.shape
        return packed(op, q, k, v, g, beta, cu_seqlens=cu_seqlens), None

    prefill = types.SimpleNamespace(chunk_gated_delta_rule=flashinfer)
    ops = types.SimpleNamespace(
        gated_delta_net=functools.partial(cudnn, chunk_gated_delta_rule),
        kimi_delta_attention=functools.partial(cudnn, chunk_kda),
    )
    monkeypatch.setitem(sys.modules, "flashinfer.gdn_prefill", prefill)
    monkeypatch.setitem(sys.modules, "cudnn.linear_attention.ops", ops)


GATED = wy.Row(2, 80, 4, 8, 16)
DOCUMENTS = wy.Row(1, 128, 4, 8, 16, document_ends=(5, 128))


@pytest.mark.parametrize(
    ("row", "contender", "checked"),
    [
        (GATED, wy.flashinfer, "out"),
        (DOCUMENTS, functools.partial(wy.flashinfer, norm=False), "out"),
        (GATED, wy.cudnn, "out dq dk dv dg dbeta"),
        (DOCUMENTS, wy.cudnn, "out dq dk dv dg dbeta"),
        (kda.Row(2, 80, 6, 16), kda.cudnn, "out dq dk dv dg dbeta dA_log ddt_bias"),
        (kda.Row(2, 80, 6, 16, -5.0), kda.cudnn, "out dq dk dv dg dbeta dA_log ddt_bias"),
    ],
)
def test_ready_made_inputs_give_the_rows_results(row, contender, checked, packed_peers, tmp_path):
    errors = measure.warm_up(row, contender, True, str(tmp_path), "cpu")["errors"]
    assert list(errors) == checked.split()
    assert all(error < 1e-2 for error in errors.values())


@pytest.mark.parametrize(
    ("contender", "keys"),
    [(wy.flashinfer, {"forward_ms"}), (wy.cudnn, {"forward_ms", "training_ms", "threaded_ms"})],
)
def test_a_variation_reaches_ready_made_inputs(contender, keys, packed_peers, monkeypatch):
    def size(function):
        found = function()
        return float((found["out"] if isinstance(found, dict) else found).norm())

    monkeypatch.setattr(measure, "median", size)
    monkeypatch.setattr(measure, "peak_mib", lambda *args: 1)
    result = measure.costs(GATED, contender, "cpu")
    assert result["variations"]["g = 0"].keys() == keys
    assert ("peak_mib" in result) == ("training_ms" in keys)
    assert all(result["variations"]["g = 0"][key] > result[key] for key in keys)


def test_a_nan_outside_the_checked_heads_shows():
    def contender(row, inputs):
        call, poison = wy.delta_rule(row, inputs), torch.zeros(8, 1, dtype=torch.bfloat16)
        poison[-1] = math.nan
        return call._replace(run=lambda: call.run() + poison)

    errors, _ = measure.check(GATED, contender, "cpu")
    assert [name for name, error in errors.items() if math.isnan(error)] == ["out"]


def test_a_contender_waits_for_memory(monkeypatch, tmp_path):
    lengths = []

    def contender(row, inputs):
        lengths.append(row.length)
        if len(lengths) in (1, 3):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return wy.delta_rule(row, inputs)

    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    assert measure.warm_up(DOCUMENTS, contender, True, str(tmp_path), "cpu")["errors"]["out"] < 6e-3
    assert lengths == [32, 32, 128, 128]


@pytest.mark.parametrize(("row", "peers"), [("G1", 2), ("K2", 0), ("R1", 0)])
def test_absent_peers_are_left_out(row, peers, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name == "flashinfer")
    assert len(command.ROWS[row].contenders(True, None)) == 1 + peers
    assert len(command.ROWS[row].contenders(False, None)) == 1


def test_the_slow_peers_start_first_and_the_quick_ones_share_a_process():
    names = "ours", "FlashQLA", "fla", "FlashInfer"
    entries = [schedule.Entry(name, row, None, False, {}) for row in "12" for name in names]
    found = [" ".join(x.name + x.row for x in group) for group in schedule.groups(entries)]
    slow = ["fla1", "fla2", "FlashQLA1", "FlashQLA2"]
    assert found == [*slow, "ours1", "FlashInfer1 FlashInfer2", "ours2"]


@pytest.mark.parametrize(
    ("timeout", "job", "failure"),
    [(600, (os._exit, 1), "its process ended"), (0.1, (time.sleep, 600), "out of time")],
)
def test_a_worker_survives_an_error_but_not_a_crash_or_a_stall(timeout, job, failure, tmp_path):
    worker = schedule.Worker([], str(tmp_path))
    with worker.pool:
        assert worker.call(600, int, "x")["failure"].startswith("ValueError")
        assert worker.call(600, dict, {"a": 1}) == {"a": 1}
        assert worker.call(timeout, *job) == {"failure": failure}
        assert worker.call(600, dict) == {"failure": "its process ended"}


FORWARD_ONLY = {"forward_ms": [1], "first_call_s": 2, "errors": {"out": 1e-3}}
NAN_GRADIENT = FORWARD_ONLY | {"training_ms": [3], "errors": {"out": 1e-3, "dq": math.nan}}
PARTIAL = {
    "floor": {"forward_ms": 0.5, "training_ms": 2},
    "results": {"a": FORWARD_ONLY, "b": NAN_GRADIENT, "c": {}},
}


def test_the_table_leaves_blank_what_was_not_measured():
    assert command.table({"rows": {"K2": PARTIAL}}).splitlines()[3:] == [
        "| K2 | a | 1.00 |  |  |  | 2 | 1.0e-03 |  |",
        "| K2 | b | 1.00 | 3.00 |  |  | 2 | 1.0e-03 | nan |",
        "| K2 | c | not run |",
    ]


def test_charts_mark_a_missing_backward_and_nan():
    forward, training = charts.times({"K1": {"results": {"a": {}}}, "K2": PARTIAL}).axes
    assert [x.get_text().strip() for x in forward.texts] == ["1.00", "1.00"]
    assert [x.get_text().strip() for x in training.texts] == ["forward only", "3.00, gives NaN"]
    assert [bar.get_center()[1] for bar in training.patches] == pytest.approx([1])
    assert forward.get_ylim() == training.get_ylim()


def test_the_times_are_redrawn_from_a_report(tmp_path, monkeypatch):
    (report := tmp_path / "report.json").write_text(json.dumps({"rows": {"K2": PARTIAL}}))
    monkeypatch.setattr(sys, "argv", ["charts", str(report), str(tmp_path)])
    charts.main()
    assert {x.name for x in tmp_path.iterdir()} == {"report.json", "times.png"}


def test_charts_leave_out_what_failed(tmp_path):
    lengths = [{"at": 2048, "training_ms": 1, "peak_mib": 2}, {"at": 8192, "failure": "no memory"}]
    good = {"forward_ms": [2, 1], "training_ms": [3, 4], "lengths": lengths}
    floor = {"forward_ms": 0.5, "training_ms": 2}
    rows = {"E1": {"floor": floor, "results": {"a": good, "b": {"failure": "no memory"}}}}
    assert [[bar.get_width() for bar in x.patches] for x in charts.times(rows).axes] == [[1], [3]]
    (axes,) = charts.lines(rows, "lengths", "tokens", {"peak_mib": "MiB"}).axes
    assert [line.get_xydata().tolist() for line in axes.lines] == [[[2048, 2]]]
    charts.draw(rows, tmp_path)
    assert {x.stem for x in tmp_path.iterdir()} == {"times", "lengths"}


def test_the_table_shows_failures_and_nan():
    good = {"forward_ms": [2, 1], "training_ms": [3, 4], "peak_mib": 5, "first_call_s": 6}
    good["threaded_ms"] = [9]
    good["errors"] = {"out": 1e-3, "dq": 1e-3, "dk": float("nan")}
    good["variations"] = {"g = 0": {"forward_ms": [7], "training_ms": [8], "threaded_ms": [9]}}
    row = {"floor": {"f": 0.5, "t": 2}, "results": {"a": good, "b": {"failure": "no memory"}}}
    lines = command.table({"rows": {"E1": row}}).splitlines()
    assert lines[3] == "| E1 | a | 1.00 | 3.00 | 9.00 | 5 | 6 | 1.0e-03 | nan |"
    assert lines[4] == "| E1 | a, g = 0 | 7.00 | 8.00 | 9.00 |  |  |  |  |"
    assert lines[5] == "| E1 | b | failed: no memory |"


@pytest.mark.parametrize("name", changing.OPS)
def test_a_call_at_a_changing_length_is_packed_and_trains(name, monkeypatch):
    monkeypatch.setattr(changing, "_MANY", 40)
    changing._inputs.cache_clear()
    call, d_outs = changing.packed_call(name, 23, "cpu")
    assert call.run.keywords["cu_seqlens"].tolist() == [0, 4, 11, 23]
    results = measure.step(call, d_outs)
    assert results["out"].shape[changing.OPS[name][1]] == 23
    assert all(x.isfinite().all() for x in results.values())


def test_a_worker_imports_from_a_checkout_or_a_folder(tmp_path):
    for name, folder in ("first", "checkout/packages/a/src"), ("second", "plain"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / f"{name}.py").write_text(f"NAME = {folder!r}")
    with schedule.start_worker([tmp_path / "checkout", tmp_path / "plain"]) as worker:
        found = worker.map(pkgutil.resolve_name, ["first:NAME", "second:NAME"])
    assert found == ["checkout/packages/a/src", "plain"]


@pytest.mark.parametrize(
    ("name", "passes"), [("causal_conv1d", (2, 5)), ("rms_norm_gated", (3, 8))]
)
def test_a_modules_floor_and_error(name, passes):
    case = modules.CASES[name]
    assert case.passes() == passes
    assert 1e-4 < modules.worst_error(case, case.ours, case.inputs((1, 9), "cpu")) < 6e-3


@pytest.mark.parametrize("name", ["G4", "R1", "K1"])
def test_the_prefills_compute_the_same_output(name):
    row, function = prefill.ROWS[name]
    ends = {"document_ends": (5, 70)} if name == "G4" else {"batch": 2}
    row = dataclasses.replace(row, length=70, head_size=16, **ends)
    plain, *others = (call()[0] for call in prefill.calls(row, function, "cpu").values())
    assert len(others) == 3
    for out in others:
        torch.testing.assert_close(out, plain)
