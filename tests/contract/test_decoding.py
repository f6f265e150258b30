"""The recurrent ops: following a prefill, state pools, and speculative tokens."""

import inspect
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

import opregistry
from ops_common._linear.pools import Requests
from ops_common.testing._accuracy import TOLERANCES, relative_error
from ops_common.testing._offline import CARDS, compiling_for, defects
from ops_common.testing._op import Op

NAMES = [
    name
    for name in opregistry.names()
    if {"num_accepted_tokens", "v"} <= inspect.signature(opregistry.get(name)).parameters.keys()
]


@pytest.fixture(scope="session", params=NAMES)
def rule(request, backend, device):
    return Op(request.param, backend, device, torch.bfloat16)


def tokens(example, start, stop, rows=slice(None)):
    cut = [name for name, axes in example.axes.items() if "t" in axes]
    return example.replace(**{name: example.arguments[name][rows, start:stop] for name in cut})


def reference(rule, example, **changes):
    arguments = example.replace(**changes).arguments
    wide = {n: x.cpu().double() if torch.is_tensor(x) else x for n, x in arguments.items()}
    return rule.reference(**wide)


def assert_close(x, expected, dtype=torch.bfloat16):
    assert relative_error(x, expected) < TOLERANCES[dtype][0]


def new_pool(example, slots, dtype=torch.float32, v_first=False):
    """A pool inside a larger tensor, as in a paged cache, and that tensor."""
    state = example.arguments["initial_state"][0]
    shape = (state.mT if v_first else state).shape
    pages = torch.randn(slots + 2, state.numel() + 16, generator=torch.Generator().manual_seed(2))
    pages = pages.to(state.device, dtype)
    return pages[1:-1, : state.numel()].unflatten(1, shape), pages


def ints(rule, values, dtype=torch.int32):
    return None if values is None else torch.tensor(values, dtype=dtype, device=rule.device)


def check_pooled(rule, lengths, slots, accepted=None, packed=True, v_first=False, **pool_options):
    """One call, against each live request run alone a token at a time."""
    count = len(lengths)
    sizes = {"length": sum(lengths) + 1} if packed else {"batch": count, "length": lengths[0]}
    example = rule.example(group=2, key=24, value=40, **sizes).replace(state_v_first=v_first)
    pool, pages = new_pool(example, 12, v_first=v_first, **pool_options)
    before, offsets = pages.clone(), [0, *itertools.accumulate(lengths)]
    expected_out, written = torch.zeros(example.arguments["v"].shape).double(), {}
    for n, row in enumerate(slots):
        every = isinstance(row, list)
        source = row[accepted[n] - 1 if accepted else 0] if every else row
        batch, start = (slice(1), offsets[n]) if packed else (slice(n, n + 1), 0)
        state = pool[source][None]
        for t in range(start, start + lengths[n] * (source >= 0)):
            piece = tokens(example, t, t + 1, batch)
            expected_out[batch, t : t + 1], state = reference(rule, piece, initial_state=state)
            written[row[t - start] if every else row] = state[0]

    out, returned = rule.call(
        **example.replace(initial_state=pool, output_final_state=False).arguments,
        cu_seqlens=ints(rule, offsets) if packed else None,
        state_indices=ints(rule, slots),
        num_accepted_tokens=ints(rule, accepted, torch.int64),
    )
    assert returned is pool
    assert_close(out, expected_out)
    assert not out.cpu()[expected_out == 0].any()
    for slot, state in written.items():
        if slot >= 0:
            assert_close(pool[slot], state, pool.dtype if pool.itemsize < 4 else torch.float32)
            before[slot + 1, : state.numel()] = pool[slot].flatten()
    assert torch.equal(pages, before)


