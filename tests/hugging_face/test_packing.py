"""However a call marks its documents, each gets what it would alone, or the call is refused."""

import copy
import functools
import importlib
import itertools
import types

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import dplr_ops
import wy_ops
from ops_common._integrations.transformers.tiny import remembering, tiny_config
from ops_common.testing._accuracy import assert_alike

from .conftest import (
    LENGTHS,
    assert_same,
    assert_same_generation,
    cache_of,
    generate,
    patched,
    solo,
    with_gradients,
)

pytestmark = pytest.mark.transformers

MAIN_MARKS = ["position_ids", "seq_idx", "cu_seq_lens_q", "ids", "blocks"]


def blocks(ids):
    """The 4-D mask of the documents `ids [B, T]`, where 0 is padding."""
    return ((ids[:, :, None] == ids[:, None]) & (ids[:, None] != 0)).tril()[:, None]


@pytest.fixture(scope="module")
def marks(packed, device):
    ids, positions, length = packed["seq_idx"] + 1, packed["position_ids"], sum(LENGTHS)
    causal, ones = blocks(torch.ones_like(ids)), torch.ones_like(ids)

    def sees(row, head, query, key):
        return (ids[0, query] == ids[0, key]) & (query >= key)

    masks = {
        "ids": ids,
        "float ids": ids.float(),
        "ids that come back": ids % 2 + 1,
        "blocks": blocks(ids),
        "additive": torch.where(blocks(ids), 0, torch.finfo(torch.float32).min),
        "infinite, for each head": torch.where(blocks(ids), 0, -torch.inf).expand(-1, 2, -1, -1),
        "flex": create_block_mask(sees, 1, 1, length, length, device),
        "dict of blocks": {"full_attention": blocks(ids), "linear_attention": None},
        "dict of ids": {"full_attention": None, "linear_attention": ids},
    }
    return {name: {"attention_mask": mask} for name, mask in masks.items()} | {
        "all": {name: x for name, x in packed.items() if name != "input_ids"},
        "position_ids": {"position_ids": positions},
        "positions from 2": {"position_ids": positions + 2},
        "positions and ones": {"position_ids": positions, "attention_mask": ones},
        "positions and causal": {"position_ids": positions, "attention_mask": causal},
        "three planes": {"position_ids": positions.expand(3, -1, -1)},
        "four planes": {"position_ids": positions.expand(4, -1, -1)},
        "seq_idx": {"seq_idx": packed["seq_idx"]},
        "seq_idx that comes back": {"seq_idx": ids % 2},
        "seq_idx and a dict": {
            "seq_idx": ids,
            "attention_mask": {"full_attention": causal, "linear_attention": None},
        },
        "cu_seq_lens_q": {"cu_seq_lens_q": packed["cu_seq_lens_q"]},
        "cu_seqlens": {"cu_seqlens": packed["cu_seq_lens_q"].cpu().long()},
    }


@pytest.fixture(scope="module")
def alone(packed):
    @functools.cache
    def results(model):
        return with_gradients(model, solo(model, packed["input_ids"]))

    return results


@pytest.fixture
def patch():
    with wy_ops.patch_transformers("torch"):
        yield


@pytest.fixture
def packable(model, release):
    if model.config.model_type == "glm5_next" and release < (5, 26):
        pytest.skip("it refuses packed documents")
    return model


def test_glm_refuses_documents_that_its_attention_would_mix(build, release, packed):
    if release >= (5, 26):
        pytest.skip("it separates them")
    with dplr_ops.patch_transformers(), pytest.raises(ValueError, match="sparse attention mixes"):
        build("glm5_next")(**packed)


@pytest.mark.usefixtures("packable")
def test_gradients(model, packed, alone):
    expected = alone(model)
    with patched():
        output = model(**packed)
        assert_alike(with_gradients(model, output.logits), expected)
    assert cache_of(output) is None


@pytest.mark.usefixtures("packable")
def test_every_family(model, packed, marks, alone):
    expected = alone(model)["logits"]
    with torch.no_grad(), patched():
        logits = {name: model(packed["input_ids"], **marks[name]).logits for name in MAIN_MARKS}
    assert_alike(logits, dict.fromkeys(logits, expected))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@torch.no_grad()
