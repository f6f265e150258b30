"""What servers ask of the chunked ops: pools, checkpoints, `out` and batch invariance."""

import functools
import inspect
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import opregistry
from ops_common.testing._accuracy import TOLERANCES, assert_accurate, relative_error
from ops_common.testing._offline import CARDS, compiling_for, defects
from ops_common.testing._op import Op


def taking(parameter):
    return [
        name
        for name in opregistry.names()
        if parameter in inspect.signature(opregistry.get(name)).parameters
    ]


NAMES = taking("checkpoint_every")
BY_TYPE = pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16], ids=str)


@pytest.fixture(scope="session", params=NAMES)
def chunked(request, backend, device):
    return Op(request.param, backend, device, torch.float32)


@pytest.fixture(params=taking("out"))
def writing(request, backend, device):
    return Op(request.param, backend, device, torch.float32)


class Batch:
    """Some sequences, packed with two spare tokens or as rows, and a pool of 24 random states."""

    def __init__(self, op, lengths, packed=True, dtype=None, **sizes):
        self.op, self.packed, self.lengths = op, packed, lengths
        self.offsets = [0, *itertools.accumulate(lengths)]
        shape = (1, sum(lengths) + 2) if packed else (len(lengths), lengths[0])
        sizes = {"key": 16, "value": 20, **op.sizes, **sizes}
        self.example = op.example(dtype, batch=shape[0], length=shape[1], **sizes)
        self.rows = [name for name, axes in self.example.axes.items() if "t" in axes]
        state = self.example.arguments["initial_state"]
        generator = torch.Generator().manual_seed(2)
        self.pool = torch.randn(24, *state.shape[1:], generator=generator).to(op.device)
        self.before = self.pool.clone()

    def arguments(self, **options):
        options |= {"cu_seqlens": self.offsets} if self.packed else {}
        states = self.pool if "state_indices" in options else self.pool[: len(self.lengths)]
        options = {
            name: torch.tensor(x, device=self.op.device) if isinstance(x, list) else x
            for name, x in options.items()
        }
        return self.example.replace(**{"initial_state": states} | options).arguments

    def call(self, **options):
        return self.op.call(**self.arguments(**options))

    def own(self, x, n):
        return x[:, self.offsets[n] : self.offsets[n + 1]] if self.packed else x[n : n + 1]

    def piece(self, n, state, start=0, stop=None):
        """The arguments for some tokens of one sequence, alone."""
        arguments = self.example.replace(initial_state=state[None]).arguments
        return arguments | {x: self.own(arguments[x], n)[:, start:stop] for x in self.rows}

    def expected(self, n, state, stop=None):
        arguments = self.piece(n, state, stop=stop).items()
        wide = {name: x.cpu().double() if torch.is_tensor(x) else x for name, x in arguments}
        out, state = self.op.reference(**wide)
        return out, state[0]

    def assert_close(self, x, expected):
        assert relative_error(x, expected) < TOLERANCES[self.example.arguments["v"].dtype][0]

    def assert_served(self, out, n, slot, start):
        expected, state = self.expected(n, start)
        self.assert_close(self.own(out, n), expected)
        self.assert_close(self.pool[slot], state)

    def changed(self):
        same = (self.pool == self.before) | (self.pool.isnan() & self.before.isnan())
        return (~same).flatten(1).any(1).nonzero()[:, 0].tolist()


@pytest.fixture
def unchecked_on_the_cpu(monkeypatch):
    """As on a GPU, where the host does not read the indices."""
    monkeypatch.setattr("ops_common._linear.pools.Requests.check", lambda self: None)


# Pools