@pytest.mark.parametrize("v_first", [False, True])
def test_prefill_then_decode_equals_one_long_call(rule, v_first):
    if not rule.name.startswith("fused_recurrent"):
        pytest.skip("no chunked op has its arguments")
    example = rule.example(length=24, group=2, key=32, value=48)
    state = example.arguments["initial_state"]
    state = state.mT.contiguous() if v_first else state
    example = example.replace(initial_state=state, state_v_first=v_first, scale=0.3)
    prefill = opregistry.get(rule.name.replace("fused_recurrent", "chunk"))
    out, state = prefill(**tokens(example, 0, 17).arguments, backend=rule.backend)
    for span in itertools.pairwise([17, 18, 19, 20, 24]):
        more, state = rule.call(**tokens(example, *span).replace(initial_state=state).arguments)
        out = torch.cat([out, more], 1)
    expected = reference(rule, example)
    assert_close(out[:, 17:], expected[0][:, 17:])
    assert_close(state, expected[1])


@pytest.mark.parametrize(
    ("dtype", "v_first"),
    [(torch.float32, False), (torch.bfloat16, True), (torch.float16, False), (torch.float64, True)],
    ids=str,
)
def test_a_pool_is_updated_in_place(rule, dtype, v_first):
    check_pooled(rule, [1] * 4, [11, -1, 0, 4], packed=False, dtype=dtype, v_first=v_first)


@pytest.mark.parametrize("slots", [[3, 5, -7, 0], [-1] * 4], ids=["some_padding", "all_padding"])
def test_packed_requests(rule, slots):
    check_pooled(rule, [9, 0, 2, 1], slots)


@pytest.mark.parametrize("accepted", [None, [3, 0, 1]], ids=str)
def test_speculative_tokens(rule, accepted):
    check_pooled(rule, [3] * 3, [[4, 2, 9], [-1] * 3, [0, -1, 11]], accepted, packed=False)


@pytest.mark.gpu
def test_small_ragged_case(rule):
    """For compute-sanitizer."""
    check_pooled(rule, [2, 0, 3], [[11, 2, 9], [1, 3, 5], [0, -1, 4]], [3, 1, 1])


@given(data=st.data())
def test_any_requests(rule, data):
    count, depth = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 3))
    order = data.draw(st.permutations(range(-2, 12)))
    slots = [order[n * depth : (n + 1) * depth] for n in range(count)]
    lengths = [data.draw(st.integers(0, depth)) for _ in slots]
    check_pooled(rule, lengths, slots, [data.draw(st.integers(1, depth)) for _ in slots])


FAULTS = pytest.mark.parametrize(
    ("slots", "accepted", "offsets", "message"),
    [
        ([1, 4], None, [0, 2, 4], "below the pool's 4 slots"),
        ([1, 2**32 + 2], None, [0, 2, 4], "below the pool's 4 slots"),
        ([[1, 0], [2, 4]], None, [0, 2, 4], "below the pool's 4 slots"),
        ([[1, 0], [2, 3]], [1, 0], [0, 2, 4], "num_accepted_tokens must be from 1 to 2"),
        ([[1, 0], [2, 3]], [1, 3], [0, 2, 4], "num_accepted_tokens must be from 1 to 2"),
        ([[1, 0], [2, 3]], None, [0, 1, 4], "at most the 2 tokens"),
    ],
    ids=["past", "wraps_to_32_bits", "later_token", "none_accepted", "too_many", "too_long"],
)


def faulty_call(rule, slots, accepted, offsets):
    example = rule.example(length=4)
    pool, pages = new_pool(example, 4)
    return pages, example.replace(
        initial_state=pool,
        cu_seqlens=ints(rule, offsets),
        state_indices=ints(rule, slots, torch.int64),
        num_accepted_tokens=ints(rule, accepted),
    )


@FAULTS
def test_a_faulty_request_is_refused_on_the_cpu(rule, slots, accepted, offsets, message):
    if rule.device != "cpu":
        pytest.skip("the host does not read a GPU's indices")
    pages, example = faulty_call(rule, slots, accepted, offsets)
    before = pages.clone()
    with pytest.raises(ValueError, match=f"{message}.*sequence 1"):
        rule.call(**example.arguments)
    assert torch.equal(pages, before)


