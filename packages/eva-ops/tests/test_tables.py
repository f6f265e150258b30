"""Every entry of the config table: compiled for its cards, and run."""

import functools

import pytest
import torch

import eva_ops
from eva_ops import _examples, _reference
from eva_ops._configs import TABLE
from ops_common._runtime import gpu
from ops_common.testing import Sizes, assert_accurate, make_example
from ops_common.testing._accuracy import differentiate, measure, require
from ops_common.testing._offline import compiling_for, defects, offline_cases

KEYS = sorted({key for tier in TABLE.tiers for key in tier.entries})
TYPES = {2: [torch.bfloat16, torch.float16], 4: [torch.float32]}
VARIANTS = ["plain", "documents", "masks"]


def calls(variant, dtype, width, device, length, window, group):
    """The ops and examples that launch every kernel in this variant."""
    sizes = Sizes(length=length, group=group, key=width, value=width)
    names = ["eva_prep_kv", "eva_agg"] if variant == "masks" else ["eva_attention"]
    for name in names:
        call = make_example(getattr(_examples, name), sizes, dtype, device)
        if name == "eva_attention":
            call = call.replace(window_size=window, chunk_size=2)
        if name == "eva_agg":
            mask = torch.rand(1, 1, length, window, generator=torch.Generator().manual_seed(0))
            call = call.replace(
                window_mask=(mask < 0.2).to(device),
                window_size=window,
                chunks_per_window=window // 2,
            )
        if variant == "documents":
            ends = torch.tensor([3, 30, length - 41, length - 2])
            ids = torch.searchsorted(ends, torch.arange(length), right=True) % 4
            call = call.replace(doc_ids=ids[None].to(device))
        yield name, call


OFFLINE = offline_cases(TABLE, VARIANTS)


@pytest.mark.offline
@pytest.mark.parametrize(("card", "itemsize", "width", "variant"), OFFLINE.values(), ids=OFFLINE)
def test_compiles_within_shared_memory(card, itemsize, width, variant):
    cases = list(calls(variant, TYPES[itemsize][0], width, "cpu", 100, 32, group=2))
    if variant != "masks":
        cases.append(next(calls("masks", TYPES[itemsize][0], width, "cpu", 100, 32, group=2)))
    with compiling_for(card) as kernels:
        for name, call in cases:
            differentiate(getattr(eva_ops, name), call.replace(backend="triton").arguments)
    launched = {kernel.name.replace("_eva_", "eva.") for kernel in kernels}
    expected = set(TABLE.tier(card).entries[itemsize, width]) - {"eva.dense_masks"}
    assert launched == expected | ({"eva.bounds_of_ids"} if variant == "documents" else set())
    assert defects(kernels, card) == []


@pytest.mark.gpu
@pytest.mark.parametrize("group", [1, 2])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    ("dtype", "width"), [(t, width) for size, width in KEYS for t in TYPES[size]], ids=str
)
def test_accurate_and_repeatable_on_this_gpu(dtype, width, variant, group):
    """Long enough for several whole tiles in every loop, which fills the pipelines."""
    for name, call in calls(variant, dtype, width, "cuda", 1500, 592, group):
        function = getattr(eva_ops, name)
        first = differentiate(function, call.arguments)
        require(measure(first, getattr(_reference, name), call))
        for _ in range(3):
            again = differentiate(function, call.arguments)
            torch.testing.assert_close(again, first, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [False, True])
def test_a_full_gpu_at_evabytes_sizes(dtype, packed):
    """Against the PyTorch backend in float64, which the other tests tie to the reference."""
    sizes = Sizes(length=9000, heads=8, key=128, value=128)
    call = make_example(_examples.eva_attention, sizes, dtype, "cuda")
    if packed:
        call = call.replace(cu_seqlens=torch.tensor([0, 77, 6500, 8990]))
    wide = functools.partial(eva_ops.eva_attention, backend="torch")
    require(measure(differentiate(eva_ops.eva_attention, call.arguments), wide, call, "cuda"))


def _distinct_tilings():
    tilings = {}
    for tier in TABLE.tiers:
        for entry in tier.entries.values():
            tiles = tuple((c.resident, c.streamed, c.descriptors) for c in entry.values())
            tilings[tiles] = entry
    return list(tilings.values())


@pytest.mark.parametrize("entry", _distinct_tilings())
@pytest.mark.parametrize(
    ("window", "chunk", "length"), [(48, 4, 110), (512, 256, 530), (64, 1, 200)]
)
def test_every_cards_tiles_fit_awkward_windows(monkeypatch, entry, window, chunk, length):
    if not gpu.interpreting():
        pytest.skip("other cards' tiles run in the interpreter")
    monkeypatch.setattr(TABLE, "lookup", lambda kernel, itemsize, head_size: entry[kernel])
    call = make_example(_examples.eva_attention, Sizes(length=length), torch.float32, "cpu")
    function = functools.partial(eva_ops.eva_attention, backend="triton")
    call = call.replace(window_size=window, chunk_size=chunk)
    if chunk == 1:
        call = call.replace(cu_seqlens=torch.tensor([0, 7, length]))
    assert_accurate(function, _reference.eva_attention, call)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("itemsize", "width"), KEYS)
def test_small_ragged_case(itemsize, width, variant):
    """These are the cases to run under compute-sanitizer."""
    for name, call in calls(variant, TYPES[itemsize][0], width, "cuda", 333, 144, group=2):
        assert_accurate(getattr(eva_ops, name), getattr(_reference, name), call)
