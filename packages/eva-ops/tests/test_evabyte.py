"""`patch_evabyte` on a stand-in with EvaByte's modules, names and calls, but no kernels."""

import copy
import importlib
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from eva_ops import _reference, patch_evabyte
from eva_ops._integrations import evabyte

WINDOW, CHUNK, SCALE = 8, 2, 0.3

SOURCES = {
    "__init__": """
def stock_kernel(*args):
    raise RuntimeError("a stock kernel ran")
""",
    "eva_pt_ref": f"""
import torch

class Weights(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mu, self.phi = map(torch.nn.Parameter, torch.randn(2, 1, 1, 1, 1, 16) / 4)

    def pooling(self, x, mask):
        return x[:, None, :, 16:32], x[:, None, :, 32:], self.mu, self.phi, mask, {SCALE}, {CHUNK}

class EvaAttention(Weights):
    def forward(self, x, **options):
        raise RuntimeError("the stock PyTorch path ran")
""",
    "eva": f"""
from . import stock_kernel as eva_agg_func_triton, stock_kernel as eva_prep_kv_func_triton
from .eva_pt_ref import Weights

USE_TRITON_IMPL = True

class EvaAttention(Weights):
    def forward(self, x, tree=False, **options):
        return self._multibyte_decoding_forward(x) if tree else self._triton_forward(x, **options)

    def _multibyte_decoding_forward(self, x):
        return x

    def _triton_forward(self, x, attention_mask=None, use_cache=False):
        *masks, hidden = attention_mask or [None] * 3
        pooling = self.pooling(x, hidden)
        inputs = x[:, None, :, :16], *pooling[:2], *eva_prep_kv_func_triton(*pooling)
        if use_cache:
            self.cached = inputs[3:]
        return eva_agg_func_triton(*inputs, *masks, {SCALE}, {WINDOW}, {WINDOW // CHUNK})
""",
    "multibyte_decoding_evabyte": """
from . import stock_kernel as triton_eva_prep_kv_fwd

class MultiByteDecodingMixin:
    def multi_byte_generate(self, input_ids, attention_mask=None, max_new_tokens=None):
        if attention_mask is not None:
            raise RuntimeError("it takes no mask")
        layer = self.model.layer
        pooling = layer.pooling(layer(input_ids, tree=True), None)
        return triton_eva_prep_kv_fwd(*pooling), max_new_tokens
""",
    "modeling_evabyte": """
import types
import torch
from . import eva, eva_pt_ref
from .multibyte_decoding_evabyte import MultiByteDecodingMixin

USE_TRITON_IMPL = True

class EvaByteModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.config = types.SimpleNamespace(use_cache=True)
        self.layer = (eva if USE_TRITON_IMPL else eva_pt_ref).EvaAttention()

    def _prepare_eva_generation_attn_mask_triton(self, mask, x, use_cache, cache):
        return None if mask is None else ["a broken mask"] * 3

    def forward(self, input_ids, attention_mask, position_ids=None, past_key_values=None,
                use_cache=None, multibyte_decoding=None):
        x, mask = input_ids, attention_mask
        if use_cache and not USE_TRITON_IMPL:
            raise RuntimeError("the stock PyTorch path ran")
        if use_cache:
            mask = self._prepare_eva_generation_attn_mask_triton(mask, x, True, past_key_values)
        return self.layer(x, attention_mask=mask, use_cache=use_cache)

class EvaByteForCausalLM(torch.nn.Module, MultiByteDecodingMixin):
    def __init__(self):
        super().__init__()
        self.model = EvaByteModel()

    def forward(self, x, mask=None, use_cache=False, **options):
        return self.model(x, mask, use_cache=use_cache, **options)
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

    def spy(name, op):
        def call(*args, **kwargs):
            log.append((name, kwargs["backend"]))
            return op(*args, **kwargs)

        return call

    for name in ("eva_attention", "eva_prep_kv", "eva_agg"):
        monkeypatch.setattr(evabyte, name, spy(name, getattr(evabyte, name)))
    return log


def snapshot(code):
    modules = list(vars(code).values())
    classes = [x for module in modules for x in vars(module).values() if isinstance(x, type)]
    return [dict(vars(owner)) for owner in modules + classes]


def operands(model, x):
    layer = model.model.layer
    return [t.double() for t in (*x[:, None].chunk(3, 3), layer.mu, layer.phi)]


def expected(model, x, doc_ids=None):
    return _reference.eva_attention(
        *operands(model, x), window_size=WINDOW, chunk_size=CHUNK, scale=SCALE, doc_ids=doc_ids
    )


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


def test_only_an_unpadded_cache_is_continued_and_by_one_byte(model, x):
    def call(length, mask=None, **options):
        options = {"position_ids": torch.arange(length)[None]} | options
        return model(x[:, :length], mask, use_cache=True, past_key_values=cache, **options)

    cache = SimpleNamespace(get_seq_length=lambda: 4)
    with patch_evabyte(model):
        assert_close([call(1)], [expected(model, x[:, :1])])
        for options in ({"length": 2}, {"length": 1, "position_ids": None}):
            with pytest.raises(ValueError, match="one byte at a time"):
                call(**options)
        cache.get_seq_length = lambda: 0
        call(4, torch.tensor([[1, 1, 1, 0]]))
        cache.get_seq_length = lambda: 4
        with pytest.raises(ValueError, match="padded prompts"):
            call(1)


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
def test_generation_gets_real_summaries(code, x, calls, triton_path):
    code.modeling.USE_TRITON_IMPL = triton_path
    model = code.modeling.EvaByteForCausalLM().to(x.device)
    summaries = _reference.eva_prep_kv(*operands(model, x)[1:], None, SCALE, CHUNK)
    with patch_evabyte(model):
        assert_close([model(x, use_cache=True)], [expected(model, x)])
        pooled, new_tokens = model.multi_byte_generate(x, torch.ones(1, 20), max_new_tokens=5)
    assert [name for name, _ in calls] == ["eva_prep_kv", "eva_agg", "eva_prep_kv"]
    assert_close(model.model.layer.cached, summaries)
    assert_close(pooled, summaries)
    assert not pooled[0].requires_grad
    assert new_tokens == 5


def test_right_padded_rows_can_be_scored(model, x):
    with patch_evabyte(model):
        out = model(x, torch.tensor([[1] * 17 + [0] * 3]), use_cache=True)
    assert_close([out[:, :, :17]], [expected(model, x[:, :17])])


@pytest.mark.parametrize("row", [[0] * 3 + [1] * 17, [1] * 16 + [0] * 3 + [1]], ids=["left", "gap"])
@pytest.mark.parametrize("kind", [torch.bool, torch.long, torch.float32])
def test_padded_generation_is_refused(model, x, calls, row, kind):
    mask = torch.tensor([[1] * 20, row], dtype=kind)
    with patch_evabyte(model):
        with pytest.raises(ValueError, match=r"padded prompts.*eva_decode"):
            model(x.expand(2, -1, -1), mask, use_cache=True)
        with pytest.raises(ValueError, match=r"padded prompts.*eva_decode"):
            model.multi_byte_generate(input_ids=x, attention_mask=mask[1:])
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
    with pytest.raises(TypeError, match="EvaByteModel, got EvaAttention"):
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
        "multibyte.triton_eva_prep_kv_fwd",
        "multibyte.MultiByteDecodingMixin.multi_byte_generate",
        "modeling.USE_TRITON_IMPL",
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