@FAULTS
def test_an_unchecked_fault_writes_nothing(rule, monkeypatch, slots, accepted, offsets, message):
    monkeypatch.setattr(Requests, "check", lambda self: None)
    pages, example = faulty_call(rule, slots, accepted, offsets)
    before = pages.clone()
    out, _ = rule.call(**example.arguments)
    assert out[:, : offsets[1]].isfinite().all()
    assert out[:, offsets[1] :].isnan().all()
    assert not torch.equal(pages[2], before[2])
    assert torch.equal(pages[[0, 3, 4, 5]], before[[0, 3, 4, 5]])


@pytest.mark.parametrize(
    ("slots", "spoilt"),
    [
        ([2, 1, 2, 1, -1], [0, 2]),
        ([[2, 0], [1, 1], [3, 0], [1, 3], [-1, 1]], [0, 2]),
        ([[2, -1], [1, 1], [3, -1], [1, 3], [-1, 2]], []),
    ],
    ids=["one_slot", "a_later_token", "only_skipped_writes"],
)
@pytest.mark.parametrize("few", [2, 16], ids=["compared_before", "compared_within"])
def test_sequences_that_share_a_slot_write_nothing(rule, monkeypatch, slots, spoilt, few):
    """Sequence 3 is empty and sequence 4 is padding, so their slots clash with none."""
    monkeypatch.setattr(Requests, "check", lambda self: None)
    monkeypatch.setattr("ops_common._linear._kernels.pools._FEW", few)
    pages, example = faulty_call(rule, slots, None, [0, 1, 2, 3, 3, 4])
    before = pages.clone()
    out, pool = rule.call(**example.arguments)
    assert out[0].isnan().flatten(1).all(1).nonzero().flatten().tolist() == spoilt
    expected = reference(
        rule,
        tokens(rule.example(length=4), 1, 2),
        initial_state=before[2:3, :-16].view_as(pool[:1]),
    )
    assert_close(out[:, 1:2], expected[0])
    assert_close(pool[1:2], expected[1], torch.float32)
    changed = (pages != before).any(1).nonzero().flatten() - 1
    assert changed.tolist() == ([1] if spoilt else [1, 2, 3])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"initial_state": None}, ValueError, "initial_state must be the pool"),
        ({"initial_state": torch.zeros(5, 1, 32, 31)}, ValueError, "initial_state .* shape"),
        ({"initial_state": torch.zeros(32, 32).expand(5, 1, 32, 32)}, ValueError, "expanded"),
        ({"state_indices": [0, 1]}, TypeError, "state_indices must be a tensor"),
        ({"state_indices": torch.zeros(2)}, TypeError, "state_indices .*float32"),
        ({"state_indices": torch.arange(3)}, ValueError, r"state_indices .*\[2\], got \[3\]"),
        ({"state_indices": torch.arange(2)[:, None]}, ValueError, "each of 2 tokens, got 1"),
        ({"state_indices": torch.tensor([3, 3])}, ValueError, "own.*sequence 0 .*sequence 1"),
        ({"num_accepted_tokens": torch.arange(2)}, ValueError, r"needs state_indices \[N, n\]"),
    ],
)
@pytest.mark.parametrize("name", NAMES)
def test_bad_pool_arguments(name, changes, error, message):
    rule = Op(name, "torch", "cpu", torch.float32)
    example = rule.example(batch=2, length=2)
    example = example.replace(initial_state=new_pool(example, 5)[0], state_indices=torch.arange(2))
    with pytest.raises(error, match=message):
        rule.call(**example.replace(**changes).arguments)


def test_a_remembered_call_does_not_excuse_a_bad_one(rule):
    example = rule.example(length=1)
    rule.call(**example.arguments, scale=1.0)
    for scale in True, [1.0]:
        with pytest.raises(TypeError, match="scale"):
            rule.call(**example.arguments, scale=scale)


