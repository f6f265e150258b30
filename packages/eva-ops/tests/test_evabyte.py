"""`patch_evabyte` on a stand-in with EvaByte's modules, names and calls, but no kernels."""

import copy
import importlib
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from eva_ops import _reference, patch_evabyte
from eva_ops._integrations.evabyte import generation, training

WINDOW, CHUNK, SCALE = 8, 2, 0.3

SOURCES = {
    "__init__": """
def stock_kernel(*args):
    raise RuntimeError("a stock kernel ran")
""",
    "eva_cache": """
class EvaStaticCacheForTriton:
    def __init__(self, length=0):
        self.length = length

    def get_seq_length(self):
        return self.length
""",
    "eva_pt_ref": f"""
import torch

class Weights(torch.nn.Module):
    layer_idx, num_heads = 0, 1
    window_size, chunk_size, head_dim_scaling = {WINDOW}, {CHUNK}, {SCALE}

    def __init__(self):
        super().__init__()
        pooling = map(torch.nn.Parameter, torch.randn(2, 1, 1, 1, 1, 16) / 4)
        self.adaptive_mu_k, self.adaptive_phi = pooling
        self.q_proj, self.k_proj, self.v_proj = (
            lambda x, i=i: x.chunk(3, 2)[i] for i in range(3)
        )
        self.o_proj = lambda x: x

class EvaAttention(Weights):
    def forward(self, x, **options):
        raise RuntimeError("the stock PyTorch path ran")
""",
    "eva": f"""
from . import stock_kernel as eva_agg_func_triton, stock_kernel as eva_prep_kv_func_triton
from .eva_pt_ref import Weights

USE_TRITON_IMPL = True

def apply_rotary_pos_emb(q, k, cos, sin, position_ids):
    return q * cos, k * cos

class EvaAttention(Weights):
    def forward(self, x, multibyte_decoding, **options):
        method = self._multibyte_decoding_forward if multibyte_decoding else self._triton_forward
        return method(x, **options)

    def _multibyte_decoding_forward(self, x, **options):
        raise RuntimeError("a stock tree ran")

    def _triton_forward(self, x, attention_mask, **options):
        *masks, hidden = attention_mask or [None] * 3
        q, k, v = x[:, None].chunk(3, 3)
        pooling = self.adaptive_mu_k, self.adaptive_phi, hidden, {SCALE}, {CHUNK}
        inputs = q, k, v, *eva_prep_kv_func_triton(k, v, *pooling), *masks
        return eva_agg_func_triton(*inputs, {SCALE}, {WINDOW}, {WINDOW // CHUNK})[:, 0], None, None
""",
    "multibyte_decoding_evabyte": f"""
import torch
from . import stock_kernel
from .eva_cache import EvaStaticCacheForTriton

def generate_candidates(drafts, logits, tree, paths, temperature):
    return drafts, torch.cat([drafts[0], drafts.new_zeros(1)])[paths]

class MultiByteDecodingMixin:
    _multi_byte_pred_update_cache_when_prefil_len_eq_window_size = stock_kernel
    multi_byte_pred_update_attn_mask = multi_byte_pred_update_cache = stock_kernel

    def multi_byte_generate(
        self, input_ids, attention_mask=None, max_length=None, return_acc_lengths=False
    ):
        "It takes the tree's two paths in turn, as far as they have bytes and the window has room."
        if attention_mask is not None or len(input_ids) > 1:
            raise RuntimeError("it takes one row and no mask")
        ids, cache, kept, lengths = input_ids, EvaStaticCacheForTriton(), None, []
        ancestors = ids.new_tensor([[[[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 1, 0, 1]]]])
        paths, depths = ids.new_tensor([[0, 1, 3], [0, 2, -1]]), ids.new_tensor([[0, 1, 1, 2]])
        outputs = [self(self.table[ids], use_cache=True, past_key_values=cache)]
        cache = self._multi_byte_pred_update_cache_when_prefil_len_eq_window_size(cache)
        while ids.shape[1] < max_length:
            drafts = (ids[:, -1:] + ids.new_tensor([1, 2, 3, 5])) % len(self.table)
            drafts, spelled = generate_candidates(drafts, None, None, paths, temperature=0)
            mask, kept = self.multi_byte_pred_update_attn_mask(0, drafts, kept, ancestors, cache)
            out = self(
                self.table[drafts], mask, True, past_key_values=cache,
                position_ids=depths + ids.shape[1], multibyte_decoding=True,
            )
            best = ids.new_tensor(len(lengths) % 2)
            taken = min(int((spelled[best] >= 0).sum()), {WINDOW} - cache.get_past_window_pos(0))
            cache = self.multi_byte_pred_update_cache(cache, paths, best, taken)
            ids = torch.cat([ids, spelled[None, best, :taken]], 1)
            outputs.append(out[:, :, paths[best, :taken]])
            lengths.append(taken)
        self.runs.append((ids, torch.cat(outputs, 2)))
        return (ids, lengths) if return_acc_lengths else ids
""",
    "modeling_evabyte": """
import types
import torch
from . import eva, eva_pt_ref, stock_kernel
from .eva_cache import EvaStaticCacheForTriton
from .multibyte_decoding_evabyte import MultiByteDecodingMixin

USE_TRITON_IMPL = True

class EvaByteDecoderLayer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.self_attn = (eva if USE_TRITON_IMPL else eva_pt_ref).EvaAttention()

    def forward(self, hidden_states, **options):
        out, _, cache = self.self_attn(hidden_states, **options)
        return out.repeat(1, 1, 3), cache

class EvaByteModel(torch.nn.Module):
    _prepare_eva_generation_attn_mask_triton = stock_kernel

    def __init__(self):
        super().__init__()
        self.config = types.SimpleNamespace(use_cache=True)
        self.layer = EvaByteDecoderLayer()

    def forward(self, input_ids, attention_mask, position_ids=None, past_key_values=None,
                use_cache=None, multibyte_decoding=None):
        x, mask, cache, cos = input_ids, attention_mask, past_key_values, None
        if use_cache and not USE_TRITON_IMPL:
            raise RuntimeError("the stock PyTorch path ran")
        if use_cache:
            cache = EvaStaticCacheForTriton() if cache is None else cache
            if not multibyte_decoding:
                mask = self._prepare_eva_generation_attn_mask_triton(mask, x, True, cache)
            cos = position_ids[:, None, :, None].to(x).cos()
        out, self.cache = self.layer(
            x, attention_mask=mask, position_ids=position_ids, past_key_value=cache,
            use_cache=use_cache, cos=cos, sin=None, multibyte_decoding=multibyte_decoding,
        )
        return out[:, None, :, :16]

class EvaByteForCausalLM(torch.nn.Module, MultiByteDecodingMixin):
    def __init__(self):
        super().__init__()
        self.model, self.runs = EvaByteModel(), []
        self.generation_config = types.SimpleNamespace(pad_token_id=None, eos_token_id=[77, 78])
        self.register_buffer("table", torch.randn(11, 48))

    def forward(self, x, mask=None, use_cache=False, **options):
        return self.model(x, mask, use_cache=use_cache, **options)

    @torch.no_grad()
    def generate(self, x, prompt, after_step=lambda: None):
        "It takes the rest of `x` a token at a time."
        outputs = [self(x[:, :prompt], use_cache=True)]
        cache = self.model.cache
        for token in x[:, prompt:].split(1, 1):
            outputs.append(self(token, use_cache=True, past_key_values=cache))
            after_step()
        return torch.cat(outputs, 2), cache

    def prepare_inputs_for_generation(self, input_ids, **inputs):
        return inputs
""",
}


