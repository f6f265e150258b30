"""Every entry of KDA's config table: compiled for its cards, and run."""

import functools

import pytest
import torch

from dplr_ops import _examples, _reference, chunk_kda
from dplr_ops._configs import KDA_TABLE
from ops_common._runtime import gpu
from ops_common.testing import Sizes, assert_accurate, make_example
from ops_common.testing._accuracy import differentiate, measure, require
from ops_common.testing._offline import CARDS, compiling_for, defects, offline_cases

KEYS = sorted({key for tier in KDA_TABLE.tiers for key in tier.entries})
TYPES = {2: [torch.bfloat16, torch.float16], 4: [torch.float32]}
VARIANTS = ["plain", "packed"]
triton_op = functools.partial(chunk_kda, backend="triton")


def call(variant, dtype, width, device, length, heads=1):
    """Weak decay carries the state across every cut, and some tokens wipe a channel.

    The variants differ in all that is compiled in: the gate, the norm, groups, offsets and states.
    """
    group = 1 if variant == "plain" else 2
    sizes = Sizes(
        length=length, heads=heads, group=group, key=width, value=min(width, 128) // group
    )
    example = make_example(_examples.chunk_kda, sizes, dtype, device)
    k, g, state = (example.arguments[name] for name in ("k", "g", "initial_state"))
    if variant == "plain":
        bias = torch.linspace(-9, -3, g[0, 0].numel(), device=device)
        return example.replace(g=-g * 10, dt_bias=bias, use_gate_in_kernel=True, lower_bound=-5.0)
    return example.replace(
        k=torch.nn.functional.normalize(k, dim=-1),
        g=g.float() / 4,
        use_qk_l2norm_in_kernel=False,
        initial_state=torch.cat([state.roll(n, 2) for n in range(4)]).mT,
        cu_seqlens=torch.tensor([0, 3, 3, length - 41, length - 2], device=device),
        state_v_first=True,
    )


OFFLINE = offline_cases(KDA_TABLE, [*VARIANTS, "packed_float16"])


@pytest.mark.offline
@pytest.mark.parametrize(("card", "itemsize", "width", "variant"), OFFLINE.values(), ids=OFFLINE)
def test_compiles_within_shared_memory(card, itemsize, width, variant):
    """Only sm_90 also compiles the path for cut sequences, which takes no more memory."""
    variant, _, half = variant.partition("_")
    heads = 1 if card.arch == "sm_90" else 4
    example = call(variant, TYPES[itemsize][-bool(half)], width, "cpu", 64, heads)
    with compiling_for(card) as kernels:
        differentiate(triton_op, example.arguments)
    assert {"_kda_prepare", "_wy_scan", "_kda_gradients"} <= {kernel.name for kernel in kernels}
    assert defects(kernels, card) == []
    assert not any("tcgen05.mma" in kernel.asm.get("ptx", "") for kernel in kernels)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    ("dtype", "width"), [(t, width) for size, width in KEYS for t in TYPES[size]], ids=str
)
def test_accurate_and_repeatable_on_this_gpu(dtype, width, variant):
    """Other tests tie the PyTorch backend to the reference."""
    example = call(variant, dtype, width, "cuda", 5000, 2)
    first = differentiate(triton_op, example.arguments)
    require(measure(first, functools.partial(chunk_kda, backend="torch"), example, "cuda"))
    for _ in range(3):
        torch.testing.assert_close(
            differentiate(triton_op, example.arguments), first, rtol=0, atol=0
        )


@pytest.mark.parametrize(("arch", "width"), [("sm_90", 120), ("sm_80", 40), ("sm_89", 136)])
def test_every_tiers_tiles_fit_awkward_sizes(monkeypatch, arch, width):
    if not gpu.interpreting():
        pytest.skip("other cards' tiles run in the interpreter")
    (card,) = (card for card in CARDS if card.arch == arch)
    monkeypatch.setattr(gpu, "current_device", lambda: card)
    assert_accurate(
        triton_op, _reference.chunk_kda, call("packed", torch.bfloat16, width, "cpu", 70)
    )