def test_a_pool_has_no_gradients_and_tells_autograd_of_its_update(rule):
    example = rule.example(length=1)
    pool = new_pool(example, 2)[0]
    example = example.replace(initial_state=pool, state_indices=ints(rule, [1]))
    loss = (torch.ones_like(pool, requires_grad=True) * pool).sum()
    rule.call(**example.arguments)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    example.arguments["v"].requires_grad_()
    with pytest.raises(NotImplementedError, match="state_indices"):
        rule.call(**example.arguments)[0].sum().backward()
    pool = pool.clone().requires_grad_()
    with pytest.raises(ValueError, match="initial_state must not require a gradient"):
        rule.call(**example.replace(initial_state=pool).arguments)


def test_a_pool_made_in_inference_mode_serves_outside_it(rule, same_bits):
    example = rule.example(length=1).replace(state_indices=ints(rule, [1]))
    expected = rule.call(**example.replace(initial_state=new_pool(example, 2)[0]).arguments)
    with torch.inference_mode():
        pool = new_pool(example, 2)[0]
    same_bits(rule.call(**example.replace(initial_state=pool).arguments), expected)


def test_a_pooled_step_is_traced_and_its_graph_refuses_a_backward(rule, same_bits):
    example = rule.example(length=1).replace(state_indices=ints(rule, [1]))

    def step(v, pool):
        return rule.call(**example.replace(v=v, initial_state=pool).arguments)[0]

    v, pools = example.arguments["v"], [new_pool(example, 2)[0] for _ in range(3)]
    graph = make_fx(step)(v, pools[0])
    same_bits((graph(-v, pools[1]), pools[1]), (step(-v, pools[2]), pools[2]))
    with pytest.raises(NotImplementedError, match="state_indices"):
        graph(v.requires_grad_(), pools[0]).sum().backward()


def test_fake_tensors_launch_nothing(rule, monkeypatch):
    example = rule.example(length=1)
    rule.call(**example.arguments)
    monkeypatch.setattr("ops_common._runtime.plans.cache._describe", None)
    with torch._subclasses.FakeTensorMode() as mode:
        fakes = {name: mode.from_tensor(x) for name, x in example.floats.items()}
        out, _ = rule.call(**example.replace(**fakes).arguments)
    assert out.shape == example.arguments["v"].shape


@pytest.mark.parametrize("g", [0.0, -20.0, -torch.inf])
def test_extreme_decay(rule, g):
    example = rule.example(torch.float32, length=8)
    (gate,) = set(example.gates) - {"beta"}
    changes = {gate: torch.full_like(example.arguments[gate], g)}
    if "decay" in example.arguments:
        changes["decay"] = "log"
    example = example.replace(**changes)
    for x, expected in zip(rule.call(**example.arguments), reference(rule, example), strict=True):
        assert_close(x, expected, torch.float32)


def decode_loop(rule, wrap):
    """Six steps with a pool and changing slots. `wrap(step)` stands in for `step`."""
    example = rule.example(batch=2, length=6, heads=2, key=64, value=64)
    pool, pages = new_pool(example, 3)
    inputs = {name: x.clone() for name, x in tokens(example, 0, 1).floats.items()}
    slots = ints(rule, [-1, -1])
    call = example.replace(**inputs | {"initial_state": pool, "state_indices": slots}).arguments
    step, outputs = wrap(lambda: rule.call(**call)[0]), []
    for t in range(6):
        for name, x in tokens(example, t, t + 1).floats.items():
            inputs[name].copy_(x)
        slots.copy_(ints(rule, [t % 3, -1 if t % 2 else (t + 1) % 3]))
        outputs.append(step().clone())
    return outputs, pages


def test_a_pool_under_torch_compile(rule, same_bits):
    torch.compiler.reset()
    compiler = "aot_eager" if rule.device == "cpu" else "inductor"
    compiled = decode_loop(rule, lambda f: torch.compile(f, fullgraph=True, backend=compiler))
    same_bits(compiled, decode_loop(rule, lambda f: f))