def test_every_mark(build, packed, marks, attention):
    model, ids = build(attn_implementation=attention), packed["input_ids"]
    expected = solo(model, ids)
    with patched():
        logits = {name: model(ids, **mark).logits for name, mark in marks.items()}
    assert_alike(logits, dict.fromkeys(logits, expected))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(qwen, packed, alone, reentrant):
    expected, model = alone(qwen), copy.deepcopy(qwen).train()
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    with patched() as calls:
        logits = model(packed["input_ids"], position_ids=packed["position_ids"]).logits
        assert_alike(with_gradients(model, logits), expected)
    assert calls.chunked.call_count == 2 * 2


@pytest.fixture(scope="module")
def padded(tensor):
    """Documents of 3, 2, 2, 3 and 7 tokens, with padding after, before and between them."""
    ids = tensor([[1, 1, 1, 2, 2, 0, 0], [0, 1, 1, 0, 2, 2, 2], [1, 1, 1, 1, 1, 1, 1]])
    real = {"attention_mask": ids.clamp(max=1)}
    positions = [[0, 1, 2, 0, 1, 0, 0], [1, 0, 1, 1, 0, 1, 2], [0, 1, 2, 3, 4, 5, 6]]
    calls = {
        "ids": {"attention_mask": ids},
        "blocks": {"attention_mask": blocks(ids)},
        "position_ids": real | {"position_ids": tensor(positions)},
        "seq_idx": real | {"seq_idx": ids},
        "offsets with padding": real | {"cu_seq_lens_q": tensor([0, 3, 3, 7, 10, 14, 21])},
        "offsets without": real | {"cu_seq_lens_q": tensor([0, 3, 5, 7, 10, 17])},
    }
    return types.SimpleNamespace(real=ids != 0, lengths=(3, 2, 2, 3, 7), calls=calls)


@torch.no_grad()
def test_rows_with_padding(qwen, tokens, padded):
    ids, real = tokens(3, 7), padded.real
    expected = solo(qwen, ids[real][None], padded.lengths)[0]
    with patched():
        logits = {name: qwen(ids, **call).logits[real] for name, call in padded.calls.items()}
    assert_alike(logits, dict.fromkeys(logits, expected))


@pytest.mark.parametrize("offsets", [[0, 15, 39], [0, 15, 24, 39]])
@torch.no_grad()
def test_offsets_that_skip_padding(qwen, tokens, tensor, offsets):
    ids, mask = tokens(2, 24), tensor([[1] * 15 + [0] * 9, [1] * 24])
    expected = solo(qwen, ids[mask == 1][None], tensor(offsets).diff().tolist())[0]
    with patched():
        assert_same(qwen(ids, mask, cu_seq_lens_q=tensor(offsets)).logits[mask == 1], expected)


@pytest.mark.parametrize("use_cache", [None, False])
@torch.no_grad()
@pytest.mark.usefixtures("packable")
def test_a_jump_within_a_document(model, tokens, tensor, use_cache):
    ids, positions = tokens(1, 12), tensor([[0, 1, 2, 50, 51, 52, 53, 0, 1, 9, 10, 11]])
    pieces = zip(ids.split(7, 1), positions.split(7, 1), strict=True)
    expected = torch.cat([model(x, None, at, use_cache=use_cache).logits for x, at in pieces], 1)
    with patched():
        assert_same(model(ids, None, positions, use_cache=use_cache).logits, expected)


@torch.no_grad()
def test_documents_with_images(qwen, tokens, tensor):
    image = tensor([[0, 1, 1, 1, 1, 3], [0, 1, 1, 2, 2, 3], [0, 1, 2, 1, 2, 3]])[:, None]
    ids = tokens(1, 12)
    expected = torch.cat([qwen(x, None, image).logits for x in ids.split(6, 1)], 1)
    with patched():
        assert_same(qwen(ids, None, image.repeat(1, 1, 2)).logits, expected)


