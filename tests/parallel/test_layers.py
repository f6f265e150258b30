"""The convolution and the layers with `cp_group`, against the call in one process."""

import pytest
import torch

import wy_ops
from ops_common.testing._accuracy import assert_alike, differentiate
from ops_common.testing._op import Op
from tests.layers.small import LAYERS, WIDTH, build
from tests.parallel import ranks as workers


def joined(parts, axis):
    return torch.cat(parts, axis) if axis >= 0 else sum(parts)


@pytest.mark.parametrize(
    ("count", "length", "offsets", "kept", "wrap"),
    [
        (2, 20, None, 4, None),
        (4, 4, None, 3, None),
        (4, 8, (0, 1, 1, 4, 7), 4, None),
        (3, 30, (0, 9, 10, 22, 30, 30), 3, workers.compiled),
        (4, 40, (0, 12, 19), None, workers.checkpointed),
    ],
    ids=["plain", "one_token_each", "shorter_than_the_taps", "compiled", "no_state"],
)
def test_the_convolution(ranks, backend, device, count, length, offsets, kept, wrap):
    op = Op("causal_conv1d", "torch", "cpu", torch.float32)
    example = op.example(length=length, batch=1 if offsets else 2)
    example = op.packed(example, *offsets) if offsets else example
    state = kept and example.arguments["initial_state"][..., :kept]
    example = example.replace(initial_state=state)
    parts = ranks(count, workers.run_shard, op.name, example.replace(backend=backend), device, wrap)
    results = {n: joined([x[n] for x in parts], workers.time_axis(example, n)) for n in parts[0]}
    assert all(torch.equal(part["output1"], parts[0]["output1"]) for part in parts)
    assert_alike(results | {"output1": parts[0]["output1"]}, op.run(example))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"activation": None}, "activation"),
        ({"x": torch.ones(1, 5, 32)}, "x is"),
        ({"weight": torch.ones(32, 9)}, "from 1 to 8"),
    ],
    ids=["activation", "length", "bad_on_one"],
)
def test_ranks_that_disagree_on_a_convolution_all_raise(ranks, change, message):
    call = {"x": torch.ones(1, 8, 32), "weight": torch.ones(32, 4), "activation": "silu"}
    errors = ranks(2, workers.run_own, [("causal_conv1d", x) for x in (call, call | change)])
    assert all(isinstance(error, ValueError) and message in str(error) for error in errors)


def loss_on_one_ranks_state(group, x, weight):
    rank, count = (0, 1) if group is None else (group.rank(), group.size())
    x = x.chunk(count, 1)[rank].clone().requires_grad_()
    y, state = wy_ops.causal_conv1d(x, weight, output_final_state=True, cp_group=group)
    (y.sum() + state.square().sum() if rank == 0 else y.sum()).backward()
    return x.grad


def test_only_one_rank_may_use_the_convolutions_final_state(ranks):
    x, weight = torch.arange(24.0).view(1, 8, 3), torch.ones(3, 4)
    parts = ranks(2, loss_on_one_ranks_state, x, weight)
    torch.testing.assert_close(torch.cat(parts, 1), loss_on_one_ranks_state(None, x, weight))


def train(group, name, backend, device, x, keywords):
    layer = build(name, backend=backend).to(device)
    if group is not None:
        keywords, layout = dict(keywords), keywords.get("cp_layout", "contiguous")
        x = workers.shards(x, 1, group.size(), layout)[group.rank()]
        if "doc_ids" in keywords:
            ids = workers.shards(keywords["doc_ids"], 1, group.size(), layout)
            keywords["doc_ids"] = ids[group.rank()].to(device)

    def call(x, **parameters):
        return torch.func.functional_call(layer, parameters, x, keywords | {"cp_group": group})

    arguments = {"x": x.to(device), **dict(layer.named_parameters())}
    results = differentiate(call, arguments, lambda _, y: y.detach().cos())
    return {name: x.cpu() for name, x in results.items()}


@pytest.mark.parametrize("packed", [False, True], ids=["plain", "packed"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer(ranks, backend, device, name, packed):
    x = torch.randn(2 - packed, 48, WIDTH, generator=torch.Generator().manual_seed(0))
    keywords = {"cu_seqlens": torch.tensor([0, 15, 17, 45])} if packed else {}
    if packed and name == "eva":
        keywords = {"doc_ids": torch.ones(1, 48, dtype=torch.int64)}
    parts = ranks(3, train, name, backend, device, x, keywords)
    results = {
        n: joined([x[n] for x in parts], 1 if n in ("output0", "dx") else -1) for n in parts[0]
    }
    keywords.pop("doc_ids", None)
    assert_alike(results, train(None, name, "torch", "cpu", x, keywords))


@pytest.mark.parametrize("packed", [False, True], ids=["plain", "packed"])
def test_evas_rotary_positions_follow_the_zigzag(ranks, device, packed):
    x = torch.randn(1, 48, WIDTH, generator=torch.Generator().manual_seed(0))
    keywords = {"doc_ids": torch.tensor([[1] * 11 + [2] * 32 + [0] * 5])} if packed else {}
    parts = ranks(3, train, "eva", "auto", device, x, keywords | {"cp_layout": "zigzag"})
    results = {n: [part[n] for part in parts] for n in parts[0]}
    results = {
        n: workers.whole(pieces, 1, "zigzag") if n in ("output0", "dx") else sum(pieces)
        for n, pieces in results.items()
    }
    assert_alike(results, train(None, "eva", "torch", "cpu", x, keywords))


def call_eva_on_a_zigzag_shard(group, lengths):
    build("eva")(torch.ones(1, lengths[group.rank()], WIDTH), cp_group=group, cp_layout="zigzag")


def test_every_rank_hears_that_a_layers_shard_has_no_two_halves(ranks):
    for error in ranks(2, call_eva_on_a_zigzag_shard, [16, 15]):
        assert isinstance(error, ValueError)
        assert "x's length must be a multiple of twice window_size 8, got 15" in str(error)


def call_eva_on_a_padded_shard(group):
    build("eva")(torch.ones(1, 8, WIDTH), attention_mask=torch.ones(1, 8).bool(), cp_group=group)


def test_a_padded_shard_of_eva_is_pointed_to_doc_ids(ranks):
    for error in ranks(2, call_eva_on_a_padded_shard):
        assert isinstance(error, ValueError)
        assert "the id 0 in doc_ids" in str(error)


def decode_after_a_sharded_prompt(group, name, x):
    layer = build(name)
    cache = layer.new_cache(1, 13)
    with torch.no_grad():
        layer(x[:, :12].chunk(group.size(), 1)[group.rank()], cache=cache, cp_group=group)
        return layer(x[:, 12:], cache=cache)


@pytest.mark.parametrize("name", ["gated", "rwkv7", "kda"])
def test_a_sharded_prompt_fills_every_ranks_cache(ranks, name):
    x = torch.randn(1, 13, WIDTH, generator=torch.Generator().manual_seed(0))
    for y in ranks(2, decode_after_a_sharded_prompt, name, x):
        torch.testing.assert_close(y, build(name)(x)[:, 12:], rtol=1e-4, atol=1e-5)
