"""The calling convention that all layers share."""

import copy
import itertools

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from ops_common.testing._accuracy import assert_alike, relative_error


def close(x, expected):
    assert relative_error(x, expected) < 1e-4


def tensors_of(cache):
    return {name: x.clone() for name, x in vars(cache).items() if torch.is_tensor(x)}


def test_both_backends_agree_with_float64(layer, make, name, rows, train):
    expected = train(make(name, backend="torch").double(), rows(2, 37, torch.float64))
    assert_alike(train(layer, rows(2, 37)), expected)


def test_autocast(layer, rows, train, device):
    with torch.autocast(device, torch.bfloat16):
        results = train(layer, rows(1, 40))
    expected = train(layer, rows(1, 40))
    assert results["y"].dtype == torch.bfloat16
    assert relative_error(results["y"], expected["y"]) < 2e-2
    assert relative_error(results["dx"], expected["dx"]) < 4e-2


def test_packed_sequences_get_what_they_would_alone(layer, rows, train, device):
    x, offsets = rows(1, 40), [0, 1, 1, 23, 36]
    packed = train(layer, x, cu_seqlens=torch.tensor(offsets, device=device))
    alone = [train(layer, x[:, a:b]) for a, b in itertools.pairwise(offsets) if a < b]
    expected = {name: sum(part[name] for part in alone) for name, _ in layer.named_parameters()}
    for name in ("y", "dx"):
        expected[name] = torch.cat([*(part[name] for part in alone), x[:, 36:] * 0], 1)
    assert_alike(packed, expected)


@pytest.mark.parametrize("kind", [torch.bool, torch.int64], ids=str)
def test_padding_is_skipped_even_if_it_holds_nan(layer, rows, train, device, kind):
    index = torch.arange(20, device=device)
    real = torch.stack([index >= 7, index < 11, index % 3 > 0, index < 0])
    x = rows(4, 20).masked_fill(~real[..., None], torch.nan)
    results = train(layer, x, attention_mask=real.to(kind))
    alone = [train(layer, x[row, real[row]][None]) for row in range(3)]
    for name in ("y", "dx"):
        close(results[name][real], torch.cat([part[name][0] for part in alone]))
        assert not results[name][~real].any()
    for name, _ in layer.named_parameters():
        close(results[name], sum(part[name] for part in alone))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_prompt_and_steps_equal_one_call(layer, rows, mode):
    x = rows(2, 44)
    with mode():
        cache = layer.new_cache(2, 44)
        pieces = [layer(part, cache=cache) for part in x.split([19, 1, 0, 1, 3, 20], 1)]
    close(torch.cat(pieces, 1).detach(), layer(x).detach())


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    real=st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=30),
    step=st.integers(1, 30),
)
@torch.no_grad()
def test_a_cache_takes_any_padding(make, name, rows, device, real, step):
    layer, real = make(name), torch.tensor(real, device=device).T
    x, cache = rows(*real.shape), layer.new_cache(2, 30)
    calls = zip(x.split(step, 1), real.split(step, 1), strict=True)
    y = torch.cat([layer(part, cache=cache, attention_mask=mask) for part, mask in calls], 1)
    for row in range(2):
        close(y[row, real[row]], layer(x[row, real[row]][None])[0])
    assert not y[~real].any()


@pytest.mark.parametrize("name", ["gated", "rwkv7", "kda"])
@torch.no_grad()
def test_a_cache_has_a_row_for_each_packed_sequence(layer, rows, device):
    x, cache = rows(2, 40), layer.new_cache(3, 40)
    offsets = torch.tensor([[0, 30, 30, 69], [0, 2, 2, 3]], device=device)
    layer(torch.cat([x[0, :30], x[1, :39]])[None], cache=cache, cu_seqlens=offsets[0])
    y = layer(torch.cat([x[0, 30:32], x[1, 39:]])[None], cache=cache, cu_seqlens=offsets[1])
    whole = layer(x)
    close(y[0], torch.cat([whole[0, 30:32], whole[1, 39:]]))
    assert not cache.recurrent_state[1].any()


def test_a_cache_outlives_inference_mode_and_resets(layer, rows):
    with torch.inference_mode():
        cache = copy.deepcopy(layer.new_cache(1, 8))
    with torch.no_grad():
        first = layer(rows(1, 3), cache=cache)
        cache.reset()
        assert torch.equal(layer(rows(1, 3), cache=cache), first)


@pytest.mark.parametrize("marks", ["none", "cu_seqlens", "attention_mask"])
def test_training_compiles_whole(layer, rows, train, device, marks):
    torch.compiler.reset()
    keywords = {
        "none": {},
        "cu_seqlens": {"cu_seqlens": torch.tensor([0, 9, 20], device=device)},
        "attention_mask": {"attention_mask": torch.arange(20, device=device)[None].clamp(0, 1)},
    }[marks]
    function = torch.compile(layer, fullgraph=True, backend="aot_eager")
    x = rows(1, 20)
    assert_alike(train(layer, x, function, **keywords), train(layer, x, **keywords))


