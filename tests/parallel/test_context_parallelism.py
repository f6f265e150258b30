"""`cp_group` on real processes, against the float64 reference and the call in one process."""

import re

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.testing._internal.distributed.fake_pg import FakeStore

from ops_common.testing._accuracy import assert_alike, measure, require
from ops_common.testing._offline import CARDS, compiling_for, defects
from ops_common.testing._op import Op, unplanned
from tests.parallel import ranks as workers

RULES = ["chunk_gated_delta_rule", "chunk_dplr_delta_rule", "chunk_rwkv7", "chunk_kda"]
EVA = "eva_attention"
EACH_RULE = pytest.mark.parametrize("name", RULES)
EACH_OP = pytest.mark.parametrize("name", [*RULES, EVA])
EACH_COUNT = pytest.mark.parametrize("count", [2, 3, 4])


@pytest.fixture(scope="module")
def nccl_rank(tmp_path_factory):
    process = workers.Ranks(1, tmp_path_factory.mktemp("nccl"), "nccl")
    yield process
    process.close()


def example_of(name, dtype=torch.float32, **sizes):
    """The rules forget slowly, so that a state dropped even three ranks back would show."""
    example = op_of(name).example(dtype, **sizes)
    x = example.arguments
    if name == EVA:
        return example
    if "beta" in x:
        return example.replace(g=x["g"].where(x["g"] < -1, x["g"] / 30), beta=x["beta"] / 8)
    decay = {"w": x["w"] - 5} if "w" in x else {"gk": x["gk"].where(x["gk"] < -1, x["gk"] / 30)}
    return example.replace(b=x["b"] / 8, **decay)


def op_of(name):
    return Op(name, "torch", "cpu", torch.float32)


def documents(*rows):
    """`doc_ids` from each row's pairs of an id and a length."""
    return torch.tensor([[i for i, length in row for _ in range(length)] for row in rows])


@pytest.fixture(scope="module")
def sharded(ranks, device):
    def run(count, name, example, backend, wrap=None, **options):
        """The results of the whole call, from its shards'."""
        example = example.replace(backend=backend, **options)
        parts = ranks(count, workers.run_shard, name, example, device, wrap)
        assert all(isinstance(part, dict) for part in parts), parts
        results = {}
        for key in parts[0]:
            pieces = [part[key] for part in parts]
            if (axis := workers.time_axis(example, key)) >= 0:
                results[key] = workers.whole(pieces, axis, workers.layout_of(example))
            elif key.startswith("d"):
                results[key] = sum(piece.double() for piece in pieces)
            else:
                torch.testing.assert_close(
                    pieces, pieces[:1] * count, rtol=0, atol=0, equal_nan=True
                )
                results[key] = pieces[0]
        return results

    return run


@pytest.fixture(scope="module")
def check(sharded):
    def run(count, name, example, backend, **options):
        results = sharded(count, name, example, backend, **options)
        require(measure(results, op_of(name).reference, example))

    return run


@EACH_OP
@EACH_COUNT
def test_float64_shards_are_exact(check, name, count):
    sizes = {"batch": 2, "heads": 2, "group": 2, "key": 12, "value": 20}
    check(count, name, example_of(name, torch.float64, length=96 * count, **sizes), "torch")


@EACH_OP
@EACH_COUNT
def test_accurate(check, name, count, backend):
    dtype = {2: torch.bfloat16, 3: torch.float32, 4: torch.float16}[count]
    sizes = {2: {"batch": 2, "group": 2}, 3: {"key": 24, "value": 40}, 4: {}}[count]
    length = 48 if count == 4 else 144
    check(count, name, example_of(name, dtype, length=length * count, **sizes), backend)


@EACH_RULE
def test_the_first_ranks_state_matters_to_the_last(name):
    example = example_of(name, length=384)
    last = op_of(name).run(example)["output0"][:, 288:]
    example.arguments["v"][:, :96] = 0
    assert (op_of(name).run(example)["output0"][:, 288:] - last).norm() > 0.05 * last.norm()


@EACH_RULE
@pytest.mark.parametrize(
    ("count", "offsets"),
    [(2, (0, 140, 140, 275)), (3, (0, 5, 5, 417, 420)), (4, (0, 0, 150, 281, 400))],
    ids=["on the edge", "through a rank", "a rank left idle"],
)
def test_packed(check, name, count, offsets, backend):
    example = example_of(name, torch.bfloat16, length=140 * count)
    check(count, name, op_of(name).packed(example, *offsets), backend)