@pytest.mark.parametrize("name", NAMES)
def test_a_compiled_function_steps_the_slices_that_it_is_given(name, device, same_bits):
    torch.compiler.reset()
    rule = Op(name, "torch", device, torch.float32)
    example = rule.example(length=1).replace(state_indices=ints(rule, [1]))

    def two_layers(first, second):
        return [rule.call(**example.replace(initial_state=x).arguments)[0] for x in (first, second)]

    def serve(step):
        pool, other = (new_pool(example, 8)[0].unflatten(0, (2, 4)).clone() for _ in range(2))
        pairs = pool.unbind(1)[:2], pool.unbind(1)[2:], (pool[:, 0], other[:, 1])
        return [step(*pair) for pair in pairs], pool, other

    compiled = torch.compile(two_layers, fullgraph=True, backend="aot_eager")
    same_bits(serve(compiled), serve(two_layers))


@pytest.mark.gpu
def test_a_cuda_graph_replays_a_decode_loop(rule, same_bits):
    torch.use_deterministic_algorithms(False)

    def captured(step):
        step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = step()
        return lambda: graph.replay() or out

    same_bits(decode_loop(rule, captured), decode_loop(rule, lambda f: f))


@pytest.mark.gpu
@pytest.mark.parametrize("name", [x for x in NAMES if x.startswith("fused_recurrent")])
def test_a_step_is_one_launch(name):
    torch.use_deterministic_algorithms(False)
    rule = Op(name, "triton", "cuda", torch.bfloat16)
    _, example = faulty_call(rule, [[1, 0], [2, 3]], [1, 2], [0, 2, 4])
    rule.call(**example.arguments)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        rule.call(**example.arguments)
        torch.cuda.synchronize()
    assert [x.name for x in profile.events() if x.device_type.name == "CUDA"] == [
        "_fused_recurrent"
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("v_first", [False, True])
@pytest.mark.parametrize(("key", "value"), [(64, 64), (96, 192), (128, 128), (256, 256)])
@pytest.mark.parametrize("name", NAMES)
def test_every_table_entry_on_this_gpu(name, key, value, v_first, same_bits):
    rule = Op(name, "triton", "cuda", torch.float32)
    example = rule.example(batch=9, length=5, heads=8, group=2, key=key, value=value)
    state = example.arguments["initial_state"]
    state = state.mT.contiguous() if v_first else state
    example = example.replace(initial_state=state, state_v_first=v_first)
    results = rule.call(**example.arguments)
    for x, expected in zip(results, reference(rule, example), strict=True):
        assert_close(x, expected, torch.float32)
    same_bits(rule.call(**example.arguments), results)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_weak_decay_does_not_drift_over_many_tokens(name):
    rule = Op(name, "triton", "cuda", torch.float32)
    example = rule.example(length=20000)
    (gate,) = set(example.gates) - {"beta"}
    changes = {
        x: torch.zeros_like(example.arguments[x]) for x in ("k", "b", "kk") if x in example.floats
    }
    changes[gate] = torch.full_like(example.arguments[gate], -3e-5)
    if "decay" in example.arguments:
        changes["decay"] = "log"
    _, state = rule.call(**example.replace(**changes).arguments)
    assert_close(state, example.arguments["initial_state"] * torch.e**-0.6, torch.float32)


@pytest.mark.offline
@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.arch)
def test_compiles_for_every_card(card):
    """The rules, table entries and layouts take turns."""
    turn = CARDS.index(card)
    rule = Op(NAMES[turn % len(NAMES)], "triton", "cpu", torch.bfloat16)
    example = rule.example(length=2, key=64 << turn // 2, value=64 << turn // 2)
    with compiling_for(card) as kernels:
        rule.call(
            **example.replace(initial_state=new_pool(example, 2)[0]).arguments,
            cu_seqlens=ints(rule, [0, 2]),
            state_v_first=turn % 2,
            state_indices=ints(rule, [[0, 1]]),
            num_accepted_tokens=ints(rule, [2]),
        )
    assert len(kernels) == 1
    assert defects(kernels, card) == []
