"""What the contract tests leave out of the convolution and the norms."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ops_common._linear.pools import Requests
from ops_common.testing._accuracy import differentiate, relative_error
from ops_common.testing._offline import CARDS, compiling_for, defects
from ops_common.testing._op import Op


@pytest.fixture(scope="module")
def conv(backend, device):
    return Op("causal_conv1d", backend, device, torch.float32)


@pytest.fixture(scope="module")
def norm(backend, device):
    return Op("rms_norm_gated", backend, device, torch.bfloat16)


def drawn(device, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))).to(device)


@given(
    lengths=st.lists(st.sampled_from([0, 1, 2, 7, 9]), min_size=1, max_size=4),
    width=st.integers(1, 8),
    state=st.sampled_from([None, 0, 1]),
    absent=st.sets(st.sampled_from(["bias", "residual", "activation", "output_final_state"])),
)
def test_any_width_state_and_packing(conv, lengths, width, state, absent):
    example = conv.example(length=sum(lengths) + 2, value=5).replace(**dict.fromkeys(absent))
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], device=conv.device)
    states = None if state is None else drawn(conv.device, len(lengths), 5, width - state)
    if offsets[-1]:
        weight = drawn(conv.device, 5, width)
        conv.check(example.replace(weight=weight, initial_state=states, cu_seqlens=offsets))


@pytest.mark.parametrize(("width", "length"), [(1, 129), (2, 128), (4, 126), (4, 251), (8, 122)])
def test_the_edges_of_chunks(conv, width, length):
    example = conv.example(length=length, value=3)
    weight, state = drawn(conv.device, 3, width), drawn(conv.device, 1, 3, width)
    conv.check(example.replace(weight=weight, initial_state=state))


def test_several_blocks_of_channels(conv):
    conv.check(conv.example(torch.bfloat16, length=9, heads=3, value=400))


def ints(op, values):
    return None if values is None else torch.tensor(values, device=op.device)


def pooled(conv, lengths, slots, accepted=None, kept=4):
    """A call on a pool inside a larger tensor, and each live request run alone, token by token."""
    example = conv.example(length=sum(lengths) + 1, value=8)
    pages = drawn(conv.device, 40, kept + 1, 8)
    offsets, expected_pages = [0, *itertools.accumulate(lengths)], pages.clone()
    pool, expected_pool = (x[:, 1:].mT for x in (pages, expected_pages))
    expected = torch.zeros_like(example.arguments["x"])
    for n, row in enumerate(slots):
        every = isinstance(row, list)
        source = row[accepted[n] - 1 if accepted else 0] if every else row
        state = pool[source % 40][None]
        for t in range(offsets[n], offsets[n + 1]) if source >= 0 else ():
            token = {name: example.arguments[name][:, t : t + 1] for name in ("x", "residual")}
            call = example.replace(**token, initial_state=state).arguments
            expected[:, t : t + 1], state = conv.reference(**call)
            if 0 <= (target := row[t - offsets[n]] if every else row) < 40:
                expected_pool[target] = state[0]
    y, returned = conv.call(
        **example.replace(initial_state=pool, cu_seqlens=ints(conv, offsets)).arguments,
        state_indices=ints(conv, slots),
        num_accepted_tokens=ints(conv, accepted),
    )
    assert returned is pool
    return (y, pages), (expected, expected_pages)


@pytest.mark.parametrize("kept", [3, 4])
@pytest.mark.parametrize(
    ("lengths", "slots", "accepted"),
    [
        ([1, 70, 0, 2, 3], [7, 0, 5, -1, 39], None),
        ([1] * 18, list(range(18)), None),
        ([3, 1, 2, 2], [[1, 2, 3], [4, 5, 6], [-1, 8, 9], [10, -1, 12]], [2, 3, 1, 3]),
    ],
    ids=["requests", "many", "drafts"],
)
def test_a_pool_is_updated_in_place(conv, lengths, slots, accepted, kept):
    torch.testing.assert_close(*pooled(conv, lengths, slots, accepted, kept))


@pytest.mark.parametrize("slots", [[3, 3, 5], [40, 41, 5]], ids=["shared", "past_the_pool"])
def test_faulty_requests_give_nan_and_the_others_are_served(conv, monkeypatch, slots):
    if conv.device == "cpu":
        with pytest.raises(ValueError, match="state_indices must"):
            pooled(conv, [2, 1, 2], slots)
    monkeypatch.setattr(Requests, "check", lambda self: None)  # as on a GPU
    (y, pages), _ = pooled(conv, [2, 1, 2], slots)
    _, (expected, expected_pages) = pooled(conv, [2, 1, 2], [-1, -1, 5])
    assert y[0, :3].isnan().all()
    torch.testing.assert_close((y[0, 3:], pages), (expected[0, 3:], expected_pages))


def test_a_batch_of_steps_on_a_pool_compiles(conv):
    example = conv.example(batch=2, length=1)
    pool, slots = drawn(conv.device, 3, 32, 4), ints(conv, [2, 0])
    y, state = conv.call(**example.replace(initial_state=pool[slots]).arguments)
    function = torch.compile(lambda **x: conv.call(**x)[0], fullgraph=True, backend="aot_eager")
    result = function(**example.replace(initial_state=pool, state_indices=slots).arguments)
    torch.testing.assert_close((result, pool[slots]), (y, state))


def test_the_state_and_offsets_may_be_overwritten_before_the_backward(conv):
    example = conv.packed(conv.example(length=12), 0, 5, 12)
    expected = conv.run(example)

    def overwriting(**arguments):
        copies = {name: arguments[name].clone() for name in ("initial_state", "cu_seqlens")}
        results = conv.call(**arguments | copies)
        for x in copies.values():
            x.data.zero_()
        return results

    torch.testing.assert_close(differentiate(overwriting, example.arguments), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.ones(32, 9), "initial_state": None}, "weight must .* 1 to 8, got 9"),
        ({"initial_state": torch.ones(1, 32, 2)}, "initial_state must hold the last 4 or 3"),
        ({"activation": "relu"}, "activation must"),
        ({"initial_state": None, "state_indices": torch.tensor([0])}, "must be the pool"),
        ({"cp_context": 1}, "cp_context is not supported"),
    ],
    ids=["width", "state", "activation", "no_pool", "cp_context"],
)
def test_bad_convolutions(change, message):
    conv = Op("causal_conv1d", "torch", "cpu", torch.float32)
    with pytest.raises(ValueError, match=message):
        conv.call(**conv.example().replace(**change).arguments)


@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
@pytest.mark.parametrize("shape", [(7,), (300, 40), (2, 3, 2, 2, 16), (3, 5000)], ids=str)
def test_norms_of_any_rank_and_width(norm, shape, activation):
    x = drawn(norm.device, 2, *shape).bfloat16()
    weight = None if len(shape) == 5 else drawn(norm.device, shape[-1])
    example = norm.example().replace(x=x[0], g=x[1], weight=weight, bias=None)
    norm.check(example.replace(activation=activation))


@pytest.mark.parametrize("activation", ["swish", "sigmoid"])
def test_huge_gates_zero_rows_and_no_eps(norm, activation):
    example = norm.example(length=5).replace(activation=activation)
    x, g = example.arguments["x"], example.arguments["g"]
    g[0, 0], g[0, 1] = 300, -300
    norm.check(example.replace(eps=0))
    x[0, 2] = 0
    norm.check(example.replace(eps=1e-6))


def test_float16_rows_whose_squares_overflow_it(norm):
    example = norm.example(torch.float16, length=5)
    x = example.arguments["x"] * 1e4
    y = norm.call(**example.replace(x=x, eps=0).arguments)
    assert relative_error(y, norm.call(**example.replace(eps=0).arguments)) < 3e-3


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"eps": -1.0}, ValueError, "eps must"),
        ({"eps": "1"}, TypeError, "eps must"),
        ({"activation": "relu"}, ValueError, "activation must"),
        ({"weight": torch.ones(1, 32)}, ValueError, "weight must have shape"),
        ({"x": torch.ones(1, 16_385)}, ValueError, "x must have a last axis"),
        ({"x": torch.ones(())}, ValueError, "x must have a last axis"),
    ],
    ids=["negative_eps", "string_eps", "activation", "weight", "wide", "scalar"],
)
def test_bad_norms(change, error, message):
    norm = Op("rms_norm_gated", "torch", "cpu", torch.float32)
    with pytest.raises(error, match=message):
        norm.call(**norm.example().replace(**change).arguments)


@pytest.mark.offline
@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.arch)
def test_they_compile(card):
    conv, *norms = (
        Op(name, "triton", "cpu", torch.bfloat16)
        for name in ("causal_conv1d", "rms_norm_gated", "l2norm")
    )
    with compiling_for(card) as kernels:
        conv.run(conv.packed(conv.example(), 0, 3, 100))
        pooled(conv, [2, 1], [[0, 1], [2, 3]], [1, 2], kept=3)
        for op in norms:
            op.run(op.example())
    assert {x.name for x in kernels} == {"_convolve", "_grad_convolve", "_norm", "_grad_norm"}
    assert defects(kernels, card) == []
