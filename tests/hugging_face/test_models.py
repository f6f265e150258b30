"""A call that marks no documents gives the stock model's result."""

from unittest import mock

import pytest
import torch

import dplr_ops
import wy_ops
from ops_common._integrations.transformers.adapters import functions
from ops_common.testing._accuracy import TOLERANCES, assert_alike, differentiate, relative_error

from .conftest import (
    GATED,
    assert_same,
    assert_same_generation,
    cache_of,
    generate,
    patched,
    solo,
    with_gradients,
)

pytestmark = pytest.mark.transformers


def test_training(model, tokens):
    ids = tokens(2, 70)
    expected = with_gradients(model, model(ids, use_cache=False).logits)
    with patched() as calls:
        assert_alike(with_gradients(model, model(ids, use_cache=False).logits), expected)
    assert (calls.chunked.call_count, calls.recurrent.call_count) == (2, 0)
    assert all(call.args[2].stride(3) == 1 for call in calls.chunked.call_args_list)


@pytest.mark.parametrize("beams", [1, 3])
def test_generation_from_left_padding(model, left_padded, beams):
    expected = generate(model, left_padded, num_beams=beams)
    with patched() as calls:
        assert_same_generation(generate(model, left_padded, num_beams=beams), expected)
    assert (calls.chunked.call_count, calls.recurrent.call_count) == (2, 2 * 4)


@pytest.mark.parametrize(
    "options",
    [{"use_cache": False}, {"cache_implementation": "static", "disable_compile": True}],
    ids=["none", "static"],
)
def test_other_caches(qwen, left_padded, options):
    expected = generate(qwen, left_padded, **options)
    with patched():
        assert_same_generation(generate(qwen, left_padded, **options), expected)


@pytest.mark.parametrize("grad", [False, True])
def test_continuing_a_cache(model, tokens, grad):
    ids, cache, logits = tokens(2, 46), None, []
    with torch.set_grad_enabled(grad), patched() as calls:
        for piece in ids.split([2, 1, 35, 1, 7], 1):
            output = model(piece, past_key_values=cache, use_cache=True)
            cache = cache_of(output)
            logits.append(output.logits.detach())
    assert (calls.chunked.call_count, calls.recurrent.call_count) == (2 * 3, 2 * 2)
    assert_same(torch.cat(logits, 1), model(ids).logits.detach())


@torch.no_grad()
def test_a_step_updates_the_state_in_place(qwen, tokens):
    with patched() as calls:
        cache = cache_of(qwen(tokens(2, 3)))
        qwen(tokens(2, 1), past_key_values=cache)
    options = calls.recurrent.call_args.kwargs
    assert options["initial_state"] is cache.layers[2].recurrent_states[0]


@torch.no_grad()
def test_unpacked_positions_keep_the_cache(qwen, left_padded):
    positions = (left_padded["attention_mask"].cumsum(1) - 1).clamp(min=0)
    expected = qwen(**left_padded, position_ids=positions).logits
    with patched():
        output = qwen(**left_padded, position_ids=positions)
    assert cache_of(output).get_seq_length() == 9
    assert_same(output.logits, expected)


@pytest.mark.parametrize("use_cache", [None, False, True])
@torch.no_grad()
def test_a_jump_in_the_positions_starts_no_document(model, tokens, tensor, use_cache):
    call = {"position_ids": tensor([[*range(12), *range(112, 124)]]), "use_cache": use_cache}
    expected = model(tokens(1, 24), **call).logits
    with patched():
        assert_same(model(tokens(1, 24), **call).logits, expected)


@pytest.mark.parametrize("kind", ["gap", "causal", "padded", "window", "prefix", "dict", "image"])
@torch.no_grad()
def test_masks_and_positions_that_mark_nothing(qwen, tokens, tensor, device, kind):
    index = torch.arange(8, device=device)
    causal, real = (index[:, None] >= index)[None, None], tensor([[0, 0, 1, 1, 1, 1, 1, 0]])
    image = [[0, 1, 2, 2, 2, 2, 4, 5], [0, 1, 2, 2, 3, 3, 4, 5], [0, 1, 2, 3, 2, 3, 4, 5]]
    call = {
        "gap": (tensor([[1, 1, 0, 0, 1, 1, 1, 1]]), tensor([[0, 1, 1, 1, 2, 3, 4, 5]])),
        "causal": (torch.where(causal, 0, -torch.inf),),
        "padded": (causal & real.bool(),),
        "window": (causal & (index[:, None] < index + 3),),
        "prefix": (causal | (index < 4),),
        "dict": ({"full_attention": causal & real.bool(), "linear_attention": real},),
        "image": (None, tensor(image)[:, None]),
    }[kind]
    expected = qwen(tokens(1, 8), *call).logits
    with patched():
        output = qwen(tokens(1, 8), *call)
    assert_same(output.logits, expected)
    assert cache_of(output).get_seq_length() == 8