@torch.no_grad()
def test_decoding_compiles_whole(layer, rows):
    torch.compiler.reset()
    function = torch.compile(layer, fullgraph=True, backend="aot_eager")
    x, cache = rows(2, 23), layer.new_cache(2, 23)
    pieces = [function(part.clone(), cache=cache) for part in x.split([20, 1, 1, 1], 1)]
    close(torch.cat(pieces, 1), layer(x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(layer, rows, train, reentrant):
    x = rows(1, 20).requires_grad_()
    checkpoint(layer, x, use_reentrant=reentrant).sin().sum().backward()
    expected = train(layer, x)
    for name, leaf in [("dx", x), *layer.named_parameters()]:
        assert torch.equal(leaf.grad, expected[name])


@pytest.mark.gpu
@torch.no_grad()
def test_a_decode_step_replays_in_a_cuda_graph(layer, rows):
    x, cache = rows(2, 12), layer.new_cache(2, 12)
    token = x[:, :1].clone()
    layer(token, cache=cache)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(token, cache=cache)
    cache.reset()
    pieces = []
    for part in x.split(1, 1):
        token.copy_(part)
        graph.replay()
        pieces.append(y.clone())
    close(torch.cat(pieces, 1), layer(x))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x: {"x": x[..., :31]}, ValueError, "x must have shape"),
        (lambda x: {"x": x[:1]}, ValueError, "cache.* must have shape"),
        (lambda x: {"cache": {}}, TypeError, "cache must come from"),
        (lambda x: {"attention_mask": x[..., 0]}, TypeError, "attention_mask must have an integer"),
        (lambda x: {"attention_mask": x[0].bool()}, ValueError, "attention_mask must have shape"),
        (lambda x: {"cu_seqlens": torch.tensor([0, 3])}, ValueError, "batch of 1"),
        (
            lambda x: {"x": x[:1], "cu_seqlens": torch.tensor([0, 2, 1])},
            ValueError,
            "cu_seqlens (must start|cannot be used)",
        ),
        (lambda x: {"cp_group": "world"}, (TypeError, ValueError), "cp_group"),
    ],
    ids=["width", "batch", "cache", "float_mask", "mask", "packed_batch", "offsets", "group"],
)
@torch.no_grad()
def test_a_bad_call_leaves_the_cache_as_it_was(layer, rows, change, error, message):
    x, cache = rows(2, 3), layer.new_cache(2, 8)
    layer(x, cache=cache)
    before = tensors_of(cache)
    with pytest.raises(error, match=message):
        layer(**{"x": x, "cache": cache} | change(x))
    torch.testing.assert_close(tensors_of(cache), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["gated", "rwkv7", "kda"])
@torch.no_grad()
def test_a_cache_whose_rows_share_memory_is_refused(layer, rows):
    cache = layer.new_cache(2, 8)
    cache.recurrent_state = cache.recurrent_state[:1].expand_as(cache.recurrent_state)
    with pytest.raises(ValueError, match="recurrent_state must have no expanded axis"):
        layer(rows(2, 1), cache=cache)
    assert not cache.conv_state.any()


def test_checkpointing_refuses_a_cache(make, name, rows):
    layer = make(name)
    cache = layer.new_cache(1, 16)
    y = checkpoint(layer, rows(1, 4).requires_grad_(), cache=cache, use_reentrant=False)
    before = tensors_of(cache)
    with pytest.raises(ValueError, match="checkpointing"):
        y.sum().backward()
    torch.testing.assert_close(tensors_of(cache), before, rtol=0, atol=0)


def test_a_mask_of_document_ids_is_refused(make, name):
    with pytest.raises(ValueError, match=r"only 0 and 1.*cu_seqlens"):
        make(name).cpu()(torch.zeros(1, 3, 32), attention_mask=torch.tensor([[1, 1, 2]]))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gated", {"num_heads": 3}),
        ("gated", {"conv_size": 9}),
        ("gated", {"norm_eps": -1}),
        ("kda", {"lower_bound": 0.0}),
        ("rwkv7", {"head_dim": 24}),
        ("rwkv7", {"layer_idx": 2, "num_hidden_layers": 2}),
        ("eva", {"head_dim": 15}),
        ("eva", {"num_kv_heads": 3}),
        ("eva", {"window_size": 7}),
        ("eva", {"backend": "cuda"}),
    ],
    ids=str,
)
def test_bad_sizes_are_named(make, name, options):
    with pytest.raises(ValueError, match=list(options)[-1].removeprefix("norm_")):
        make(name, **options)