@pytest.mark.parametrize("planes", [(), (3,), (4,)])
@torch.no_grad()
def test_positions_that_never_restart(qwen, packed, device, planes):
    ids = packed["input_ids"]
    positions = torch.arange(ids.shape[1], device=device).expand(*planes, 1, -1)
    with patched():
        hidden = qwen.model(ids, None, positions, seq_idx=packed["seq_idx"]).last_hidden_state
    assert_same(qwen.lm_head(hidden), solo(qwen, ids))


@torch.no_grad()
def test_text_in_the_multimodal_model(transformers, installed, packed, marks, tensor, device):
    torch.manual_seed(0)
    config = transformers.Qwen3_5Config(
        text_config=tiny_config(installed["qwen3_5"]).to_dict(),
        vision_config={"depth": 1, "hidden_size": 16, "num_heads": 1, "out_hidden_size": 32},
    )
    model = remembering(transformers.Qwen3_5ForConditionalGeneration(config)).to(device)
    ids = packed["input_ids"]
    expected = solo(model, ids)
    with patched():
        logits = {name: model(ids, **marks[name]).logits for name in MAIN_MARKS}
        # After an image, it takes the positions of embeddings from the mask.
        model.model.rope_deltas = tensor([[0]])
        embedded = model.get_input_embeddings()(ids)
        logits["embedded"] = model(inputs_embeds=embedded, **marks["ids"]).logits
    assert_alike(logits, dict.fromkeys(logits, expected))


def hook(module):
    """Replace a module's `forward` as accelerate does."""
    module._old_forward = module.forward
    module.forward = lambda *args, **keywords: module._old_forward(*args, **keywords)


@pytest.mark.parametrize("way", ["forward", "class", "hooked", "hooked forward", "replaced"])
@torch.no_grad()
def test_ways_of_calling(qwen, packed, marks, way):
    ids, text = packed["input_ids"], copy.deepcopy(qwen.model)
    expected = solo(qwen, ids)
    if way.startswith("hooked"):
        hook(text)
    if way == "replaced":
        text.forward = text.forward
    with patched():
        run = text.forward if way.endswith("forward") else text
        run = functools.partial(type(text).forward, text) if way == "class" else run
        logits = {name: qwen.lm_head(run(ids, **marks[name])[0]) for name in MAIN_MARKS}
    assert_alike(logits, dict.fromkeys(logits, expected))


@torch.no_grad()
def test_hooks_outlive_the_patch(qwen, packed):
    call = {name: packed[name] for name in ("input_ids", "position_ids")}
    model = copy.deepcopy(qwen)
    with wy_ops.patch_transformers("torch"):
        hook(model.model)
        assert_same(model(**call).logits, solo(qwen, packed["input_ids"]))
    assert torch.equal(model(**call).logits, qwen(**call).logits)


@pytest.mark.parametrize("part", ["decoder", "decoder's forward", "linear", "forward"])
@torch.no_grad()
def test_a_layer_on_its_own(qwen, packed, marks, part):
    layer, x = qwen.model.layers[0], qwen.model.embed_tokens(packed["input_ids"])

    def run(x, **mark):
        if part.startswith("decoder"):
            return (layer if part == "decoder" else layer.forward)(x, None, **mark)
        return (layer.linear_attn if part == "linear" else layer.linear_attn.forward)(x, **mark)

    expected = torch.cat([run(piece) for piece in x.split(LENGTHS, 1)], 1)
    with patched():
        outputs = {name: run(x, **marks[name]) for name in MAIN_MARKS}
    assert_alike(outputs, dict.fromkeys(outputs, expected))


@pytest.mark.usefixtures("patch")
def test_an_attention_layer_on_its_own_needs_a_mask(qwen, packed):
    x = qwen.model.embed_tokens(packed["input_ids"])
    with pytest.raises(ValueError, match="needs an attention_mask that separates"):
        qwen.model.layers[1](x, None, seq_idx=packed["seq_idx"])


