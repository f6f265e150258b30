"""DTensors on real processes, against the call on whole tensors."""

import functools
import re

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import opregistry
from ops_common.testing._accuracy import assert_alike, cotangent, differentiate
from ops_common.testing._op import Op

GATED, CONV = "chunk_gated_delta_rule", "causal_conv1d"
STEPS = ["fused_recurrent_gated_delta_rule", "fused_recurrent_rwkv7", "fused_recurrent_kda", CONV]
NAMES = [GATED, "chunk_rwkv7", "chunk_dplr_delta_rule", "chunk_kda", *STEPS]


@functools.cache
def mesh_of(*shape):
    return init_device_mesh("cpu", shape)


def example_of(name, **sizes):
    example = Op(name, "torch", "cpu", torch.float32).example(length=9, key=16, value=16, **sizes)
    if "gated" in name:
        A_log, dt_bias = torch.linspace(-3, 0, 2 * example.arguments["v"].shape[2]).chunk(2)
        example = example.replace(use_gate_in_kernel=True, A_log=A_log, dt_bias=dt_bias)
    return example


def distribute(example, sharded):
    """`sharded` has a letter for each dimension of the mesh. Parameters stay replicated."""
    mesh, arguments = mesh_of(*[4 if len(sharded) == 1 else 2] * len(sharded)), {}
    for name, x in example.floats.items():
        axes = example.axes.get(name, "").replace("c", "h")
        placements = [Shard(axes.index(y)) if y in axes else Replicate() for y in sharded]
        arguments[name] = distribute_tensor(x, mesh, placements)
    return example.arguments | arguments


def run(group, name, example, sharded, compile=False):
    def incoming(i, x):
        return distribute_tensor(cotangent(i, x.full_tensor()), x.device_mesh, x.placements)

    function = opregistry.get(name)
    if compile:
        function = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    results = differentiate(function, distribute(example, sharded), incoming)
    return {name: x.full_tensor() for name, x in results.items()}


def check(ranks, name, example, *options):
    expected = differentiate(opregistry.get(name), example.arguments)
    for results in ranks(4, run, name, example, *options):
        assert_alike(results, expected)


@pytest.mark.parametrize("sharded", ["b", "h", "bh", "-h"])
@pytest.mark.parametrize("name", NAMES)
def test_sharded_by_batch_or_heads(ranks, name, sharded):
    check(ranks, name, example_of(name, batch=4, heads=4, group=2), sharded)


@pytest.mark.parametrize("sharded", ["b", "h"])
def test_uneven_shards(ranks, sharded):
    check(ranks, GATED, example_of(GATED, batch=3, heads=5), sharded)


@pytest.mark.parametrize("name", [GATED, CONV])
def test_packed_and_compiled(ranks, name):
    example = Op(name, "torch", "cpu", torch.float32).packed(example_of(name, heads=4), 0, 2, 9)
    check(ranks, name, example, "h", True)


def step(group, name, example):
    arguments = example.arguments if group is None else distribute(example, "h")
    with torch.no_grad():
        out, pool = opregistry.get(name)(**arguments, state_indices=torch.tensor([1, 0]))
    assert pool is arguments["initial_state"]
    return [x if group is None else x.full_tensor() for x in (out, pool)]


@pytest.mark.parametrize("name", STEPS)
def test_a_pool_that_is_sharded_by_heads(ranks, name):
    example = example_of(name, batch=2, heads=4)
    results = ranks(4, step, name, example)
    torch.testing.assert_close(results[0], step(None, name, example))


def misplace(group, example, sharded, name, placement):
    arguments = distribute(example, sharded)
    whole, mesh = example.arguments[name], mesh_of(4)
    if placement is None:
        arguments[name] = whole
    elif placement.is_partial():
        arguments[name] = DTensor.from_local(whole, mesh, [placement])
    else:
        arguments[name] = distribute_tensor(whole, mesh, [placement])
    opregistry.get(GATED)(**arguments)


@pytest.mark.parametrize(
    ("heads", "sharded", "name", "placement", "message"),
    [
        (4, "h", "v", Shard(1), r"^v must be replicated, or sharded by batch or heads.*dim=1"),
        (4, "h", "q", Partial(), r"^q must be replicated.*Partial"),
        (4, "h", "k", Shard(0), r"^k must be a DTensor that is sharded like v"),
        (4, "b", "A_log", Shard(0), r"^A_log must be a DTensor that is replicated"),
        (4, "h", "v", None, r"^v must be a DTensor"),
        (2, "h", "v", Shard(2), r"^q's heads must divide evenly among 4"),
    ],
    ids=["time", "partial", "unlike", "parameter", "plain", "groups"],
)
def test_other_placements_are_refused_by_name(ranks, heads, sharded, name, placement, message):
    example = example_of(GATED, batch=4, heads=heads, group=2)
    for error in ranks(4, misplace, example, sharded, name, placement):
        assert isinstance(error, ValueError)
        assert re.search(message, str(error))


@pytest.mark.parametrize("name", ["chunk_kda", "fused_recurrent_kda"])
def test_kdas_bias_needs_even_heads(ranks, name):
    example = example_of(name, heads=3)
    gate = {"dt_bias": torch.zeros(example.arguments["g"][0, 0].numel()), "lower_bound": -5.0}
    for error in ranks(4, shard_by_heads, name, example.replace(**gate, use_gate_in_kernel=True)):
        assert isinstance(error, ValueError)
        assert "dt_bias's heads must divide evenly among 4 ranks, got 3" in str(error)


def shard_by_heads(group, name, example):
    mesh = mesh_of(4)
    v = distribute_tensor(example.arguments["v"], mesh, [Shard(2)], src_data_rank=None)
    return opregistry.get(name)(**example.replace(v=v).arguments)
