"""Every entry of the config table: compiled for its cards, and run."""

import functools

import pytest
import torch

from dplr_ops import _examples, _reference, chunk_rwkv7
from dplr_ops._configs import TABLE
from ops_common._runtime import gpu
from ops_common.testing import Sizes, assert_accurate, make_example
from ops_common.testing._accuracy import TOLERANCES, differentiate, measure, relative_error, require
from ops_common.testing._offline import CARDS, compiling_for, defects, offline_cases

KEYS = sorted({key for tier in TABLE.tiers for key in tier.entries})
TYPES = {2: [torch.bfloat16, torch.float16], 4: [torch.float32]}
VARIANTS = ["plain", "packed"]
ENTRIES = pytest.mark.parametrize(
    ("dtype", "width"), [(t, width) for size, width in KEYS for t in TYPES[size]], ids=str
)
triton_op = functools.partial(chunk_rwkv7, backend="triton")
torch_op = functools.partial(chunk_rwkv7, backend="torch")


def call(variant, dtype, width, device, length, heads=1, batch=1):
    """Weak decay carries the state across every cut, and some chunks are hard.

    The variants differ in all that is compiled in: the decay's form and type, offsets, states
    and whether the values fit one tile.
    """
    value = {"plain": width, "packed": max(width, 128), "streamed": 256}[variant]
    sizes = Sizes(batch=batch, length=length, heads=heads, key=width, value=value)
    example = make_example(_examples.chunk_rwkv7, sizes, dtype, device)
    w, b, state = (example.arguments[name] for name in ("w", "b", "initial_state"))
    example, w = example.replace(b=b / 2), w - 7
    w[:, 40::150, :, 1] = 5
    if variant == "plain":
        return example.replace(w=-w.exp(), decay="log")
    if variant == "streamed":
        return example.replace(w=w, initial_state=None, output_final_state=False)
    return example.replace(
        w=w.float(),
        decay="loglog",
        initial_state=torch.cat([state.roll(n, 2) for n in range(4)]).mT,
        cu_seqlens=torch.tensor([0, 3, 3, length - 41, length - 2], device=device),
        state_v_first=True,
    )


OFFLINE = offline_cases(TABLE, [*VARIANTS, "packed_float16", "streamed_float16"])


@pytest.mark.offline
@pytest.mark.parametrize(("card", "itemsize", "width", "variant"), OFFLINE.values(), ids=OFFLINE)
def test_compiles_within_shared_memory(card, itemsize, width, variant):
    """Only sm_90 also compiles the path for cut sequences, which takes no more memory."""
    variant, _, half = variant.partition("_")
    heads = 1 if card.arch == "sm_90" else 4
    example = call(variant, TYPES[itemsize][-bool(half)], width, "cpu", 64, heads)
    with compiling_for(card) as kernels:
        differentiate(triton_op, example.arguments)
    launched = {kernel.name for kernel in kernels}
    assert launched & {"_dplr_scan", "_dplr_wide_scan"}
    both_kinds = {"_dplr_gradients", "_dplr_hard_gradients"} <= launched
    assert both_kinds != ("_dplr_float16_gradients" in launched)
    assert defects(kernels, card) == []
    assert not any("tcgen05.mma" in kernel.asm.get("ptx", "") for kernel in kernels)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", [*VARIANTS, "streamed"])
@ENTRIES
def test_accurate_and_repeatable_on_this_gpu(dtype, width, variant):
    """On a full GPU, cut or whole. Other tests tie the PyTorch backend to the reference."""
    sizes = (200, 16, 20) if variant == "streamed" else (9000, 4)
    example = call(variant, dtype, width, "cuda", *sizes)
    first = differentiate(triton_op, example.arguments)
    require(measure(first, torch_op, example, "cuda"))
    for _ in range(3):
        again = differentiate(triton_op, example.arguments)
        torch.testing.assert_close(again, first, rtol=0, atol=0)
    with torch.no_grad():
        output, _ = triton_op(**example.arguments)
    assert relative_error(output, first["output0"]) < TOLERANCES[dtype][0] / 10


@pytest.mark.gpu
@pytest.mark.usefixtures("short_segments")
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("itemsize", "width"), KEYS)
def test_small_ragged_case(itemsize, width, variant):
    """These are the cases to run under compute-sanitizer."""
    example = call(variant, TYPES[itemsize][0], width, "cuda", 250)
    assert_accurate(triton_op, _reference.chunk_rwkv7, example)


@pytest.mark.parametrize(("arch", "width"), [("sm_90", 72), ("sm_80", 40), ("sm_89", 72)])
def test_every_tiers_tiles_fit_awkward_sizes(monkeypatch, arch, width):
    if not gpu.interpreting():
        pytest.skip("other cards' tiles run in the interpreter")
    (card,) = (card for card in CARDS if card.arch == arch)
    monkeypatch.setattr(gpu, "current_device", lambda: card)
    example = call("packed", torch.bfloat16, width, "cpu", 120)
    assert_accurate(triton_op, _reference.chunk_rwkv7, example)