@BY_TYPE
@pytest.mark.parametrize("packed", [False, True])
def test_a_pool_serves_old_and_new_requests_and_padding(chunked, packed, kind):
    batch = Batch(chunked, (70, 3, 9, 5, 0) if packed else (35,) * 4, packed, kind)
    batch.pool[3] = batch.before[3] = torch.nan
    count = len(batch.lengths)
    slots, resumes = [5, 3, 0, -1, 7][:count], [True, False, True, True, False][:count]
    out, pool = batch.call(state_indices=slots, has_initial_state=resumes, pad_slot_id=0)
    assert pool is batch.pool
    batch.assert_served(out, 0, 5, batch.before[5])
    batch.assert_served(out, 1, 3, 0 * batch.before[5])
    assert not (out[:, batch.offsets[2] :] if packed else out[2:]).any()
    assert batch.changed() == [3, 5]


@BY_TYPE
@pytest.mark.usefixtures("short_segments")
@pytest.mark.parametrize("packed", [False, True])
def test_a_split_sequence_reads_its_slot_before_it_is_written(chunked, same_bits, packed, kind):
    """The interpreter runs a sequence's last segment before its first."""
    batch = Batch(chunked, (4, 140, 131) if packed else (131, 131), packed, kind)
    slots = [6, 2, -1][: len(batch.lengths)]
    out, states = batch.call(initial_state=batch.pool[slots])
    pooled, _ = batch.call(state_indices=slots)
    for n in range(2):
        batch.assert_served(pooled, n, slots[n], batch.before[slots[n]])
        same_bits(batch.own(pooled, n), batch.own(out, n))
    same_bits(batch.pool[slots[:2]], states[:2])
    assert batch.changed() == [2, 6]


@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("v_first", [False, True])
def test_a_pool_of_any_type_and_strides(chunked, same_bits, kind, v_first):
    batch = Batch(chunked, (5, 6), heads=2)
    states = (batch.pool.mT if v_first else batch.pool).to(kind)
    paged = torch.zeros(*states.shape[::-1], 3, dtype=kind, device=chunked.device)
    pool = paged[..., 1].permute(3, 2, 1, 0).copy_(states)
    slots = torch.tensor([9, 0, 4, 0], dtype=torch.int32, device=chunked.device)[::2]
    out, _ = batch.call(initial_state=pool, state_indices=slots, state_v_first=v_first)
    expected, final_states = batch.call(initial_state=states[slots], state_v_first=v_first)
    states[slots] = final_states.to(kind)
    same_bits((out, pool), (expected, states))
    assert not paged[..., ::2].any()


@pytest.mark.parametrize("bad", [24, 2**32 + 1, 9])
@pytest.mark.parametrize("packed", [False, True])
def test_a_bad_slot_costs_only_its_request(chunked, request, packed, bad):
    batch = Batch(chunked, (64, 64, 64), packed)
    options = {"state_indices": [bad, 1, 9], "checkpoint_every": 64}
    if chunked.device == "cpu":
        with pytest.raises(ValueError, match=r"state_indices must .* sequence 0"):
            batch.call(**options)
        assert batch.changed() == []
        request.getfixturevalue("unchecked_on_the_cpu")
    out, _, checkpoints = batch.call(**options)
    for n in [0, 2] if bad == 9 else [0]:
        assert batch.own(out, n).isnan().all()
        assert checkpoints[n].isnan().all()
    batch.assert_served(out, 1, 1, batch.before[1])
    assert torch.equal(checkpoints[1], batch.pool[1])
    assert batch.changed() == ([1] if bad == 9 else [1, 9])


@pytest.mark.parametrize("options", [{"state_indices": [1]}, {"checkpoint_every": 64}], ids=str)
def test_a_backward_is_refused(chunked, options):
    batch = Batch(chunked, [3])
    out, *_ = batch.call(v=batch.example.arguments["v"].requires_grad_(), **options)
    with pytest.raises(NotImplementedError, match="no gradients with state_indices or checkpoint"):
        out.sum().backward()


@pytest.mark.parametrize(("batch", "length"), [(0, 64), (2, 0)])
@pytest.mark.parametrize("invariant", [False, True])
def test_no_tokens(chunked, batch, length, invariant):
    example = chunked.example(batch=batch, length=length)
    options = {"checkpoint_every": 64, "batch_invariant": invariant}
    state = example.arguments["initial_state"]
    out, final_state, checkpoints = chunked.call(**example.arguments, **options)
    assert out.shape == example.arguments["v"].shape
    assert torch.equal(final_state, state)
    assert checkpoints.shape == (0, *state.shape[1:])


