"""`patch_transformers`, on small random models. "Stock" is transformers' own PyTorch code."""

import contextlib
import copy
import functools
import importlib
import inspect
import types
from unittest import mock

import pytest
import torch

import wy_ops
from ops_common.testing._accuracy import (
    TOLERANCES,
    assert_alike,
    cotangent,
    differentiate,
    relative_error,
)

pytestmark = pytest.mark.transformers

EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "experts_implementation": "eager",
}
FAMILIES = {
    "qwen3_5": ("Qwen3_5TextConfig", {"head_dim": 16, "intermediate_size": 32}),
    "qwen3_5_moe": ("Qwen3_5MoeTextConfig", {"head_dim": 16, **EXPERTS}),
    "qwen3_next": ("Qwen3NextConfig", {"head_dim": 16, **EXPERTS}),
    "olmo_hybrid": ("OlmoHybridConfig", {"intermediate_size": 32}),
}
REPLACED = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule", "causal_conv1d_fn")
VOCABULARY = 64
# Shorter than the convolution, and longer than a chunk.
LENGTHS = (5, 1, 2, 37, 3)
SIGNALS = {
    "position_ids": ["position_ids"],
    "seq_idx": ["seq_idx"],
    "offsets": ["cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"],
}


@pytest.fixture(scope="module")
def transformers():
    return importlib.import_module("transformers")


@pytest.fixture(scope="module")
def modules():
    return [importlib.import_module(f"transformers.models.{x}.modeling_{x}") for x in FAMILIES]


@pytest.fixture(scope="module", autouse=True)
def stock(modules):
    """Where fla is installed, transformers would choose it, even for the CPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends.cudnn, "allow_tf32", False)
        for module in modules:
            for name in (*REPLACED, "causal_conv1d_update"):
                patch.setattr(module, name, inspect.unwrap(getattr(module, name)))
        yield


def configure(transformers, family, **changes):
    name, own = FAMILIES[family]
    shared = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 32,
        "initializer_range": 0.2,
        "pad_token_id": 0,
        "eos_token_id": None,
    }
    return getattr(transformers, name)(**shared | own | changes)


def remembering(model):
    """The initial decay forgets within a token or two, which would hide a wrong state."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.detach().fill_(-3)
    return model.eval()


@pytest.fixture(scope="module")
def build(transformers, device):
    def make(family="qwen3_5", **changes):
        torch.manual_seed(0)
        config = configure(transformers, family, **changes)
        return remembering(transformers.AutoModelForCausalLM.from_config(config)).to(device)

    return make


@pytest.fixture(scope="module", params=list(FAMILIES))
def model(request, build):
    return build(request.param)


@pytest.fixture(scope="module")
def qwen(build):
    return build()


@pytest.fixture(scope="module")
def tokens(device):
    def draw(*shape):
        generator = torch.Generator().manual_seed(1)
        return torch.randint(1, VOCABULARY, shape, generator=generator).to(device)

    return draw


@pytest.fixture(scope="module")
def left_padded(tokens, device):
    mask = (torch.arange(9) >= torch.tensor([[0], [4], [8]])).long().to(device)
    return {"input_ids": tokens(3, 9) * mask, "attention_mask": mask}


@pytest.fixture(scope="module")
def packed(transformers, tokens, device):
    collate = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )
    batch = collate([{"input_ids": x} for x in tokens(sum(LENGTHS)).split(LENGTHS)])
    del batch["labels"]
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in batch.items()}


@contextlib.contextmanager
def patched(backend="torch"):
    """Yields the calls that reach each of our ops. It fails if none does."""
    from wy_ops._transformers import adapters

    def spy(name):
        return mock.patch.object(adapters, name, wraps=getattr(adapters, name))

    with (
        wy_ops.patch_transformers(backend),
        spy("chunk_gated_delta_rule") as chunked,
        spy("fused_recurrent_gated_delta_rule") as recurrent,
        spy("short_convolution") as convolution,
    ):
        yield types.SimpleNamespace(chunked=chunked, recurrent=recurrent, convolution=convolution)
    assert chunked.called
    assert convolution.called


def with_gradients(model, logits):
    model.zero_grad()
    logits.backward(cotangent(0, logits))
    return {"logits": logits.detach()} | {name: x.grad for name, x in model.named_parameters()}


def solo(model, ids, lengths=LENGTHS):
    return torch.cat([model(x, use_cache=False).logits for x in ids.split(lengths, 1)], 1)


def generate(model, batch, new=5, **options):
    options |= {"output_logits": True, "return_dict_in_generate": True}
    return model.generate(**batch, max_new_tokens=new, do_sample=False, **options)


def assert_same(x, expected):
    assert_alike({"logits": x}, {"logits": expected})


