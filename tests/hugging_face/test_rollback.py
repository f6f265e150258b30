"""After a crop, a cache gives the logits of a run that never saw the cropped tokens."""

import copy

import pytest
import torch

import dplr_ops
import wy_ops

from .conftest import assert_same, assert_same_generation, cache_of, generate, patched

pytestmark = pytest.mark.transformers


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def feed(model, cache, ids, pieces):
    return torch.cat([model(x, None, None, cache).logits for x in ids.split(pieces, 1)], 1)


def recording(model, prompt, **options):
    cache = cache_of(model(prompt))
    cache.activate_past_recording(**options)
    return cache


@pytest.mark.parametrize(("pieces", "rejected"), [(4, 4), (4, 1), (1, 3), ([3, 1], 2)], ids=str)
def test_rejected_drafts(model, tokens, pieces, rejected):
    ids = tokens(2, 30)
    expected, end = model(ids).logits, 20 - rejected
    drafts = torch.cat([ids[:, 16:end], ids[:, :rejected]], 1)
    with patched():
        cache = recording(model, ids[:, :16])
        feed(model, cache, drafts, pieces)
        cache.crop(-rejected)
        assert_same(feed(model, cache, ids[:, end:], [1, 29 - end]), expected[:, end:])


def test_rejected_drafts_leave_the_ngrams(build, tokens):
    model, ids = build("qwen4_exp", ple_layer_ids=[1], eos_token_id=0), tokens(1, 20)
    expected = model(ids).logits[:, 9:]
    with patched():
        cache = recording(model, ids[:, :8])
        feed(model, cache, ids[:, 8:12], 4)
        cache.crop(-3)
        assert_same(feed(model, cache, ids[:, 9:], 11), expected)


@pytest.mark.parametrize("kept", [1, 2, 8])
def test_whatever_states_transformers_keeps(qwen, tokens, release, kept):
    if release < (5, 25):
        pytest.skip("it keeps none")
    ids = tokens(1, 30)
    expected = qwen(ids).logits
    with patched():
        cache, end = recording(qwen, ids[:, :5], recurrent_states_to_keep=kept), 5
        for rejected in (3, 0, 1, 5, 2):
            logits = feed(qwen, cache, ids[:, end : end + 5], 5)
            assert_same(logits, expected[:, end : end + 5])
            cache.crop(-rejected)
            end += 5 - rejected


@pytest.mark.parametrize("end", [0, 2, 70])
def test_cropping_into_the_prompt(transformers, qwen, tokens, backend, end):
    ids = tokens(1, 75)
    expected = qwen(ids[:, : end + 3]).logits[:, end:]
    with patched(backend):
        cache = transformers.DynamicCache(config=qwen.config)
        cache.activate_past_recording()
        feed(qwen, cache, ids, 75)
        cache = copy.deepcopy(cache)
        cache.crop(end - 75)
        assert_same(feed(qwen, cache, ids[:, end : end + 3], 3), expected)


@pytest.mark.parametrize("since", ["nothing", "too few", "crop", "reorder"])
def test_a_crop_past_the_record_changes_nothing(build, tokens, tensor, since):
    model, ids = build(layer_types=["full_attention", "linear_attention"]), tokens(2, 16)
    expected, end = model(ids).logits, {"nothing": 8, "too few": 10}.get(since, 12)
    with patched():
        cache = recording(model, ids[:, :8])
        if end > 8:
            feed(model, cache, ids[:, 8:end], 4)
        if since == "crop":
            cache.crop(0)
        if since == "reorder":
            cache.reorder_cache(tensor([1, 0]))
            ids, expected = ids.flip(0), expected.flip(0)
        with pytest.raises(ValueError, match="cannot crop 3 tokens"):
            cache.crop(-3)
        assert_same(feed(model, cache, ids[:, end:], 8), expected[:, end:])


def test_a_cache_that_is_not_recording_refuses(qwen, tokens):
    with patched(), pytest.raises(RuntimeError, match="activate_past_recording"):
        cache_of(qwen(tokens(1, 8))).crop(-4)


@pytest.mark.parametrize("drafts", ["assistant", "lookup"])
def test_assisted_decoding(model, tokens, release, drafts):
    prompt = {"input_ids": tokens(1, 5).repeat(1, 3)}
    options = {"prompt_lookup_num_tokens": 3}
    if drafts == "assistant":
        assistant = copy.deepcopy(model)
        assistant.lm_head.weight[::2] *= -1  # Some of its drafts are accepted.
        assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
        options = {"assistant_model": assistant}
    expected = generate(model, prompt, 6)
    with wy_ops.patch_transformers("torch"), dplr_ops.patch_transformers("torch"):
        if release >= (5, 25):
            assert_same_generation(generate(model, prompt, 6, **options), expected)
        else:
            with pytest.raises(ValueError, match="stateful models"):
                generate(model, prompt, 6, **options)


@pytest.mark.parametrize("end", [1, 2])
def test_steps_after_a_crop_that_leaves_less_than_a_window(transformers, model, tokens, end):
    ids = tokens(1, 6)
    expected = model(ids).logits
    with patched():
        cache = transformers.DynamicCache(config=model.config)
        cache.activate_past_recording()
        feed(model, cache, ids[:, :5], 5)
        cache.crop(end - 5)
        assert_same(feed(model, cache, ids[:, end : end + 2], 1), expected[:, end : end + 2])
        cache.crop(-1)
        assert_same(feed(model, cache, ids[:, end + 1 :], 1), expected[:, end + 1 :])