@EACH_RULE
def test_without_states_or_with_transposed_ones(check, name, backend):
    example = example_of(name, length=60, key=16, value=24)
    check(3, name, example.replace(initial_state=None, output_final_state=False), backend)
    state = example.arguments["initial_state"].mT
    check(3, name, example.replace(initial_state=state, state_v_first=True), backend)


def test_fused_gates_parameters_get_parts_of_their_gradients(check, backend):
    example = example_of(RULES[0], length=80, group=2)
    parameters = {"A_log": torch.tensor([-5.0, -4.0]), "dt_bias": torch.tensor([0.5, -1.0])}
    check(2, RULES[0], example.replace(use_gate_in_kernel=True, **parameters), backend)


@EACH_RULE
@given(data=st.data(), count=st.integers(1, 4), length=st.sampled_from([0, 1, 33, 130]))
def test_any_offsets(sharded, name, backend, data, count, length):
    edges = st.sampled_from(range(0, count * length + 1, length or 1))
    offsets = data.draw(st.lists(edges | st.integers(0, count * length), max_size=4))
    offsets.append(data.draw(st.integers(min(length + 1, count * length), count * length)))
    example = example_of(name, length=count * length, key=16, value=8)
    example = op_of(name).packed(example, 0, *sorted(offsets))
    assert_alike(sharded(count, name, example, backend), op_of(name).run(example))


@EACH_COUNT
def test_documents_cross_shards(check, count, backend):
    length = 96 * count
    doc_ids = documents(
        [(1, 7), (2, length - 17), (0, 10)],
        [(3, 50), (0, 3), (3, 43), (4, length - 139), (3, 43)],
    )
    example = example_of(EVA, torch.bfloat16, batch=2, length=length, group=2)
    check(count, EVA, example.replace(doc_ids=doc_ids), backend)


@given(data=st.data(), count=st.integers(1, 4), chunk=st.integers(1, 4), windows=st.integers(0, 2))
def test_any_documents(sharded, backend, data, count, chunk, windows):
    length = count * windows * 2 * chunk
    runs = data.draw(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 20)), max_size=4))
    doc_ids = documents([*runs, (1, length)])[:, :length].long()
    example = example_of(EVA, length=length).replace(
        doc_ids=doc_ids, window_size=2 * chunk, chunk_size=chunk
    )
    assert_alike(sharded(count, EVA, example, backend), op_of(EVA).run(example))


@EACH_OP
def test_a_nan_crosses_shards_only_in_its_own_sequence(sharded, name, backend):
    example = example_of(name, length=192)
    axis = workers.time_axis(example, "k")
    if name == EVA:
        example = example.replace(doc_ids=documents([(1, 110), (2, 82)]))
    else:
        example = op_of(name).packed(example, 0, 110, 192)
    before = sharded(4, name, example, backend)
    example.arguments["k"].narrow(axis, 0, 40).fill_(torch.nan)
    after = sharded(4, name, example, backend)
    assert after["output0"].narrow(axis, 96, 14).isnan().all()
    for key in "output0", "dk", "dv":
        assert torch.equal(after[key].narrow(axis, 110, 82), before[key].narrow(axis, 110, 82))


@EACH_OP
@pytest.mark.parametrize("wrap", [workers.compiled, workers.checkpointed])
def test_compiled_or_checkpointed(sharded, name, wrap, device):
    example, backend = example_of(name, length=192), "auto"
    if name == EVA:
        example = example.replace(doc_ids=documents([(1, 30), (2, 162)]))
    else:
        example = op_of(name).packed(example, 0, 30, 192)
    assert_alike(sharded(2, name, example, backend, wrap), sharded(2, name, example, backend))


def zigzag_example(dtype, count, windows=1, **sizes):
    """Each of the 2 · `count` parts has this many windows of 8 tokens."""
    example = example_of(EVA, dtype, length=16 * count * windows, **sizes)
    return example.replace(window_size=8, chunk_size=2)


def documents_across_parts(count, part):
    """Runs that cross the middle of the row, end on it, and come back with an id seen before."""
    middle = count * part
    return documents(
        [(1, 3), (2, 2 * middle - 8), (0, 5)],
        [(3, part), (4, middle - part), (3, part + 1), (0, 2), (3, middle - part - 3)],
    )