@pytest.fixture
def flash(monkeypatch):
    """Transformers' FlashAttention path, with PyTorch in place of the kernels."""

    def dense(q, k, v, causal, softmax_scale=None):
        q, k, v = (x.transpose(-2, -3) for x in (q, k, v))
        attend = torch.nn.functional.scaled_dot_product_attention
        out = attend(q, k, v, is_causal=causal, scale=softmax_scale, enable_gqa=True)
        return out.transpose(-2, -3)

    def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, **rest):
        assert cu_seqlens_q.dtype == torch.int32
        assert torch.equal(cu_seqlens_q, cu_seqlens_k)
        assert min(max_seqlen_q, max_seqlen_k) >= cu_seqlens_q.diff().max()
        spans = itertools.pairwise(cu_seqlens_q.tolist())
        return torch.cat([dense(q[a:b], k[a:b], v[a:b], causal, **rest) for a, b in spans])

    utilities = importlib.import_module("transformers.modeling_flash_attention_utils")
    kernels = dense, varlen, None, utilities._pad_input, utilities._unpad_input
    monkeypatch.setattr(utilities, "_lazy_imports", lambda *args, **keywords: kernels)
    monkeypatch.setattr(utilities, "_loaded_implementation", None)


@pytest.mark.usefixtures("flash")
@torch.no_grad()
def test_flash_attention_with_several_rows(build, tokens, padded):
    model, ids, real = build(), tokens(3, 7), padded.real
    expected = solo(model, ids[real][None], padded.lengths)[0]
    model.config._attn_implementation_internal = "flash_attention_2"
    with patched():
        logits = {name: model(ids, **call).logits[real] for name, call in padded.calls.items()}
    assert_alike(logits, dict.fromkeys(logits, expected))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_nan_stays_in_its_document(build, packed, backend, poison):
    model = build(layer_types=["linear_attention"])
    clean = model.model.embed_tokens(packed["input_ids"]).detach()
    others = packed["seq_idx"] != 2

    def run(x):
        output = model(inputs_embeds=x.requires_grad_(), seq_idx=packed["seq_idx"]).logits
        return output.detach(), torch.autograd.grad(output.square().sum(), x)[0]

    dirty = clean.clone()
    dirty[0, 6] = poison
    with patched(backend):
        for result, expected in zip(run(dirty), run(clean), strict=True):
            assert torch.equal(result[others], expected[others])
            assert result[~others].isnan().all()


@pytest.mark.parametrize("mark", ["position_ids", "all"])
def test_under_compile(build, packed, marks, mark):
    model, ids = build(layer_types=["linear_attention", "full_attention"]), packed["input_ids"]
    expected = with_gradients(model, solo(model, ids))
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    with wy_ops.patch_transformers("torch"):
        logits = compiled(ids, **marks[mark], use_cache=False).logits
        assert_alike(with_gradients(model, logits), expected)


@torch.no_grad()
def test_a_graph_that_cannot_separate_documents_asserts(build, packed, marks, device):
    if device != "cpu":
        pytest.skip("the assertion would end this process's use of the GPU")
    model, ids = build(layer_types=["linear_attention"]), packed["input_ids"]
    expected = model(ids, use_cache=False).logits
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    mask = marks["ids"]["attention_mask"]
    with wy_ops.patch_transformers("torch"):
        assert_same(compiled(ids, torch.ones_like(mask), use_cache=False).logits, expected)
        with pytest.raises(RuntimeError, match="mark packed documents by cu_seq_lens_q"):
            compiled(ids, mask, use_cache=False)


def test_offsets_need_no_value_on_the_host(packed):
    """As in a CUDA graph. A meta tensor has none to read."""
    from ops_common._integrations.transformers.documents import find_documents

    rows = packed["input_ids"].to("meta")
    documents = find_documents(rows, {"cu_seq_lens_q": packed["cu_seq_lens_q"].to("meta")})
    assert documents.ids.shape == rows.shape
    with pytest.raises(ValueError, match="CUDA graph needs cu_seq_lens_q"):
        find_documents(rows, {"seq_idx": packed["seq_idx"].to("meta")})


@pytest.mark.usefixtures("patch")
@pytest.mark.parametrize("mark", MAIN_MARKS)
def test_a_cache_is_refused(transformers, qwen, packed, marks, mark):
    cache = transformers.DynamicCache(config=qwen.config)
    for option in ({"use_cache": True}, {"past_key_values": cache}):
        with pytest.raises(ValueError, match="a packed batch cannot have a cache"):
            qwen(packed["input_ids"], **marks[mark], **option)
    assert cache.get_seq_length() == 0


