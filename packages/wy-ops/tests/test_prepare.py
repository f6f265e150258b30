"""`wy_prepare`, and its parts in `compat`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend

from ops_common.testing._accuracy import cotangent, measure, relative_error, require
from wy_ops import compat


def heads_first(example):
    return example.replace(
        **{name: x.transpose(1, 2).contiguous() for name, x in example.floats.items()},
        head_first=True,
    )


@pytest.mark.parametrize("chunk", [16, 32, 64])
def test_chunk_sizes(prepare, dtype, chunk):
    example = prepare.example(dtype, length=75).replace(chunk_size=chunk)
    prepare.check(prepare.packed(example, 0, 3, 70))


def test_heads_first(prepare):
    example = heads_first(prepare.example(batch=2, length=70, heads=2, value=48))
    assert all(x.is_contiguous() for x in prepare.call(**example.arguments))
    prepare.check(example)


def test_heads_first_packed_and_grouped(prepare):
    prepare.check(prepare.packed(heads_first(prepare.example(length=70, group=2)), 0, 9, 66))


def test_no_gates(prepare):
    prepare.check(prepare.example().replace(g_cumsum=None, beta=None))


@pytest.mark.parametrize("step", [1e-7, -20.0])
def test_a_sum_that_rises_or_plunges(prepare, step):
    """A mask on the exponent's sign, not on position, drops every pair once G rises."""
    example = prepare.example(length=100)
    g = step * (torch.arange(100, device=prepare.device) % 64 + 1.0)[None, :, None]
    prepare.check(example.replace(g_cumsum=g))


@pytest.mark.parametrize("cosine", [0.9, 0.99, 1])
def test_correlated_keys(prepare, correlated, cosine):
    example = prepare.example(length=512, key=64)
    g = example.arguments["g_cumsum"]
    k = correlated(example.arguments["k"], cosine)
    example = example.replace(k=k, g_cumsum=g / 100, beta=torch.full_like(g, 0.99))
    errors = measure(prepare.run(example), prepare.reference, example)
    assert all(error.value < 3e-2 for error in errors), errors


@given(
    lengths=st.lists(st.integers(0, 70), min_size=1, max_size=3).filter(any),
    chunk=st.sampled_from([16, 32, 64]),
    seed=st.integers(0, 99),
)
def test_any_packing(prepare, lengths, chunk, seed):
    example = prepare.example(seed=seed, length=sum(lengths) + 1).replace(chunk_size=chunk)
    prepare.check(prepare.packed(example, 0, *torch.tensor(lengths).cumsum(0).tolist()))


@pytest.mark.parametrize(
    ("length", "width", "head_first", "offsets"),
    [
        (100, 64, True, None),
        (100, 64, False, (0, 30, 100)),
        (20, 32, False, None),
        (3, 16, True, None),
    ],
)
def test_compat(prepare, length, width, head_first, offsets):
    example = prepare.example(length=length, heads=2)
    example = heads_first(example) if head_first else example
    example = prepare.packed(example, *offsets) if offsets else example
    k, v, g, beta = example.floats.values()
    rest = example.arguments.get("cu_seqlens"), None, head_first, 64
    backend = {"backend": prepare.backend}

    w, u, Aw, Au = compat.fwd_prepare_wy_repr(k, v, g, beta, *rest, **backend)
    incoming = cotangent(0, w), cotangent(1, u)
    grads = compat.bwd_prepare_wy_repr(k, v, g, beta, Aw, Au, *incoming, *rest, **backend)
    results = dict(zip(["dk", "dv", "dbeta", "dg_cumsum"], grads, strict=True))
    require(measure(results | {"output0": w, "output1": u}, prepare.reference, example))
    again = compat.fwd_recompute_w_u(k, v, beta, Aw, Au, *rest, **backend)
    torch.testing.assert_close(again, (w, u), rtol=0, atol=0)
    assert Aw.shape == Au.shape == (*k.shape[:3], width)
    assert [x.dtype for x in (Aw, Au, *grads)] == [x.dtype for x in (k, k, k, v, beta, g)]
    assert all(x.is_contiguous() for x in (w, u, Aw, Au, *grads))


def test_compats_matrices_are_the_inverses(prepare):
    k, v, g, beta = heads_first(prepare.example(length=64)).floats.values()
    matrices = compat.fwd_prepare_wy_repr(k, v, g, beta, None, None, backend=prepare.backend)[2:]
    k, g, beta = (x[0, 0].double().cpu() for x in (k, g, beta))
    lower = (beta[:, None] * k @ k.T).tril(-1)
    for x, decay in zip(matrices, (1, (g[:, None] - g).exp()), strict=True):
        assert relative_error(x[0, 0], torch.linalg.inv(torch.eye(64) + lower * decay)) < 3e-3


def test_compat_compiles_once_for_each_width_of_its_matrices():
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    function = torch.compile(
        compat.fwd_prepare_wy_repr, fullgraph=True, dynamic=True, backend=counter
    )
    for length in (20, 21, 22):
        k, g = torch.zeros(1, 1, length, 16), torch.zeros(1, 1, length)
        assert function(k, k + 1, g, g + 1, None, None)[1].eq(1).all()
    assert counter.frame_count == 1


def test_values_of_up_to_512(prepare):
    example = prepare.example(length=70, key=256, value=512)
    prepare.check(example)
    rows = [*example.floats.values(), None, None, False]
    found = compat.fwd_prepare_wy_repr(*rows, backend=prepare.backend)[:2]
    expected = prepare.reference(*(x.double() for x in rows[:4]))
    assert all(relative_error(*pair) < 6e-3 for pair in zip(found, expected, strict=True))