@pytest.mark.parametrize("packed", [False, True], ids=["plain", "packed"])
@EACH_COUNT
def test_zigzag_is_exact_in_float64(check, count, packed):
    example = zigzag_example(torch.float64, count, 2, batch=2, heads=2, group=2, key=12, value=20)
    doc_ids = documents_across_parts(count, 16) if packed else None
    check(count, EVA, example.replace(doc_ids=doc_ids), "torch", cp_layout="zigzag")


@pytest.mark.parametrize(
    ("count", "dtype", "sizes"),
    [
        (2, torch.bfloat16, {"windows": 2, "group": 2}),
        (3, torch.float32, {"key": 24, "value": 40}),
        (4, torch.float16, {}),
    ],
    ids=["bfloat16", "odd heads", "float16"],
)
@pytest.mark.parametrize("packed", [False, True], ids=["plain", "packed"])
def test_zigzag_is_accurate(check, backend, count, dtype, sizes, packed):
    example = zigzag_example(dtype, count, batch=2, heads=1, **sizes)
    doc_ids = documents_across_parts(count, 8 * sizes.get("windows", 1)) if packed else None
    check(count, EVA, example.replace(doc_ids=doc_ids), backend, cp_layout="zigzag")


@given(data=st.data(), count=st.integers(1, 4), chunk=st.integers(1, 3), windows=st.integers(0, 2))
def test_zigzag_with_any_documents(check, data, count, chunk, windows):
    part = windows * 2 * chunk
    length = 2 * count * part
    lengths = st.sampled_from([part, 2 * part, count * part]) | st.integers(1, 20)
    runs = data.draw(st.lists(st.tuples(st.integers(0, 2), lengths), max_size=4))
    doc_ids = documents([*runs, (1, length)])[:, :length].long()
    example = example_of(EVA, torch.float64, length=length).replace(
        doc_ids=doc_ids, window_size=2 * chunk, chunk_size=chunk
    )
    check(count, EVA, example, "torch", cp_layout="zigzag")


def test_a_nan_does_not_pass_between_a_ranks_two_parts(sharded, backend):
    example = zigzag_example(torch.float32, 2, heads=1)
    example = example.replace(doc_ids=documents([(1, 20), (2, 12)]), cp_layout="zigzag")
    before = sharded(2, EVA, example, backend)
    example.arguments["k"][:, :, :8] = torch.nan
    after = sharded(2, EVA, example, backend)
    assert after["output0"][:, :, :20].isnan().all()
    for key in "output0", "dq", "dk", "dv":
        assert torch.equal(after[key][:, :, 20:], before[key][:, :, 20:])


@pytest.mark.parametrize("wrap", [workers.compiled, workers.checkpointed])
def test_zigzag_compiled_or_checkpointed(check, wrap):
    example = zigzag_example(torch.float32, 2, batch=2)
    example = example.replace(doc_ids=documents_across_parts(2, 8))
    check(2, EVA, example, "auto", wrap=wrap, cp_layout="zigzag")


def test_with_no_group_the_layout_changes_nothing():
    op, example = op_of(EVA), example_of(EVA, length=101)
    zigzag = op.run(example.replace(cp_layout="zigzag"))
    torch.testing.assert_close(zigzag, op.run(example), rtol=0, atol=0)
    with pytest.raises(ValueError, match="cp_layout must be 'contiguous' or 'zigzag', got 'ring'"):
        op.run(example.replace(cp_layout="ring"))


def refusals(ranks, calls, compile=False):
    errors = ranks(len(calls), workers.run_own, calls, compile)
    assert all(isinstance(error, ValueError | TypeError) for error in errors), errors
    return [str(error) for error in errors]