@pytest.mark.usefixtures("patch")
def test_bad_marks(qwen, tokens, tensor):
    two = tensor([[1, 1, 1, 2, 2, 2]])
    tree = blocks(two) | (tensor(range(6)) == 0)
    unreadable = "cannot read this 4-D attention_mask"
    for call, error, message in [
        ({"seq_idx": two}, ValueError, "seq_idx must have shape"),
        ({"position_ids": two[:, 1:]}, ValueError, "position_ids must have 6 tokens"),
        ({"cu_seq_lens_q": [0, 12]}, TypeError, "cu_seq_lens_q must be a tensor"),
        ({"cu_seq_lens_q": tensor([5, 12])}, ValueError, "must start at 0"),
        ({"cu_seq_lens_q": tensor([0, 3, 6])}, ValueError, "must cover the rows"),
        ({"cu_seq_lens_q": tensor([0, 4, 10])}, ValueError, "If it skips padding"),
        ({"cu_seq_lens_q": tensor([0, 8, 12])}, ValueError, "no document in two rows"),
        ({"seq_lens": tensor([3, 3, 6])}, ValueError, "seq_lens is not read"),
        ({"attention_mask": tensor([0, 3, 12])}, ValueError, "or 4-D, got"),
        ({"attention_mask": -two}, ValueError, "ids from 1 up"),
        ({"attention_mask": tensor([[1, 0, 1, 2, 2, 2]])}, ValueError, "padding inside"),
        ({"attention_mask": tree}, ValueError, unreadable),
        ({"attention_mask": blocks(tensor([[1, 1, 2, 2, 1, 1]]))}, ValueError, unreadable),
        ({"attention_mask": blocks(two) | blocks(two).mT}, ValueError, unreadable),
        ({"attention_mask": torch.where(blocks(two), -0.5, -1e9)}, ValueError, unreadable),
        ({"attention_mask": blocks(two).float()}, ValueError, "values from 0 to 1"),
        ({"attention_mask": blocks(two).long()}, TypeError, "must be bool, or additive"),
        ({"attention_mask": two, "is_causal": False}, ValueError, "is_causal is False"),
    ]:
        with pytest.raises(error, match=message):
            qwen(tokens(2, 6), **call)


@pytest.mark.usefixtures("patch")
def test_parts_that_would_mix_documents_are_refused(build, packed):
    model = build()
    model.model.layers[2].linear_attn.forward = lambda hidden_states, **keywords: hidden_states
    with pytest.raises(ValueError, match="other code has replaced its forward"):
        model(**packed)
    model.config._attn_implementation_internal = "ring"
    with pytest.raises(ValueError, match="'ring' has no mask function"):
        model(**packed)


@pytest.mark.usefixtures("patch")
def test_what_qwen4_cannot_separate_is_refused(build, release, tokens, tensor):
    model = build("qwen4_exp", ple_layer_ids=[1], eos_token_id=0)
    with pytest.raises(ValueError, match="batch of 1" if release >= (5, 26) else "n-gram"):
        model(tokens(2, 4), position_ids=tensor([[0, 1, 0, 1]]))


def test_kda_on_the_triton_backend(build, packed, tokens):
    model = build("kimi_linear", layer_types=["linear_attention", "full_attention"])
    prompt = {"input_ids": tokens(1, 5)}
    expected = with_gradients(model, solo(model, packed["input_ids"])), generate(model, prompt, 3)
    with patched("triton") as calls:
        assert_alike(with_gradients(model, model(**packed).logits), expected[0])
        assert_same_generation(generate(model, prompt, 3), expected[1])
    assert [call.kwargs["backend"] for call in calls.recurrent.call_args_list] == ["triton"] * 2


@torch.no_grad()
def test_a_kda_decoder_layer_on_its_own_reads_the_positions(build, packed, device):
    layer = build("kimi_linear").model.layers[0]
    x = torch.randn(1, sum(LENGTHS), 32, generator=torch.Generator().manual_seed(0)).to(device)
    expected = torch.cat([layer(part) for part in x.split(LENGTHS, 1)], 1)
    with dplr_ops.patch_transformers("torch"):
        assert_same(layer(x, position_ids=packed["position_ids"]), expected)