def assert_same_generation(result, expected):
    assert torch.equal(result.sequences, expected.sequences)
    assert_same(torch.stack(result.logits), torch.stack(expected.logits))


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
            cache = output.past_key_values
            logits.append(output.logits.detach())
    assert (calls.chunked.call_count, calls.recurrent.call_count) == (2 * 3, 2 * 2)
    assert_same(torch.cat(logits, 1), model(ids).logits.detach())


@pytest.fixture(scope="module")
def alone(packed):
    @functools.cache
    def results(model):
        return with_gradients(model, solo(model, packed["input_ids"]))

    return results


@pytest.mark.parametrize("signal", [*SIGNALS, "all"])
def test_packed_equals_solo(model, packed, alone, signal):
    expected = alone(model)
    batch = {name: packed[name] for name in ["input_ids", *SIGNALS.get(signal, packed)]}
    with patched():
        output = model(**batch)
        assert_alike(with_gradients(model, output.logits), expected)
    assert output.past_key_values is None


def test_packed_with_checkpointing(qwen, packed, alone):
    expected, model = alone(qwen), copy.deepcopy(qwen).train()
    model.gradient_checkpointing_enable()
    with patched() as calls:
        logits = model(packed["input_ids"], position_ids=packed["position_ids"]).logits
        assert_alike(with_gradients(model, logits), expected)
    assert calls.chunked.call_count == 2 * 2


@pytest.mark.parametrize("signal", ["position_ids", "seq_idx", "cu_seq_lens_q"])
@torch.no_grad()
def test_packed_rows_with_padding(qwen, tokens, device, signal):
    ids = tokens(2, 7)
    mask = torch.tensor([[1, 1, 1, 1, 1, 1, 1], [0, 1, 1, 1, 1, 1, 0]], device=device)
    values = {
        "position_ids": [[0, 1, 2, 0, 1, 2, 3], [0, 1, 2, 0, 1, 2, 3]],
        "seq_idx": [[0, 0, 0, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0, 0]],
        "cu_seq_lens_q": [0, 3, 3, 7, 10, 14],
    }
    expected = solo(qwen, ids[mask == 1][None], (3, 4, 2, 3))
    with patched():
        logits = qwen(ids, mask, **{signal: torch.tensor(values[signal], device=device)}).logits
    assert_same(logits[mask == 1][None], expected)


@pytest.mark.parametrize("planes", [(), (3,), (4,)])
@torch.no_grad()
def test_packed_positions_that_never_restart(qwen, packed, device, planes):
    ids = packed["input_ids"]
    positions = torch.arange(ids.shape[1], device=device).expand(*planes, 1, -1)
    with patched():
        hidden = qwen.model(ids, None, positions, seq_idx=packed["seq_idx"]).last_hidden_state
    assert_same(qwen.lm_head(hidden), solo(qwen, ids))


@pytest.mark.parametrize("signal", SIGNALS)
@torch.no_grad()
def test_packed_text_in_the_multimodal_model(transformers, packed, device, signal):
    torch.manual_seed(0)
    config = transformers.Qwen3_5Config(
        text_config=configure(transformers, "qwen3_5").to_dict(),
        vision_config={"depth": 1, "hidden_size": 16, "num_heads": 1, "out_hidden_size": 32},
    )
    model = remembering(transformers.Qwen3_5ForConditionalGeneration(config)).to(device)
    with patched():
        logits = model(packed["input_ids"], **{x: packed[x] for x in SIGNALS[signal]}).logits
    assert_same(logits, solo(model, packed["input_ids"]))


@torch.no_grad()
def test_unpacked_positions_keep_the_cache(qwen, left_padded):
    positions = (left_padded["attention_mask"].cumsum(1) - 1).clamp(min=0)
    expected = qwen(**left_padded, position_ids=positions).logits
    with patched():
        output = qwen(**left_padded, position_ids=positions)
    assert output.past_key_values.get_seq_length() == 9
    assert_same(output.logits, expected)


@pytest.mark.parametrize("signal", SIGNALS)
def test_packing_reads_no_value_on_the_host(packed, signal):
    """A meta tensor has none to read."""
    from wy_ops._transformers.packing import _packed_call

    given = {name: packed[name] for name in ["input_ids", SIGNALS[signal][0]]}
    call = _packed_call({name: x.to("meta") for name, x in given.items()}, caches_by_default=False)
    assert call["seq_idx"].shape == call["position_ids"].shape == (1, sum(LENGTHS))


@torch.no_grad()
def test_packed_under_compile(build, packed):
    model = build(num_hidden_layers=1, layer_types=["linear_attention"])
    ids, positions = packed["input_ids"], packed["position_ids"]
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    with wy_ops.patch_transformers("torch"):
        logits = compiled(ids, position_ids=positions, use_cache=False).logits
    assert_same(logits, solo(model, ids))


