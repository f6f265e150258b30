"""Many short sequences on the PyTorch backend, which takes them in groups."""

import pytest
import torch

from ops_common.testing._op import Op

NAMES = ["chunk_gated_delta_rule", "wy_prepare", "chunk_dplr_delta_rule"]
LENGTHS = {
    "short": [3, 0, 1, 2, 7] * 15,
    "mixed": [2, 0, 5, 1] * 10 + [150, 33] + [1, 4, 9] * 10,
}


@pytest.fixture(params=NAMES)
def op(request, device):
    return Op(request.param, "torch", device, torch.float64)


def packed(op, lengths, spare=0, **sizes):
    example = op.example(length=sum(lengths) + spare, **sizes)
    return op.packed(example, 0, *torch.tensor(lengths).cumsum(0).tolist())


@pytest.mark.parametrize("lengths", LENGTHS.values(), ids=LENGTHS)
@pytest.mark.parametrize("readable", [True, False])
def test_accurate_when_packed(op, monkeypatch, lengths, readable):
    """Offsets on a GPU are not readable, and the groups then go by bounds on the lengths."""
    if not readable:
        monkeypatch.setattr(
            torch.Tensor,
            "is_cpu",
            property(lambda x: len(x) != len(lengths) and x.device.type == "cpu"),
        )
    op.check(packed(op, lengths, spare=3, key=8, value=5, group=2))


@pytest.mark.parametrize("length", [1, 3, 20])
def test_accurate_in_a_plain_batch(op, length):
    op.check(op.example(batch=70, length=length, key=8, value=5))


def test_a_nan_stays_in_its_sequence(op):
    example = packed(op, LENGTHS["mixed"], key=8, value=5)
    before = op.run(example)
    for x in example.operands.values():
        x[:, 2:7] = torch.nan
    after = op.run(example)
    for name in "output0", "dk", "dv":
        old, new = (x[name].tensor_split([2, 7], 1) for x in (before, after))
        assert new[1].isnan().all()
        torch.testing.assert_close(new[::2], old[::2], rtol=0, atol=0)


def cost(op, example):
    """Stands in for time and memory: the bytes allocated in all, and by one operation."""
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        op.run(example)
    sizes = [max(event.self_cpu_memory_usage, 0) for event in profile.events()]
    return sum(sizes), max(sizes)


@pytest.mark.parametrize("name", NAMES)
def test_sequences_of_three_cost_little_more_than_one_long_one(name):
    op = Op(name, "torch", "cpu", torch.float32)
    whole = op.example(length=900, key=32, value=32)
    if whole.states:
        whole = whole.replace(initial_state=None, output_final_state=False)
    long, short = cost(op, whole), cost(op, op.packed(whole, *range(0, 901, 3)))
    assert short[0] < 3 * long[0]
    assert short[1] < 3 * long[1]