# Checkpoints


def assert_checkpoints(batch, checkpoints, every):
    rows = iter(checkpoints)
    for n, length in enumerate(batch.lengths):
        for stop in range(every, length + 1, every):
            batch.assert_close(next(rows), batch.expected(n, batch.before[n], stop)[1])
    assert not any(row.any() for row in rows)


@BY_TYPE
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize(
    ("lengths", "every"), [((63, 0, 129, 64), 64), ((127, 260), 128), ((170, 170), 64)], ids=str
)
def test_checkpoints_are_the_states_on_the_way(chunked, request, lengths, every, split, kind):
    if split:
        request.getfixturevalue("short_segments")
    batch = Batch(chunked, lengths, len(set(lengths)) > 1, kind)
    out, _, checkpoints = batch.call(checkpoint_every=every)
    assert len(checkpoints) == out.shape[0] * out.shape[1] // every
    assert_checkpoints(batch, checkpoints, every)
    batch.assert_close(batch.own(out, 0), batch.expected(0, batch.before[0])[0])


@BY_TYPE
def test_checkpoints_among_mild_and_hard_chunks(backend, device, kind):
    batch = Batch(Op("chunk_dplr_delta_rule", backend, device, kind), [192])
    batch.example.arguments["gk"][:, 70:80] = -30
    assert_checkpoints(batch, batch.call(checkpoint_every=64)[2], 64)


@pytest.mark.parametrize("name", NAMES)
def test_checkpoints_among_many_short_sequences(name, device):
    batch = Batch(Op(name, "torch", device, torch.float32), [1] * 30 + [64] + [2] * 9 + [130])
    batch.pool = batch.before = batch.pool.repeat(2, 1, 1, 1)
    assert_checkpoints(batch, batch.call(checkpoint_every=64)[2], 64)


def test_checkpoints_have_the_states_layout(chunked, same_bits):
    batch = Batch(chunked, [64])
    options = {"checkpoint_every": 64, "output_final_state": False}
    _, none, checkpoints = batch.call(
        initial_state=batch.pool[:1].mT, state_v_first=True, **options
    )
    assert none is None
    same_bits(checkpoints, batch.call()[1].mT)


# Batch invariance


def assert_invariant(batch, same_bits, cut):
    """Each sequence against itself alone: whole, and resumed from a checkpoint or a final state."""
    out, states, checkpoints = batch.call(batch_invariant=True, checkpoint_every=cut)
    same_bits(batch.call(batch_invariant=True), (out, states))
    first = 0
    for n, length in enumerate(batch.lengths):
        own = batch.own(out, n)

        def alone(*piece, n=n):
            return batch.op.call(**batch.piece(n, *piece), batch_invariant=True)

        same_bits(alone(batch.before[n]), (own, states[n : n + 1]))
        if length >= cut:
            same_bits(alone(batch.before[n], 0, cut), (own[:, :cut], checkpoints[first][None]))
            same_bits(alone(checkpoints[first], cut), (own[:, cut:], states[n : n + 1]))
        first += length // cut


@pytest.mark.usefixtures("short_segments")
@pytest.mark.parametrize("lengths", [(3, 141, 0, 20), (133, 133)], ids=str)
def test_a_sequence_has_the_same_bits_in_any_batch(chunked, same_bits, dtype, lengths):
    batch = Batch(chunked, lengths, len(set(lengths)) > 1, dtype)
    assert_invariant(batch, same_bits, 64)
    out, states = batch.call(batch_invariant=True)
    pooled, _ = batch.call(batch_invariant=True, state_indices=[*range(len(lengths))])
    same_bits((pooled, batch.pool[: len(lengths)]), (out, states))


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=6)
@given(lengths=st.lists(st.integers(0, 200), min_size=1, max_size=4), heads=st.integers(1, 3))
def test_any_batch_is_invariant_in_pytorch(name, device, lengths, heads):
    batch = Batch(Op(name, "torch", device, torch.float32), lengths, heads=heads, key=19)
    assert_invariant(batch, lambda *x: torch.testing.assert_close(*x, rtol=0, atol=0), 128)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("size", [64, 128])