@pytest.fixture
def code(tmp_path, monkeypatch):
    """The stand-in's modules, freshly imported under a name that says nothing of EvaByte."""
    folder = tmp_path / "remote_0f3a"
    folder.mkdir()
    for name, source in SOURCES.items():
        (folder / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    modeling = importlib.import_module("remote_0f3a.modeling_evabyte")
    yield SimpleNamespace(
        modeling=modeling,
        eva=modeling.eva,
        cache=sys.modules["remote_0f3a.eva_cache"],
        plain=modeling.eva_pt_ref,
        multibyte=sys.modules["remote_0f3a.multibyte_decoding_evabyte"],
    )
    for name in [name for name in sys.modules if name.startswith("remote_0f3a")]:
        del sys.modules[name]


@pytest.fixture
def model(code, device):
    torch.manual_seed(0)
    return code.modeling.EvaByteForCausalLM().to(device)


@pytest.fixture
def x(device):
    """Queries, keys and values side by side, for two and a half windows."""
    values = torch.randn(1, 20, 48, generator=torch.Generator().manual_seed(1))
    return values.to(device).requires_grad_()


@pytest.fixture
def calls(monkeypatch):
    """The name and backend of each op that the patch has called."""
    log = []

    def spy(module, name):
        op = getattr(module, name)

        def call(*args, **kwargs):
            log.append((name, kwargs["backend"]))
            return op(*args, **kwargs)

        monkeypatch.setattr(module, name, call)

    for name in ("eva_attention", "eva_prep_kv", "eva_agg"):
        spy(training, name)
    for name in ("eva_attention", "eva_decode"):
        spy(generation, name)
    return log


def snapshot(code):
    modules = list(vars(code).values())
    classes = [x for module in modules for x in vars(module).values() if isinstance(x, type)]
    return [dict(vars(owner)) for owner in modules + classes]


def operands(model, x):
    layer = model.model.layer.self_attn
    return [t.double() for t in (*x[:, None].chunk(3, 3), layer.adaptive_mu_k, layer.adaptive_phi)]


def expected(model, x, doc_ids=None):
    return _reference.eva_attention(
        *operands(model, x), window_size=WINDOW, chunk_size=CHUNK, scale=SCALE, doc_ids=doc_ids
    )


def solo(model, x):
    """One row through a call with a cache, where the stand-in scales q and k by cos(position)."""
    factor = torch.arange(x.shape[1], device=x.device)[:, None].cos()
    return expected(model, torch.cat([x[..., :32] * factor, x[..., 32:]], 2))


def assert_close(got, want):
    for a, b in zip(got, want, strict=True):
        assert a.shape == b.shape
        assert (a - b).norm() <= 1e-4 * b.norm()


def with_gradients(out, model, x):
    return out, *torch.autograd.grad(out.square().sum(), [x, *model.parameters()])


@pytest.mark.parametrize("ids", [None, [1] * 3 + [2] * 15 + [0] * 2], ids=["plain", "packed"])
def test_training_is_one_fused_call(model, x, calls, backend, ids):
    doc_ids = ids and torch.tensor([ids], device=x.device)
    with patch_evabyte(model, backend=backend):
        got = with_gradients(model(x, doc_ids), model, x)
    assert calls == [("eva_attention", backend)]
    assert_close(got, with_gradients(expected(model, x, doc_ids), model, x))


@pytest.mark.parametrize(
    ("mask", "ids"),
    [
        (None, [1] * 5 + [2] * 15),
        ([True] * 18 + [False] * 2, [1] * 5 + [2] * 13 + [0] * 2),
        ([1] * 9 + [2] * 11, [1] * 9 + [2] * 11),
    ],
    ids=["alone", "padded", "overruled"],
)
def test_positions_mark_documents(model, x, mask, ids):
    positions = torch.tensor([[*range(5), *range(7), *range(50, 58)]], device=x.device)
    with patch_evabyte(model, backend="torch"):
        got = model(x, mask and torch.tensor([mask], device=x.device), position_ids=positions)
        with pytest.raises(ValueError, match=r"packed.*use_cache=False"):
            model(x, position_ids=positions, use_cache=True)
    assert_close([got], [expected(model, x, torch.tensor([ids], device=x.device))])


def test_dense_masks_are_obeyed(model, x, calls):
    masks = [torch.rand(1, 1, 20, n, device=x.device) < 0.3 for n in (WINDOW, 20 // CHUNK, 1)]
    with patch_evabyte(model, backend="torch"):
        got = with_gradients(model(x, tuple(masks)), model, x)
    assert calls == [("eva_prep_kv", "torch"), ("eva_agg", "torch")]
    q, k, v, mu, phi = operands(model, x)
    pooled = _reference.eva_prep_kv(k, v, mu, phi, masks[2], SCALE, CHUNK)
    want = _reference.eva_agg(q, k, v, *pooled, *masks[:2], SCALE, WINDOW, WINDOW // CHUNK)
    assert_close(got, with_gradients(want, model, x))


@pytest.mark.parametrize("triton_path", [True, False])
@torch.no_grad()
def test_every_step_is_eva_decode_on_a_cache_that_grows(code, x, calls, backend, triton_path):
    code.modeling.USE_TRITON_IMPL = triton_path
    model, cache, outputs = code.modeling.EvaByteForCausalLM().to(x.device), None, []
    with patch_evabyte(model, backend):
        for piece in x.split([7, 1, 1, 10, 1], 1):
            outputs.append(model(piece, use_cache=True, past_key_values=cache))
            cache = model.model.cache
    assert calls == [("eva_decode", backend)] * 5
    assert isinstance(cache, code.cache.EvaStaticCacheForTriton)
    assert (len(cache), cache.get_seq_length()) == (1, 20)
    assert_close([torch.cat(outputs, 2)], [solo(model, x)])


@pytest.mark.parametrize("kind", [torch.bool, torch.long, torch.float32])
@pytest.mark.parametrize("positioned", [False, True])
@torch.no_grad()
def test_left_padded_rows_get_what_they_would_alone(model, x, kind, positioned):
    rows = torch.cat([x, x.roll(5, 1)])
    mask = (torch.arange(20) >= torch.tensor([[0], [5]])).to(x.device, kind)
    positions, cache, outputs = (mask.long().cumsum(1) - 1).masked_fill(mask == 0, 1), None, []
    with patch_evabyte(model):
        for start, stop in (0, 11), (11, 12), (12, 19), (19, 20):
            options = {"position_ids": positions[:, start:stop]} if positioned else {}
            piece = rows[:, start:stop], mask[:, :stop]
            outputs.append(model(*piece, True, past_key_values=cache, **options))
            cache = model.model.cache
    out, alone = torch.cat(outputs, 2), solo(model, x)
    assert_close([out[:1], out[1:, :, 5:]], [alone, alone[:, :, :15]])


@pytest.mark.parametrize("padding", [[], [0, 1, 2], [17, 18, 19], [9]], ids=str)
def test_a_prompt_has_gradients_and_still_fills_the_cache(model, x, padding):
    real = [t for t in range(20) if t not in padding]
    mask = torch.tensor([[t in real for t in range(20)]], device=x.device)
    with patch_evabyte(model):
        got = with_gradients(model(x, mask, use_cache=True)[:, :, real], model, x)
        step = model(x[:, :1], use_cache=True, past_key_values=model.model.cache)
    assert_close(got, with_gradients(solo(model, x[:, real]), model, x))
    assert_close([step], [solo(model, x[:, [*real, 0]])[:, :, -1:]])


@torch.no_grad()
def test_the_models_own_cache_is_taken_over_and_can_be_copied_and_reordered(code, model, x):
    rows, stock = torch.cat([x, x.flip(1)]), code.cache.EvaStaticCacheForTriton
    with patch_evabyte(model):
        model(rows[:, :13], use_cache=True, past_key_values=(cache := stock()))
        cache = pickle.loads(pickle.dumps(copy.deepcopy(cache)))
        cache.reorder_cache(torch.tensor([1, 0]))
        out = model(rows.flip(0)[:, 13:], use_cache=True, past_key_values=cache)
        with pytest.raises(ValueError, match="past_key_values was filled without"):
            model(x, use_cache=True, past_key_values=stock(4))
        with pytest.raises(ValueError, match=r"past_key_values must have .* 1 rows, got 2"):
            model(x, use_cache=True, past_key_values=cache)
    assert_close([out], [solo(model, rows.flip(0))[:, :, 13:]])


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_generation_replays_all_but_two_steps_of_each_window(model, x, calls, mode):
    with patch_evabyte(model.eval()), mode():
        out, cache = model.generate(x, 3)
        assert len(calls) == 1 + 3 * 2
        assert_close([out], [solo(model, x)])
        assert pickle.loads(pickle.dumps(cache)).get_seq_length() == 20
        reserved = torch.cuda.memory_reserved()
        for _ in range(20):
            assert torch.equal(model.generate(x, 3)[0], out)
        assert torch.cuda.memory_reserved() == reserved
        model.multi_byte_generate(torch.arange(8, device="cuda")[None], max_length=24)
    ids, scored = model.runs[0]
    assert_close([scored], [solo(model, model.table[ids])])


@pytest.mark.parametrize("reason", ["option", "hook", "replaced forward", "other thread"])
def test_generation_stays_eager_where_a_graph_would_be_wrong(model, x, calls, reason):
    attention, started, finish = model.eval().model.layer.self_attn, Event(), Event()
    with patch_evabyte(model, cuda_graphs=reason != "option"), ThreadPoolExecutor() as pool:
        if reason == "hook":
            attention.register_forward_hook(lambda *args: None)
        elif reason == "replaced forward":
            attention.forward = attention.forward
        elif reason == "other thread":
            pool.submit(model.generate, x[:, :4], 3, lambda: started.set() or finish.wait(60))
            assert started.wait(60)
            calls.clear()
        out, _ = model.generate(x, 3)
        finish.set()
    assert len(calls) == 18
    assert_close([out], [solo(model, x)])


@torch.no_grad()
def test_multi_byte_generation_scores_trees(model, calls, backend, device):
    prompt = torch.arange(8, device=device)[None]
    with patch_evabyte(model, backend):
        ids, lengths = model.multi_byte_generate(prompt, max_length=18, return_acc_lengths=True)
    assert lengths == [3, 2, 3, 2]
    assert calls == [("eva_decode", backend)] * 5
    assert_close([model.runs[0][1]], [solo(model, model.table[ids])])


@torch.no_grad()
def test_multi_byte_generation_takes_a_left_padded_batch(model, device):
    prompts = torch.tensor([[1, 2, 3, 4, 5, 6, 7], [0, 0, 0, 9, 8, 7, 6]], device=device)
    with patch_evabyte(model):
        ids, lengths = model.multi_byte_generate(prompts, prompts != 0, 12, True)
        alone = model.multi_byte_generate(input_ids=prompts[1:, 3:], max_length=9)
    assert lengths == [[1, 2, 3], [3, 1, 3]]
    assert ids[1].tolist() == [0, 0, 0, *alone[0].tolist()]
    assert ids[0].tolist() == [*model.runs[0][0][0].tolist(), 77]
    for run, out in model.runs:
        assert_close([out], [solo(model, model.table[run])])


def test_generating_from_right_padding_is_refused(model, calls):
    ids = torch.tensor([[1, 2, 3], [4, 5, 0]])
    with patch_evabyte(model):
        assert model.prepare_inputs_for_generation(ids, attention_mask=ids.flip(1) != 0)
        with pytest.raises(ValueError, match="on the left"):
            model.prepare_inputs_for_generation(ids, attention_mask=ids != 0)
        with pytest.raises(ValueError, match="on the left"):
            model.multi_byte_generate(ids, ids != 0)
    assert not calls


@pytest.mark.parametrize(
    "mask", [torch.ones(1, 19), torch.ones(1, 1, 20, 20), torch.full((1, 20), -torch.inf)]
)
def test_a_bad_mask_with_a_cache_is_named(model, x, calls, mask):
    with patch_evabyte(model), pytest.raises(ValueError, match="attention_mask"):
        model(x, mask, use_cache=True)
    assert not calls


@pytest.mark.parametrize("mask", [torch.tensor([[1] * 5 + [2] * 15]), (None, None, None)])
def test_packed_documents_with_a_cache_are_refused(model, x, mask):
    with patch_evabyte(model), pytest.raises(ValueError, match=r"packed.*use_cache=False"):
        model(x, mask, use_cache=True)


def test_a_bad_training_mask_is_named(model, x):
    with patch_evabyte(model):
        with pytest.raises(TypeError, match=r"attention_mask.*float32"):
            model(x, x.new_ones(1, 20))
        with pytest.raises(ValueError, match=r"attention_mask.*\[1, 19\]"):
            model(x, x.new_ones(1, 19, dtype=torch.long))


@pytest.mark.parametrize(("triton_path", "stock"), [(True, "kernel"), (False, "PyTorch path")])
def test_undo_restores_everything(code, x, triton_path, stock):
    code.modeling.USE_TRITON_IMPL = triton_path
    model = code.modeling.EvaByteForCausalLM().to(x.device)
    before = snapshot(code)
    patch = patch_evabyte(model)
    assert_close([model(x)], [expected(model, x)])
    patch.undo()
    patch.undo()
    assert snapshot(code) == before
    with pytest.raises(RuntimeError, match=f"stock {stock} ran"):
        model(x)


@pytest.mark.parametrize("first_undone", [0, 1])
def test_patching_twice(code, model, x, calls, first_undone):
    before = snapshot(code)
    backends = ["auto", "torch"]
    patches = [patch_evabyte(model, backend) for backend in backends]
    assert not hasattr(code.eva.EvaAttention._triton_forward.__wrapped__, "__wrapped__")
    model(x)
    patches.pop(first_undone).undo()
    assert_close([model(x)], [expected(model, x)])
    assert calls == [("eva_attention", "torch"), ("eva_attention", backends[1 - first_undone])]
    patches.pop().undo()
    assert snapshot(code) == before


@pytest.mark.parametrize("given", ["wrapper", "backbone", "subclass", "copy"])
def test_the_code_is_found_from_any_holder(code, model, x, given):
    holder = {
        "wrapper": lambda: nn.ModuleDict({"module": nn.Sequential(model)}),
        "backbone": lambda: model.model,
        "subclass": type("EvaByteModel", (code.modeling.EvaByteModel,), {}),
        "copy": lambda: copy.deepcopy(model),
    }[given]()
    with patch_evabyte(holder):
        assert_close([model(x)], [expected(model, x)])


def test_bad_arguments(code, model):
    before = snapshot(code)
    with pytest.raises(TypeError, match=r"torch\.nn\.Module, got str"):
        patch_evabyte("evabyte/EvaByte")
    with pytest.raises(TypeError, match="EvaByteModel, got EvaByteDecoderLayer"):
        patch_evabyte(model.model.layer)
    with pytest.raises(ValueError, match=r"backend.*'cuda'"):
        patch_evabyte(model, backend="cuda")
    model.model.layer = nn.Identity()
    with pytest.raises(ValueError, match="no EvaAttention layers"):
        patch_evabyte(model)
    assert snapshot(code) == before


@pytest.mark.parametrize(
    "path",
    [
        "eva.eva_agg_func_triton",
        "eva.eva_prep_kv_func_triton",
        "eva.EvaAttention._triton_forward",
        "eva.EvaAttention._multibyte_decoding_forward",
        "eva.apply_rotary_pos_emb",
        "multibyte.EvaStaticCacheForTriton",
        "multibyte.generate_candidates",
        "multibyte.MultiByteDecodingMixin.multi_byte_pred_update_cache",
        "multibyte.MultiByteDecodingMixin.multi_byte_generate",
        "modeling.USE_TRITON_IMPL",
        "modeling.EvaByteDecoderLayer",
        "modeling.MultiByteDecodingMixin",
        "modeling.EvaByteModel._prepare_eva_generation_attn_mask_triton",
    ],
)
def test_a_missing_name_changes_nothing(code, model, path):
    *parents, name = path.split(".")
    owner = code
    for parent in parents:
        owner = getattr(owner, parent)
    delattr(owner, name)
    before = snapshot(code)
    with pytest.raises(ValueError, match=f"has no {name}"):
        patch_evabyte(model)
    assert snapshot(code) == before


def test_a_missing_module_changes_nothing(code, model):
    before = snapshot(code)
    sys.modules[code.eva.__name__] = None
    with pytest.raises(ValueError, match=r"cannot import the eva\.py"):
        patch_evabyte(model)
    del sys.modules[code.modeling.__name__]
    with pytest.raises(ValueError, match=r"modeling_evabyte must be in sys\.modules"):
        patch_evabyte(model)
    assert snapshot(code) == before
