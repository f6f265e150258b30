import functools
import importlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from eva_ops import _reference, eva_agg, eva_attention, eva_prep_kv
from ops_common.testing._accuracy import differentiate, measure, relative_error, require

same_bits = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


def ids(device, *rows):
    """Each row is a list of (id, count)."""
    return torch.tensor([[i for i, n in row for _ in range(n)] for row in rows], device=device)


def test_documents_worked_by_hand(backend, device):
    """With q = k = 0 every softmax is a mean."""
    v = torch.tensor([1.0, 2, 4, 8, 16, 32, 64], device=device).view(1, 1, 7, 1)
    zero, mu = 0 * v, torch.zeros(1, 1, device=device)
    call = functools.partial(
        eva_attention, zero, zero, v, mu, mu, window_size=4, chunk_size=2, backend=backend
    )
    # The second document owns token 1 of chunk 0, and chunk 1: its summaries are 2 and 6.
    out = call(doc_ids=ids(device, [(7, 1), (3, 5), (0, 1)]))
    assert out.flatten().tolist() == pytest.approx([1, 2, 3, 14 / 3, 8, 14, 0])
    # As a sequence it has a window of its own, tokens 1 to 4, with summaries 3 and 12.
    out = call(cu_seqlens=torch.tensor([0, 1, 6]))
    assert out.flatten().tolist() == pytest.approx([1, 2, 3, 14 / 3, 7.5, 47 / 3, 0])


@pytest.mark.parametrize(
    ("window", "chunk", "length"),
    [(48, 16, 150), (512, 256, 600), (64, 1, 150), (1, 1, 9), (35, 7, 110), (2**29, 16, 40)],
)
def test_windows_and_chunks(check, example, window, chunk, length):
    call = example("eva_attention", torch.bfloat16, length=length, key=64, value=64)
    check("eva_attention", call.replace(window_size=window, chunk_size=chunk))