def test_a_long_sequence_is_invariant_on_this_gpu(name, same_bits, dtype, size):
    op = Op(name, "triton", "cuda", dtype)
    batch = Batch(op, [333, 20_000, 1, 4097], heads=2, key=size, value=size)
    assert_invariant(batch, same_bits, 1024)


@pytest.mark.parametrize("packed", [False, True])
def test_an_invariant_call_is_accurate_and_trains(chunked, packed):
    example = chunked.example(batch=1 if packed else 2, length=70, key=16, value=16)
    example = chunked.packed(example, 0, 2, 68) if packed else example
    invariant = functools.partial(chunked.call, batch_invariant=True)
    assert_accurate(invariant, chunked.reference, example)


# out


@pytest.mark.parametrize("layout", ["dense", "misaligned", "transposed", "v"])
@BY_TYPE
def test_the_output_goes_to_out(writing, same_bits, layout, kind):
    arguments = writing.example(kind, batch=2, length=5, heads=2, key=16, value=16).arguments
    expected, v = writing.call(**arguments), arguments["v"]
    buffer = v.new_full([v.numel() + 16], 7)
    out = {
        "dense": buffer[:-16].view(v.shape),
        "misaligned": buffer[1:-15].view(v.shape),
        "transposed": buffer[:-16].view(v.shape[::-1]).permute(3, 2, 1, 0),
        "v": v,
    }[layout]
    version = out._version
    results = writing.call(**arguments, out=out)
    assert results[0] is out
    assert out._version > version
    same_bits(results, expected)
    assert (buffer[-15:] == 7).all()


def test_out_may_overlap_an_input_through_another_storage(writing, same_bits):
    arguments = writing.example(length=70, key=16, value=16).arguments
    expected = writing.call(**arguments)
    buffer = torch.cat([arguments["v"]] * 2, 1)
    out = torch.from_dlpack(buffer[:, 64:134])
    same_bits(writing.call(**arguments | {"v": buffer[:, :70]}, out=out), expected)


@pytest.mark.parametrize("case", ["odd_values", "short_keys", "autocast", "packed"])
def test_out_whatever_the_op_computes_in(writing, same_bits, case):
    sizes = {"key": 8 if case == "short_keys" else 16, "value": 9 if case == "odd_values" else 16}
    example = writing.example(None if case == "autocast" else torch.bfloat16, length=5, **sizes)
    example = writing.packed(example, 0, 1, 4) if case == "packed" else example
    out = torch.empty_like(example.arguments["v"], dtype=torch.bfloat16)
    with torch.autocast(writing.device, torch.bfloat16, enabled=case == "autocast"):
        results = writing.call(**example.arguments, out=out)
        assert results[0] is out
        same_bits(results, writing.call(**example.arguments))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda v: v.half(), TypeError, "out must have the output's type torch.float32"),
        (lambda v: (v,), TypeError, "out must be a tensor"),
        (lambda v: v[:, 1:], ValueError, "out must have shape"),
        (lambda v: v[:, :1].expand_as(v), ValueError, "out must have no expanded axis"),
        (lambda v: v.requires_grad_(), ValueError, "out cannot be used with gradients"),
        (torch.inference_mode()(torch.clone), ValueError, "out was made under inference_mode"),
    ],
    ids=["type", "tuple", "shape", "expanded", "gradient", "inference"],
)
def test_a_bad_out_leaves_the_pool(writing, change, error, message):
    batch = Batch(writing, [3])
    with pytest.raises(error, match=message):
        batch.call(state_indices=[1], out=change(batch.example.arguments["v"].clone()))
    assert batch.changed() == []


