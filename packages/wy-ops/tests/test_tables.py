"""Every entry of the config table: compiled for its cards, and run."""

import functools

import pytest
import torch

import wy_ops
from ops_common._runtime import gpu
from ops_common.testing import Example, Sizes, assert_accurate, make_example
from ops_common.testing._accuracy import TOLERANCES, differentiate, measure, relative_error, require
from ops_common.testing._offline import CARDS, compiling_for, defects, offline_cases
from wy_ops import _examples, _reference
from wy_ops._configs import TABLE

KEYS = sorted({key for tier in TABLE.tiers for key in tier.entries})
TYPES = {2: [torch.bfloat16, torch.float16], 4: [torch.float32]}
VARIANTS = ["plain", "packed"]


def calls(variant, dtype, width, device, length, heads=1):
    """Both ops' examples. Between them the two variants take each side of every option."""
    sizes = Sizes(length=length, heads=heads, group=2, key=width, value=width)
    rule = make_example(_examples.chunk_gated_delta_rule, sizes, dtype, device)
    prepare = make_example(_examples.wy_prepare, sizes, dtype, device)
    g, beta, state = (rule.arguments[name] for name in ("g", "beta", "initial_state"))
    # Weak gates carry the state across every cut, and some of these β are too small to divide by.
    rule = rule.replace(g=g / 30, beta=beta**3)
    if variant == "packed":
        offsets = torch.tensor([0, 3, 3, length - 41, length - 2], device=device)
        prepare = prepare.replace(cu_seqlens=offsets)
        arguments = rule.replace(
            k=prepare.arguments["k"],
            g=100 * g,
            beta=beta.logit() - 2,
            A_log=torch.full_like(g[0, 0], -6),
            dt_bias=g[0, 0].clone(),
            initial_state=torch.cat([state.roll(n, 2) for n in range(4)]),
            cu_seqlens=offsets,
            state_v_first=True,
            use_qk_l2norm_in_kernel=False,
            use_gate_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
        ).arguments
        rule = Example(arguments, gates=(*rule.gates, "A_log", "dt_bias"), states=rule.states)
    return {"chunk_gated_delta_rule": rule, "wy_prepare": prepare}.items()


OFFLINE = offline_cases(TABLE, [*VARIANTS, "plain_float16", "packed_float16"])


@pytest.mark.offline
@pytest.mark.usefixtures("short_segments")
@pytest.mark.parametrize(("card", "itemsize", "width", "variant"), OFFLINE.values(), ids=OFFLINE)
def test_compiles_within_shared_memory(card, itemsize, width, variant):
    variant, _, half = variant.partition("_")
    with compiling_for(card) as kernels:
        for name, call in calls(variant, TYPES[itemsize][-bool(half)], width, "cpu", 512):
            differentiate(getattr(wy_ops, name), call.replace(backend="triton").arguments)
    launched = [kernel.name for kernel in kernels]
    assert launched.count("_wy_scan") + launched.count("_wy_reverse_scan") == 5
    assert defects(kernels, card) == []
    assert not any("tcgen05.mma" in kernel.asm.get("ptx", "") for kernel in kernels)


def test_hoppers_gradients_take_no_tiles_of_32_columns_with_4_warps():
    """Triton 3.7.1 gives illegal accesses for those: issue 11366. Only 16-bit types take wgmma."""
    for (itemsize, _), entry in TABLE.tier(CARDS[2]).entries.items():
        for name, config in entry.items():
            if itemsize == 2 and name.endswith("gradients"):
                assert (config.streamed, config.warps) != (32, 4), name


@pytest.mark.gpu
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    ("dtype", "width"), [(t, width) for size, width in KEYS for t in TYPES[size]], ids=str
)
def test_accurate_and_repeatable_on_this_gpu(dtype, width, variant):
    """Cut into segments, on a full GPU. Other tests tie the PyTorch backend to the reference."""
    for name, call in calls(variant, dtype, width, "cuda", 9000, heads=4):
        function = getattr(wy_ops, name)
        first = differentiate(function, call.arguments)
        require(measure(first, functools.partial(function, backend="torch"), call, "cuda"))
        for _ in range(3):
            again = differentiate(function, call.arguments)
            torch.testing.assert_close(again, first, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("dtype", "width"), [(t, width) for size, width in KEYS for t in TYPES[size]], ids=str
)
def test_the_other_compilations_on_this_gpu(dtype, width, packed):
    """No states, no gradients and `compat` each compile anew, and any could be miscompiled."""
    rule, prepare = dict(calls("plain", dtype, width, "cuda", 4500)).values()
    offsets = torch.tensor([0, 77, 4490], device="cuda") if packed else None
    rule = rule.replace(cu_seqlens=offsets, initial_state=None, output_final_state=False)
    function = wy_ops.chunk_gated_delta_rule
    results = differentiate(function, rule.arguments)
    require(measure(results, functools.partial(function, backend="torch"), rule, "cuda"))

    k, v, g, beta = prepare.arguments.values()
    k = k.repeat_interleave(2, 2)
    wide = [x.double() for x in (k, v, g, beta)]
    expected = wy_ops.wy_prepare(*wide, cu_seqlens=offsets, backend="torch")
    w, u, *matrices = wy_ops.compat.fwd_prepare_wy_repr(k, v, g, beta, offsets, None, False)
    again = wy_ops.compat.fwd_recompute_w_u(k, v, beta, *matrices, offsets, None, False, 64)
    for outputs in (w, u), again, wy_ops.wy_prepare(k, v, g, beta, cu_seqlens=offsets):
        assert all(
            relative_error(*x) < TOLERANCES[dtype][0] for x in zip(outputs, expected, strict=True)
        )


@pytest.mark.gpu
@pytest.mark.usefixtures("short_segments")
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("itemsize", "width"), KEYS)
def test_small_ragged_case(itemsize, width, variant):
    """These are the cases to run under compute-sanitizer."""
    for name, call in calls(variant, TYPES[itemsize][0], width, "cuda", 250):
        assert_accurate(getattr(wy_ops, name), getattr(_reference, name), call)


@pytest.mark.usefixtures("short_segments")
@pytest.mark.parametrize("arch", ["sm_90", "sm_80", "sm_89"])
def test_every_tiers_tiles_fit_awkward_sizes(monkeypatch, arch):
    if not gpu.interpreting():
        pytest.skip("other cards' tiles run in the interpreter")
    (card,) = (card for card in CARDS if card.arch == arch)
    entry = TABLE.tier(card).entries[2, 128]
    monkeypatch.setattr(TABLE, "lookup", lambda kernel, itemsize, head_size: entry[kernel])
    for name, call in calls("packed", torch.bfloat16, 72, "cpu", 310):
        function = functools.partial(getattr(wy_ops, name), backend="triton")
        assert_accurate(function, getattr(_reference, name), call)


@pytest.mark.offline
def test_a_length_that_is_cut_compiles_nothing_new():
    def kernels_for(length):
        sizes = Sizes(length=length, heads=2, key=24)
        call = make_example(_examples.chunk_gated_delta_rule, sizes, torch.bfloat16, "cpu")
        with compiling_for(CARDS[2]) as kernels:
            differentiate(wy_ops.chunk_gated_delta_rule, call.replace(backend="triton").arguments)
        return {kernel.hash for kernel in kernels}

    assert kernels_for(100) == kernels_for(9000)
