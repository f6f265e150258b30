import pytest
import torch

from eva_ops import eva_agg
from ops_common.testing._accuracy import differentiate

NO_MASKS = {"window_mask": None, "chunk_mask": None}


def test_values_worked_by_hand(backend, device):
    """With q = 0 each output is the mean of the values that its query sees."""
    v = torch.tensor([1.0, 2, 3, 4, 5], device=device).view(1, 1, 5, 1)
    rfa_v = torch.tensor([11.0, 20, 1000], device=device).view(1, 1, 3, 1)
    out = eva_agg(0 * v, v, v, rfa_v, rfa_v, window_size=2, chunks_per_window=1, backend=backend)
    assert out.flatten().tolist() == pytest.approx([1, 1.5, 7, 6, 12])


def with_window(call, window, chunk):
    q = call.arguments["q"]
    length, generator = q.shape[2], torch.Generator().manual_seed(0)
    return call.replace(
        rfa_k=call.arguments["rfa_k"][:, :, : length // chunk],
        rfa_v=call.arguments["rfa_v"][:, :, : length // chunk],
        window_mask=(torch.rand(1, 1, length, window, generator=generator) < 0.2).to(q.device),
        chunk_mask=call.arguments["chunk_mask"][..., : length // chunk],
        window_size=window,
        chunks_per_window=window // chunk,
    )


def test_a_ragged_last_window_with_masks(check, example, dtype):
    check("eva_agg", with_window(example("eva_agg", dtype, length=120), 64, 8))


def test_dense_masks_at_head_size_128(check, example):
    call = example("eva_agg", torch.bfloat16, length=200, key=128, value=128)
    check("eva_agg", with_window(call, 128, 16))


@pytest.mark.parametrize("absent", [["window_mask"], ["chunk_mask"], list(NO_MASKS)], ids=str)
def test_either_mask_may_be_absent(check, example, absent):
    check("eva_agg", example("eva_agg", length=120).replace(**dict.fromkeys(absent)))


@pytest.mark.parametrize("shared", list(NO_MASKS))
def test_either_mask_may_have_batch_one(check, example, shared):
    call = example("eva_agg", batch=2, length=60)
    check("eva_agg", call.replace(**{shared: call.arguments[shared][:1]}))


@pytest.mark.parametrize("masks", [{}, NO_MASKS], ids=["masks", "no_masks"])
def test_no_summaries(check, example, masks):
    call = example("eva_agg").replace(rfa_k=None, rfa_v=None, chunks_per_window=128, **masks)
    check("eva_agg", call)


@pytest.mark.parametrize("count", [0, 1, 17, 90])
def test_fewer_or_more_summaries_than_chunks(check, example, count):
    many = example("eva_agg", length=400).arguments
    summaries = {name: many[name][:, :, :count] for name in ("rfa_k", "rfa_v")}
    check("eva_agg", example("eva_agg", length=150).replace(**summaries, **NO_MASKS))


def test_a_chunk_mask_may_cover_summaries_that_are_not_there(check, example):
    call = example("eva_agg", length=150)
    check("eva_agg", call.replace(**{n: call.arguments[n][:, :, :17] for n in ("rfa_k", "rfa_v")}))


def test_a_row_that_sees_nothing_is_zero(check, example, backend):
    call, blind = example("eva_agg"), [0, 20, 70]
    for name in NO_MASKS:
        call.arguments[name][:, :, blind] = True
    check("eva_agg", call)
    results = differentiate(eva_agg, call.replace(backend=backend).arguments)
    assert not results["output0"][:, :, blind].any()
    assert not results["dq"][:, :, blind].any()


@pytest.mark.parametrize("sign", [1, -1])
def test_scores_far_from_zero(check, example, sign):
    """All scores are near ±200, where an unshifted exponential overflows or vanishes."""
    call = example("eva_agg").replace(**NO_MASKS)
    shifts = {"q": 6 * sign, "k": 6, "rfa_k": 6}
    check("eva_agg", call.replace(**{n: call.arguments[n] + x for n, x in shifts.items()}))


@pytest.mark.parametrize("length", [96, 110])
def test_summaries_that_no_query_sees_may_hold_nan(check, example, dtype, length):
    call = example("eva_agg", dtype, length=length).replace(**NO_MASKS)
    for name in ("rfa_k", "rfa_v"):
        call.arguments[name][:, :, (length - 1) // 48 * 12 :] = torch.nan
    check("eva_agg", call)