# All together


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"state_indices": [[0, 1, 2]]}, ValueError, r"state_indices must have shape \[N\] in a"),
        ({"state_indices": [0, 1]}, ValueError, "state_indices must have shape"),
        ({"state_indices": [0.0]}, TypeError, "state_indices must"),
        ({"state_indices": [0], "initial_state": None}, ValueError, "must be the pool"),
        ({"has_initial_state": False}, ValueError, "has_initial_state needs state_indices"),
        ({"checkpoint_every": 96}, ValueError, "checkpoint_every must be a multiple of 64"),
        ({"checkpoint_every": 0}, ValueError, "checkpoint_every must"),
        ({"checkpoint_every": 64.0}, TypeError, "checkpoint_every must"),
        ({"batch_invariant": "yes"}, TypeError, "batch_invariant must"),
    ],
)
def test_bad_arguments(chunked, options, error, message):
    batch = Batch(chunked, [3])
    with pytest.raises(error, match=message):
        batch.call(**options)
    assert batch.changed() == []


def everything(batch, slots=(4, 2, 0), **options):
    return batch.arguments(
        state_indices=list(slots),
        has_initial_state=[True, False, True],
        pad_slot_id=0,
        checkpoint_every=64,
        out=torch.empty_like(batch.example.arguments["v"]),
        **options,
    )


@pytest.mark.parametrize("invariant", [False, True])
def test_it_all_compiles_whole(chunked, same_bits, invariant):
    torch.compiler.reset()
    compiled = torch.compile(chunked.function, fullgraph=True, backend="aot_eager")
    for lengths in (65, 3, 2), (4, 130, 1):
        batch, eager = (Batch(chunked, lengths) for _ in range(2))
        arguments = everything(batch, batch_invariant=invariant)
        results = compiled(**arguments, backend=chunked.backend)
        same_bits(results, chunked.call(**everything(eager, batch_invariant=invariant)))
        same_bits((arguments["out"], batch.pool), results[:2])


@pytest.mark.parametrize("name", taking("out"))
def test_rows_compile_whole_with_dynamic_sizes(name, device, same_bits):
    op = Op(name, "torch", device, torch.float32)
    batch, eager = (Batch(op, (5, 5), packed=False) for _ in range(2))
    options = {"state_indices": [3, 2], "pad_slot_id": 2, "scale": 0.5}
    options |= {"batch_invariant": True} if name in NAMES else {}
    out = torch.empty_like(batch.example.arguments["v"])
    torch.compiler.reset()
    compiled = torch.compile(op.call, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(**batch.arguments(**options), out=out)
    same_bits((out, batch.pool), eager.call(**options))


@pytest.mark.gpu
@BY_TYPE
@pytest.mark.parametrize("invariant", [False, True])
def test_a_cuda_graph_replays_with_other_slots_and_offsets(chunked, same_bits, invariant, kind):
    batch, eager = (Batch(chunked, x, dtype=kind) for x in [(100, 150, 50), (20, 80, 200)])
    captured = everything(batch, batch_invariant=invariant)
    other = everything(eager, (0, 7, 8), batch_invariant=invariant)
    chunked.call(**captured)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = chunked.call(**captured)
    for name in ("state_indices", "cu_seqlens", "initial_state"):
        captured[name].copy_(other[name])
    graph.replay()
    same_bits(results, chunked.call(**other))


@pytest.mark.offline
@pytest.mark.parametrize("name", ["chunk_gated_delta_rule", "chunk_kda", "chunk_rwkv7"])
@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.arch)
def test_it_all_compiles_for_every_card(card, name):
    size = 64 if name == "chunk_rwkv7" else 128
    batch = Batch(Op(name, "triton", "cpu", torch.bfloat16), (70, 3, 9), key=size, value=size)
    with compiling_for(card) as kernels:
        batch.op.call(**everything(batch))
    assert {"_chain", "_prefill_finish"} <= {kernel.name for kernel in kernels}
    assert defects(kernels, card) == []