@EACH_OP
@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ({"length": 96}, {}, r"[qk] is \[.*48.* on rank 0 and \[.*96.*on rank 2"),
        ({"length": 0}, {}, "[qk] is .* on rank 0 and .* on rank 2"),
        ({"value": 8}, {}, "(v|value_size) is .* on rank 0 and .* on rank 2"),
        ({}, {"scale": 0.5}, "scale is .* on rank 0 and 0.5 on rank 2"),
        ({}, {"scale": "big"}, "scale must be a number"),
        ({}, {"v": None}, "v must be a tensor"),
    ],
    ids=["length", "empty", "head size", "scale", "bad scale", "no tensor"],
)
def test_every_rank_names_a_difference_and_carries_on(ranks, name, sizes, options, message):
    usual = name, example_of(name, length=48).arguments
    odd = name, example_of(name, **{"length": 48} | sizes).replace(**options).arguments
    assert all(re.search(message, error) for error in refusals(ranks, [usual, usual, odd]))
    assert ranks(3, workers.run_own, [usual] * 3) == [None] * 3


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (RULES[0], {"use_qk_l2norm_in_kernel": False}, "use_qk_l2norm_in_kernel is True on rank 0"),
        (RULES[0], {"use_beta_sigmoid_in_kernel": True}, "sigmoid_in_kernel is False on rank 0"),
        (RULES[0], {"g": None}, "g is torch.float32 on rank 0 and None on rank 1"),
        (RULES[2], {"decay": "log"}, "decay is logit on rank 0 and log on rank 1"),
        (RULES[2], torch.bfloat16, "r is torch.float32 on rank 0 and torch.bfloat16 on rank 1"),
    ],
)
def test_what_the_pytorch_backend_applies_first_is_compared_too(ranks, name, change, message):
    usual = example_of(name, length=48)
    odd = (
        usual.replace(**change) if isinstance(change, dict) else example_of(name, change, length=48)
    )
    errors = refusals(ranks, [(name, usual.arguments), (name, odd.arguments)])
    assert all(message in error for error in errors), errors


@EACH_OP
def test_a_compiled_rank_reports_its_bad_argument(ranks, name):
    usual = example_of(name, length=48)
    calls = [(name, x.arguments) for x in (usual, usual.replace(scale="big"))]
    assert all("scale must be a number" in error for error in refusals(ranks, calls, True))
    assert ranks(2, workers.run_own, calls[:1] * 2) == [None] * 2


def test_a_compiled_rank_reports_its_bad_offsets(ranks):
    name, example = RULES[0], example_of(RULES[0], length=48)
    calls = [(name, op_of(name).packed(example, 0, 5, end).arguments) for end in (96, 97)]
    assert all("within the length 96" in error for error in refusals(ranks, calls, True))
    assert ranks(2, workers.run_own, calls[:1] * 2) == [None] * 2


def test_different_ops_and_gradients_are_named(ranks):
    calls = [(name, example_of(name, length=48).arguments) for name in (EVA, RULES[0])]
    assert all("op is eva_attention on rank 0" in error for error in refusals(ranks, calls))
    for name, arguments in calls:
        training = arguments | {"v": arguments["v"].clone().requires_grad_()}
        errors = refusals(ranks, [(name, arguments), (name, training)])
        assert all("requires_grad is False on rank 0 and True on rank 1" in x for x in errors)


@EACH_RULE
@pytest.mark.parametrize(
    ("second", "message"),
    [
        ((0, 7, 96), "must be global"),
        ((0, 96), r"is \[3\] on"),
        ((0, 5, 97), "within the length 96"),
    ],
)
def test_offsets_must_be_global(ranks, name, second, message):
    example = example_of(name, length=48).replace(initial_state=None)
    calls = [(name, op_of(name).packed(example, *x).arguments) for x in ((0, 5, 96), second)]
    assert all(re.search(message, error) for error in refusals(ranks, calls))


@EACH_RULE
@pytest.mark.parametrize("end", [48, 40])
def test_one_shards_own_offsets_are_refused(ranks, name, end):
    example = op_of(name).packed(example_of(name, length=48), 0, 5, end)
    assert all("must be global" in x for x in refusals(ranks, [(name, example.arguments)] * 3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window_size": 32}, "length must be a multiple of window_size 32, got 48"),
        ({"cu_seqlens": torch.tensor([0, 48])}, "cu_seqlens is not supported with cp_group"),
    ],
)
def test_eva_refuses_windows_that_cross_shards(ranks, options, message):
    call = EVA, example_of(EVA, length=48).replace(**options).arguments
    assert all(message in error for error in refusals(ranks, [call, call]))