def test_triton_backend(build, packed, tokens):
    model = build(num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    prompt = {"input_ids": tokens(1, 5)}
    expected = with_gradients(model, solo(model, packed["input_ids"])), generate(model, prompt, 3)
    with patched("triton") as calls:
        assert_alike(with_gradients(model, model(**packed).logits), expected[0])
        assert_same_generation(generate(model, prompt, 3), expected[1])
    made = calls.chunked.call_args_list + calls.recurrent.call_args_list
    assert [call.kwargs["backend"] for call in made] == ["triton"] * 4


@pytest.mark.parametrize(
    ("dtype", "width", "activation", "biased"),
    [
        (torch.bfloat16, 4, "silu", False),
        (torch.float32, 2, None, False),
        (torch.float16, 3, "gelu", True),
    ],
)
def test_convolution(modules, backend, device, dtype, width, activation, biased):
    """Over several tiles each way, with a row that ends inside one."""
    torch.manual_seed(0)
    shapes = {"x": (2, 80, 35), "weight": (80, width)} | ({"bias": (80,)} if biased else {})
    given = {name: torch.randn(shape).to(device, dtype) for name, shape in shapes.items()}
    lengths = [1, 20, 2, 12]
    documents = torch.arange(4).repeat_interleave(torch.tensor(lengths)).expand(2, -1).to(device)

    def convolve(x, **rest):
        return modules[0].causal_conv1d_fn(x, **rest, activation=activation)

    expected = differentiate(
        lambda x, **rest: torch.cat([convolve(part, **rest) for part in x.split(lengths, 2)], 2),
        {name: x.double() for name, x in given.items()},
    )
    with wy_ops.patch_transformers(backend):
        results = differentiate(convolve, given | {"seq_idx": documents})
    assert results["output0"].stride(1) == 1
    for name, x in expected.items():
        assert relative_error(results[name], x) <= TOLERANCES[dtype][name != "output0"], name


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


def test_wins_over_other_kernels(modules, build, tokens, monkeypatch):
    theirs = mock.Mock()
    for name in REPLACED:
        monkeypatch.setattr(modules[0], name, theirs)
    with patched() as calls:
        generate(build(), {"input_ids": tokens(1, 4)}, 2)
    assert calls.recurrent.called
    assert not theirs.called


def snapshot(modules):
    classes = [x for module in modules for x in vars(module).values() if isinstance(x, type)]
    return [dict(vars(owner)) for owner in (*modules, *classes)]


@pytest.mark.parametrize("order", [1, -1])
@torch.no_grad()
def test_two_patches_and_their_undo(modules, qwen, packed, order):
    leaky, expected = qwen(**packed).logits, solo(qwen, packed["input_ids"])
    before = snapshot(modules)
    patches = [wy_ops.patch_transformers("torch") for _ in range(2)][::order]
    while patches:
        with patches.pop():
            assert_same(qwen(**packed).logits, expected)
    assert snapshot(modules) == before
    assert torch.equal(qwen(**packed).logits, leaky)
    assert relative_error(leaky, expected) > 0.1


@pytest.mark.parametrize("version", ["4.57.1", "5.16.2", "5.24.0.dev0", "5.170.0"])
def test_unknown_version(modules, monkeypatch, version):
    monkeypatch.setattr("transformers.__version__", version)
    before = snapshot(modules)
    with pytest.raises(RuntimeError, match=f"needs transformers 5.17 to 5.23, got {version}"):
        wy_ops.patch_transformers()
    assert snapshot(modules) == before


@pytest.mark.parametrize("name", [*REPLACED, "OlmoHybridModel"])
def test_missing_name(modules, monkeypatch, name):
    monkeypatch.delattr(modules[-1], name)
    before = snapshot(modules)
    with pytest.raises(RuntimeError, match=f"modeling_olmo_hybrid has no {name}"):
        wy_ops.patch_transformers()
    assert snapshot(modules) == before


def test_unknown_backend():
    with pytest.raises(ValueError, match="backend must be"):
        wy_ops.patch_transformers("cuda")


def test_bad_packing(transformers, qwen, packed):
    ids, seq_idx = packed["input_ids"], packed["seq_idx"]
    with wy_ops.patch_transformers("torch"):
        for call in (
            lambda: qwen(ids, position_ids=packed["position_ids"], use_cache=True),
            lambda: qwen(**packed, past_key_values=transformers.DynamicCache(config=qwen.config)),
            lambda: qwen.model.forward(ids, seq_idx=seq_idx),
        ):
            with pytest.raises(ValueError, match="a packed batch cannot have a cache"):
                call()
        with pytest.raises(ValueError, match="seq_idx must have shape"):
            qwen(ids, seq_idx=seq_idx[:, 1:])
        with pytest.raises(TypeError, match="cu_seq_lens_q must be a tensor"):
            qwen(ids, cu_seq_lens_q=[0, 48])
        with pytest.raises(ValueError, match="must start at 0"):
            qwen(ids, cu_seq_lens_q=torch.tensor([5, 48]))
