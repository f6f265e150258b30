"""`cu_seqlens`."""

import itertools
import subprocess
import sys

import pytest
import torch

from ops_common.testing._accuracy import cotangent


def rows(x, axes, start, stop):
    return x.narrow(axes.index("t"), start, stop - start)


def per_token(example, results, start, stop):
    """The outputs and gradients that have a row for each token, cut to these tokens."""
    axes = {f"output{i}": a for i, a in enumerate(example.output_axes)}
    axes |= {f"d{name}": a for name, a in example.axes.items()}
    return {n: rows(x, axes[n], start, stop) for n, x in results.items() if "t" in axes.get(n, "")}


def change(example, start, stop, edit):
    copies = {n: x.clone() for n, x in example.floats.items() if "t" in example.axes.get(n, "")}
    for name, x in copies.items():
        edit(rows(x, example.axes[name], start, stop))
    return example.replace(**copies)


@pytest.mark.parametrize(
    ("offsets", "length", "offset_type"),
    [
        ([0, 128, 128, 256], 256, torch.int32),
        ([0, 0, 1], 1, torch.int64),
        ([0, 100], 128, torch.int32),
        ([0, 1, 3, 62, 63, 170, 170], 171, torch.int64),
        ([0, 0], 20, torch.int32),
    ],
    ids=str,
)
def test_accurate(packed_op, pack, offsets, length, offset_type):
    example = pack(packed_op.example(torch.bfloat16, length=length), offsets, offset_type)
    if offsets[-1]:
        packed_op.check(example)
    rest = per_token(example, packed_op.run(example), offsets[-1], length)
    assert not any(x.any() for x in rest.values())


def test_each_sequence_gets_what_it_would_alone(packed_op, pack):
    offsets = [0, 7, 110, 165]
    example = pack(packed_op.example(length=165), offsets)
    results = packed_op.run(example)
    for n, (start, stop) in enumerate(itertools.pairwise(offsets)):

        def part(x, axes, n=n, start=start, stop=stop):
            return rows(x, axes, start, stop) if "t" in axes else x[n : n + 1]

        def incoming(index, x, part=part):
            return part(cotangent(index, results[f"output{index}"]), example.output_axes[index])

        parts = {name: part(example.arguments[name], a) for name, a in example.axes.items()}
        alone = example.replace(cu_seqlens=None, **parts)
        expected = per_token(alone, packed_op.run(alone, incoming=incoming), 0, stop - start)
        actual = per_token(example, results, start, stop)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "edit", [torch.Tensor.neg_, lambda x: x.fill_(torch.nan)], ids=["other_values", "nan"]
)
def test_changing_one_sequence_changes_no_bit_of_another(packed_op, pack, edit, same_bits):
    example = pack(packed_op.example(torch.bfloat16, length=200), [0, 61, 130, 195])
    changed = change(change(example, 61, 130, edit), 195, 200, edit)
    before, after = packed_op.run(example), packed_op.run(changed)
    for span in (0, 61), (130, 200):
        same_bits(per_token(example, after, *span), per_token(example, before, *span))
    old, new = (per_token(example, x, 61, 130)["output0"] for x in (before, after))
    assert not torch.equal(old, new)


def test_offsets_may_be_edited_in_place(packed_op, pack, same_bits):
    example = pack(packed_op.example(length=70), [0, 10, 70])
    packed_op.call(**example.arguments)
    example.arguments["cu_seqlens"][1] = 55
    same_bits(packed_op.run(example), packed_op.run(pack(example, [0, 55, 70])))


def test_offsets_may_be_strided_and_on_the_cpu(packed_op, pack, same_bits):
    example = packed_op.example(length=70)
    offsets = torch.tensor([0, -1, 55, -1, 70])[::2]
    example = pack(example, [0, 55, 70])
    same_bits(packed_op.run(example.replace(cu_seqlens=offsets)), packed_op.run(example))


@pytest.mark.parametrize(
    ("offsets", "error"),
    [
        (torch.tensor([0, 60, 50, 100]), ValueError),
        (torch.tensor([1, 100]), ValueError),
        (torch.tensor([0, 101]), ValueError),
        (torch.tensor([[0, 100]]), ValueError),
        (torch.tensor([], dtype=torch.int32), ValueError),
        (torch.tensor([0.0, 100.0]), TypeError),
        ([0, 100], TypeError),
    ],
    ids=["decreasing", "late_start", "too_long", "matrix", "empty", "float", "list"],
)
def test_bad_offsets(packed_op, offsets, error):
    example = packed_op.example(length=100)
    example = example.replace(cu_seqlens=offsets, **dict.fromkeys(example.states))
    with pytest.raises(error, match="cu_seqlens"):
        packed_op.call(**example.arguments)


def test_offsets_need_a_batch_of_one(packed_op, pack):
    with pytest.raises(ValueError, match=r"cu_seqlens.*batch.*2"):
        packed_op.run(pack(packed_op.example(batch=2), [0, 100]))


BAD_OFFSETS_ON_A_GPU = """
import pkgutil, sys, torch, opregistry
from ops_common.testing import Sizes, make_example
name, backend = sys.argv[1:]
factory = pkgutil.resolve_name(opregistry.spec(name).example)
example = make_example(factory, Sizes(), torch.bfloat16, "cuda")
offsets = torch.tensor([0, 900, 50], device="cuda")
example = example.replace(**dict.fromkeys(example.states))
opregistry.get(name)(**example.arguments, cu_seqlens=offsets, backend=backend)
torch.cuda.synchronize()
"""


@pytest.mark.gpu
def test_bad_offsets_on_a_gpu_trip_a_device_assertion(packed_op):
    command = [sys.executable, "-c", BAD_OFFSETS_ON_A_GPU, packed_op.name, packed_op.backend]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode != 0
    assert "cu_seqlens must start at 0" in result.stdout + result.stderr