@pytest.mark.parametrize(
    ("length", "layout", "message"),
    [
        (96, "contiguous", "cp_layout is zigzag on rank 0 and contiguous on rank 1"),
        (96, None, "cp_layout must be 'contiguous' or 'zigzag', got None"),
        (144, "zigzag", "q's length must be a multiple of twice window_size 48, got 144"),
    ],
    ids=["another layout", "no layout", "three windows"],
)
def test_every_rank_hears_of_a_bad_zigzag_shard(ranks, length, layout, message):
    usual, odd = (
        (EVA, example_of(EVA, length=n).replace(cp_layout=x).arguments)
        for n, x in [(96, "zigzag"), (length, layout)]
    )
    assert all(message in error for error in refusals(ranks, [usual, odd]))
    assert ranks(2, workers.run_own, [usual] * 2) == [None] * 2


@EACH_OP
def test_a_group_must_be_one(name):
    with pytest.raises(TypeError, match=r"cp_group must be a torch\.distributed process group"):
        op_of(name).call(**example_of(name).arguments, cp_group=-100)


def at_size(name, packed, length):
    key = 64 if name == "chunk_rwkv7" else 128
    example = example_of(name, torch.bfloat16, length=length, heads=2, key=key, value=key)
    if packed and name == EVA:
        return example.replace(doc_ids=documents([(1, 700), (2, length - 1000), (0, 300)]))
    return op_of(name).packed(example, 0, 700, length - 300) if packed else example


@pytest.mark.offline
@EACH_OP
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("card", [CARDS[2], CARDS[5]], ids=lambda card: card.arch)
def test_compiles_within_shared_memory(name, packed, card, request):
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=3)
    request.addfinalizer(dist.destroy_process_group)
    example = at_size(name, packed, 3 * 2048).replace(backend="triton")
    with compiling_for(card) as kernels:
        workers.run_shard(dist.group.WORLD, name, example, "cpu")
    assert len(kernels) >= 5
    assert defects(kernels, card) == []


@pytest.mark.parametrize("heads_first", [False, True])
def test_zigzags_parts_are_views_that_the_twins_take(monkeypatch, request, device, heads_first):
    from eva_ops._kernels import operands
    from ops_common._kernels.operands import head_step

    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=3)
    request.addfinalizer(dist.destroy_process_group)
    q, k, v, d_out = torch.zeros(4, 2, 16, 2, 16, device=device).transpose(2, 3)
    q, k, v, d_out = ((x.contiguous() if heads_first else x).bfloat16() for x in (q, k, v, d_out))
    steps, buffers = [], set()

    def twin(config, module, *tensors):
        steps.extend(map(head_step, tensors))
        buffers.update(x.untyped_storage().data_ptr() for x in (*tensors[:3], *tensors[5:]))

    monkeypatch.setattr(operands, "gluon_twin", twin)
    sizes = {"window_size": 8, "chunk_size": 8, "cp_layout": "zigzag", "backend": "triton"}
    with unplanned():
        mu = q.new_zeros(2, 16).requires_grad_()
        op_of(EVA).function(q, k, v, mu, mu, cp_group=dist.group.WORLD, **sizes).backward(d_out)
    assert None not in steps
    assert buffers == {x.untyped_storage().data_ptr() for x in (q, k, v, d_out)}


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [False, True])
def test_zigzag_on_this_gpu(sharded, nccl_rank, packed):
    example = at_size(EVA, packed, 16384)
    zigzag = example.replace(cp_layout="zigzag")
    first = sharded(2, EVA, zigzag, "triton")
    torch.testing.assert_close(sharded(2, EVA, zigzag, "triton"), first, rtol=0, atol=0)
    for results in first, *nccl_rank(1, workers.replay_graph, EVA, zigzag):
        require(measure(results, op_of(EVA).call, example, "cuda"))


@pytest.mark.gpu
@EACH_OP
@pytest.mark.parametrize("packed", [False, True])
def test_models_head_sizes_on_this_gpu(sharded, name, packed):
    example = at_size(name, packed, 16384)
    first = sharded(2, name, example, "triton")
    require(measure(first, op_of(name).call, example, "cuda"))
    torch.testing.assert_close(sharded(2, name, example, "triton"), first, rtol=0, atol=0)


@pytest.mark.gpu
@EACH_OP
def test_nccl_in_a_cuda_graph(nccl_rank, name):
    example = at_size(name, True, 8192)
    (results,) = nccl_rank(1, workers.replay_graph, name, example)
    require(measure(results, op_of(name).call, example, "cuda"))