def test_equals_the_two_ops_with_dense_masks(backend, example, device):
    call = example("eva_attention", length=150, group=2)
    doc_ids = ids(device, [(0, 5), (1, 61), (2, 1), (3, 80), (0, 3)])
    own = torch.nn.functional.pad(doc_ids[0], (0, 42))
    token = torch.arange(150, device=device)
    in_window = own[token[:, None] // 48 * 48 + token[:48]]
    of_chunk = own[3:152:4]

    def composed(q, k, v, mu, phi, window_size, chunk_size):
        hidden = own[:150] != of_chunk[token // 4]
        summaries = eva_prep_kv(k, v, mu, phi, hidden.view(1, 1, -1, 1), None, 4, backend=backend)
        masks = [((x != doc_ids.T) | (x == 0))[None, None] for x in (in_window, of_chunk)]
        return eva_agg(q, k, v, *summaries, *masks, None, 48, 12, backend=backend)

    fused = differentiate(eva_attention, call.replace(doc_ids=doc_ids, backend=backend).arguments)
    torch.testing.assert_close(fused, differentiate(composed, call.arguments), rtol=1e-4, atol=1e-4)


def test_rows_have_documents_of_their_own(check, example, device, dtype):
    doc_ids = ids(device, [(5, 30), (-2, 80), (5, 20)], [(1, 48), (0, 2), (1, 49), (2, 31)])
    check(
        "eva_attention",
        example("eva_attention", dtype, batch=2, length=130).replace(doc_ids=doc_ids),
    )


def test_left_padding_as_a_bool_mask_under_autocast(check, example, device):
    call = example("eva_attention", torch.bfloat16, batch=2, length=110)
    parameters = {n: call.arguments[n].float().view(1, 1, 1, 1, -1) for n in call.gates}
    mask = ids(device, [(0, 53), (1, 57)], [(0, 110)]).bool()
    with torch.autocast(device, torch.bfloat16):
        check("eva_attention", call.replace(doc_ids=mask, **parameters))


def test_nan_stays_in_its_document(backend, example, device):
    doc_ids = ids(device, [(0, 3), (1, 58), (2, 60), (3, 59)])
    call = example("eva_attention", torch.bfloat16, length=180, group=2)
    call = call.replace(doc_ids=doc_ids, backend=backend)
    clean = differentiate(eva_attention, call.arguments)
    for name in "qkv":
        call.arguments[name][:, :, :3] = torch.nan
    same_bits(differentiate(eva_attention, call.arguments), clean)

    spoilt = doc_ids[0] == 2
    for name in "qkv":
        call.arguments[name][:, :, spoilt] = torch.nan
    results = differentiate(eva_attention, call.arguments)
    for name in ("output0", "dq", "dk", "dv"):
        same_bits(results[name][:, :, ~spoilt], clean[name][:, :, ~spoilt])
        assert results[name][:, :, spoilt].isnan().all()


def test_the_future_changes_no_bit_of_the_past(backend, example):
    arguments = example("eva_attention", torch.bfloat16, length=130).arguments
    before = eva_attention(**arguments, backend=backend)
    for name in "qkv":
        arguments[name][:, :, 98:] *= -3
    same_bits(eva_attention(**arguments, backend=backend)[:, :, :98], before[:, :, :98])


@pytest.mark.parametrize("cosine", [0.9, 0.99, 1.0])
def test_repeated_tokens(backend, example, cosine):
    call = example("eva_attention", torch.bfloat16, length=512, key=64)
    k = call.arguments["k"]
    call = call.replace(k=cosine**0.5 * k[:, :, :1] + (1 - cosine) ** 0.5 * k, window_size=128)
    results = differentiate(eva_attention, call.replace(backend=backend).arguments)
    errors = {e.name: e for e in measure(results, _reference.eva_attention, call)}
    require([errors["output0"], errors["dk"], errors["dv"]])
    assert all(x.isfinite().all() for x in results.values())


def test_a_scaled_float16_loss_overflows_no_sooner_than_the_gradients(backend, example):
    """The summaries' gradients pass 65,504 here, but no token's does."""
    call = example("eva_attention", torch.float16, length=256, group=2, key=16, value=16)
    call = call.replace(q=call.arguments["q"] / 10, window_size=16, chunk_size=16)
    call = call.replace(**{n: call.arguments[n].float() for n in call.gates})
    small, large = (
        differentiate(
            eva_attention,
            call.replace(backend=backend).arguments,
            lambda i, x, size=size: torch.full_like(x, size),
        )
        for size in (1, 2048)
    )
    for name in ("dq", "dk", "dv", "dmu", "dphi"):
        assert relative_error(large[name].float() / 2048, small[name]) < 2e-3


@pytest.mark.parametrize("id_type", [torch.uint8, torch.int16, torch.uint16, torch.int32], ids=str)
def test_ids_of_any_integer_type(example, device, id_type):
    arguments = example("eva_attention", length=9).arguments
    doc_ids = ids(device, [(0, 2), (3, 3), (1, 4)])
    expected = eva_attention(**arguments, doc_ids=doc_ids)
    same_bits(eva_attention(**arguments, doc_ids=doc_ids.to(id_type)), expected)


def test_the_output_keeps_the_layout_of_q(backend, example):
    call = example("eva_attention", heads=2, length=20)
    q = call.arguments["q"].transpose(1, 2).contiguous().transpose(1, 2)
    assert eva_attention(**call.replace(q=q, backend=backend).arguments).stride() == q.stride()


@pytest.mark.parametrize("packed", [False, True])
def test_the_summaries_gradient_split_into_parts(check, example, monkeypatch, packed):
    module = importlib.import_module("eva_ops._kernels.grad_summaries")
    monkeypatch.setattr(module, "_LEAST_PART", 50)
    offsets = torch.tensor([0, 21, 230]) if packed else None
    check("eva_attention", example("eva_attention", length=230).replace(cu_seqlens=offsets))


def test_the_torch_backend_saves_memory_linear_in_the_length(example):
    def saved(length):
        sizes = []
        call = example("eva_attention", length=length)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: sizes.append(x.numel()) or x, lambda x: x
        ):
            differentiate(eva_attention, call.replace(backend="torch").arguments)
        return sum(sizes)

    assert saved(2000) < 4.1 * saved(500)


@given(
    chunk=st.integers(1, 9),
    per_window=st.integers(3, 12),
    runs=st.lists(st.tuples(st.integers(0, 2), st.integers(1, 60)), min_size=1, max_size=4),
    packing=st.sampled_from(["doc_ids", "cu_seqlens", None]),
    group=st.integers(1, 2),
)
def test_any_layout(check, example, device, chunk, per_window, runs, packing, group):
    # With only a query or two that see a second key, dq and dk can cancel to almost nothing.
    runs = [*runs, (1, 8)]
    offsets = torch.tensor([0] + [count for _, count in runs]).cumsum(0)
    call = example("eva_attention", length=int(offsets[-1]), group=group)
    layouts = {"doc_ids": ids(device, runs), "cu_seqlens": offsets}
    call = call.replace(window_size=chunk * per_window, chunk_size=chunk)
    check("eva_attention", call.replace(**{packing: layouts[packing]}) if packing else call)