@pytest.mark.parametrize("name", ["seq_idx", "cu_seq_lens_q", "attention_mask"])
@torch.no_grad()
def test_one_document_in_each_row(qwen, tokens, tensor, name):
    mark = tensor([0, 6, 12] if name == "cu_seq_lens_q" else [[2] * 6, [3] * 6])
    expected = qwen(tokens(2, 6)).logits
    with patched():
        output = qwen(tokens(2, 6), **{name: mark})
    assert_same(output.logits, expected)
    assert cache_of(output).get_seq_length() == 6


@torch.no_grad()
def test_decoding_under_compile(build, tokens):
    model, ids = build(layer_types=["linear_attention", "full_attention"]), tokens(2, 6)
    expected = model(ids).logits[:, 5:]
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    with wy_ops.patch_transformers("torch"):
        cache = cache_of(model(ids[:, :5]))
        assert_same(compiled(ids[:, 5:], None, None, cache).logits, expected)


def test_triton_backend(build, packed, tokens):
    model = build(layer_types=["linear_attention", "full_attention"])
    prompt = {"input_ids": tokens(1, 5)}
    expected = with_gradients(model, solo(model, packed["input_ids"])), generate(model, prompt, 3)
    with patched("triton") as calls:
        assert_alike(with_gradients(model, model(**packed).logits), expected[0])
        assert_same_generation(generate(model, prompt, 3), expected[1])
    # Training and the decode steps take the fused operators, so this is the prompt.
    assert [call.kwargs["backend"] for call in calls.chunked.call_args_list] == ["triton"]
    assert not calls.recurrent.called


@pytest.mark.parametrize(
    ("dtype", "width", "activation", "biased"),
    [
        (torch.bfloat16, 4, "silu", False),
        (torch.float32, 2, None, False),
        (torch.float16, 3, "gelu", True),
    ],
)
def test_convolution(installed, backend, device, dtype, width, activation, biased):
    """Over several tiles each way, with a row that ends inside one."""
    torch.manual_seed(0)
    shapes = {"x": (2, 80, 35), "weight": (80, width)} | ({"bias": (80,)} if biased else {})
    given = {name: torch.randn(shape).to(device, dtype) for name, shape in shapes.items()}
    lengths = [1, 20, 2, 12]
    documents = torch.arange(4).repeat_interleave(torch.tensor(lengths)).expand(2, -1).to(device)

    def convolve(x, **rest):
        return installed["qwen3_5"].module.causal_conv1d_fn(x, **rest, activation=activation)

    expected = differentiate(
        lambda x, **rest: torch.cat([convolve(part, **rest) for part in x.split(lengths, 2)], 2),
        {name: x.double() for name, x in given.items()},
    )
    with wy_ops.patch_transformers(backend):
        results = differentiate(convolve, given | {"seq_idx": documents})
    assert results["output0"].stride(1) == 1
    for name, x in expected.items():
        assert relative_error(results[name], x) <= TOLERANCES[dtype][name != "output0"], name


@pytest.mark.parametrize("length", [1, 12, 23])
def test_dilated_convolution(installed, device, length):
    torch.manual_seed(0)
    x, weight = torch.randn(2, 5, length, device=device), torch.randn(5, 4, device=device)
    padded = torch.nn.functional.pad(x, (9, 0))
    expected = torch.nn.functional.conv1d(padded, weight[:, None], dilation=3, groups=5)
    with wy_ops.patch_transformers("torch"):
        assert_same(installed["qwen3_5"].module.causal_conv1d_fn(x, weight, dilation=3), expected)


@torch.no_grad()
def test_keywords(qwen, tokens):
    ids = tokens(1, 6)
    expected = qwen(ids).logits
    with patched():
        assert_same(qwen(ids, num_items_in_batch=6, max_length_q=6, backend="x").logits, expected)
        assert not torch.allclose(qwen(ids, scale=0.0).logits, expected)
        with pytest.raises(ValueError, match="cp_context"):
            qwen(ids, cp_context=object())
        with pytest.raises(ValueError, match="cp_group"):
            qwen(ids, cp_group=object())


def test_wins_over_other_kernels(installed, build, tokens, monkeypatch):
    theirs = mock.Mock()
    for name in functions(GATED):
        monkeypatch.setattr(installed["qwen3_5"].module, name, theirs)
    with patched() as calls:
        generate(build(), {"input_ids": tokens(1, 4)}, 2)
    assert calls.recurrent.called
    assert not theirs.called


@torch.no_grad()
def test_glm_compiles_whole_with_a_row_shorter_than_its_index(build, tokens, release, device):
    if release < (5, 26):
        pytest.skip("its mask reads no offsets")
    model, ids = build("glm5_next", index_topk=128), tokens(1, 14)
    call = {"use_cache": False, "position_ids": torch.arange(14, device=device)[None]}
    expected = model(ids, **call).logits
    with dplr_ops.patch_transformers("torch"):
        compiled = torch.compile(model, fullgraph=True, backend="eager")
        assert_same(compiled(ids, **call).logits, expected)
