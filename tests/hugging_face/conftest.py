"""Small random models for `patch_transformers`. "Stock" is transformers' own PyTorch code."""

import contextlib
import functools
import importlib
import inspect
import types
from unittest import mock

import pytest
import torch

import dplr_ops
import wy_ops
from dplr_ops._integrations.transformers import RULE as KDA
from ops_common._integrations.transformers import adapters, families
from ops_common._integrations.transformers.tiny import VOCABULARY, tiny_model
from ops_common.testing._accuracy import assert_alike, cotangent
from wy_ops._integrations.transformers import RULE as GATED
from wy_ops._ops import mixer

# Shorter than the convolution, and longer than a chunk.
LENGTHS = (5, 1, 2, 37, 3)


@pytest.fixture(scope="session")
def transformers():
    return importlib.import_module("transformers")


@pytest.fixture(scope="session")
def release(transformers):
    return tuple(map(int, transformers.__version__.split(".")[:2]))


@pytest.fixture(scope="session")
def installed():
    return {name: families.load(x, name) for x in (GATED, KDA) for name in families.tested_names(x)}


@pytest.fixture(scope="module", autouse=True)
def stock(installed):
    """Where fla is installed, transformers may choose it, even for the CPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends.cudnn, "allow_tf32", False)
        for family in installed.values():
            for name in (*adapters.functions(family.rule), "causal_conv1d_update"):
                patch.setattr(family.module, name, inspect.unwrap(getattr(family.module, name)))
        yield


@pytest.fixture(scope="session")
def build(installed, device):
    def make(name="qwen3_5", **changes):
        if name not in installed:
            pytest.skip(f"this release has no {name}")
        if name.startswith("qwen4"):
            changes = {"indexer_budget": 8} | changes  # So that its attention is sparse.
        if name == "glm5_next":
            changes = {"index_topk": 8} | changes
        torch.manual_seed(0)
        return tiny_model(installed[name], **changes).to(device)

    return make


@pytest.fixture(scope="session", params=GATED.tested + KDA.tested)
def model(request, build):
    return build(request.param)


@pytest.fixture(scope="session")
def qwen(build):
    return build()


@pytest.fixture(scope="session")
def tokens(device):
    def draw(*shape):
        generator = torch.Generator().manual_seed(1)
        return torch.randint(1, VOCABULARY, shape, generator=generator).to(device)

    return draw


@pytest.fixture(scope="session")
def tensor(device):
    return functools.partial(torch.tensor, device=device)


@pytest.fixture(scope="session")
def left_padded(tokens, device):
    mask = (torch.arange(9) >= torch.tensor([[0], [4], [8]])).long().to(device)
    return {"input_ids": tokens(3, 9) * mask, "attention_mask": mask}


@pytest.fixture(scope="session")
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

    names = "chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule", "causal_conv1d"
    chunked, recurrent, convolution = spies = [mock.Mock(wraps=getattr(wy_ops, x)) for x in names]
    kda = [mock.Mock(wraps=x) for x in (KDA.chunked, KDA.recurrent)]
    calls = types.SimpleNamespace(chunked=chunked, recurrent=recurrent, convolution=convolution)
    with (
        wy_ops.patch_transformers(backend),
        dplr_ops.patch_transformers(backend),
        mock.patch.multiple(GATED, chunked=chunked, recurrent=recurrent),
        mock.patch.multiple(KDA, chunked=kda[0], recurrent=kda[1]),
        mock.patch.object(adapters, "causal_conv1d", convolution),
        mock.patch.multiple(mixer, **dict(zip(names, spies, strict=True))),
        mock.patch.object(mixer, "conv_rule", wraps=mixer.conv_rule) as fused,
    ):
        yield calls
    if kda[0].called:
        calls.chunked, calls.recurrent = kda
    assert fused.called or (calls.chunked.called and convolution.called)


def with_gradients(model, logits):
    model.zero_grad()
    logits.backward(cotangent(0, logits))
    gradients = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return {"logits": logits.detach()} | gradients


def solo(model, ids, lengths=LENGTHS):
    return torch.cat([model(x, use_cache=False).logits for x in ids.split(lengths, 1)], 1)


def cache_of(output):
    return output.get("cache", output.get("past_key_values"))


def generate(model, batch, new=5, **options):
    options |= {"output_logits": True, "return_dict_in_generate": True}
    return model.generate(**batch, max_new_tokens=new, do_sample=False, **options)


def assert_same(x, expected):
    assert_alike({"logits": x}, {"logits": expected})


def assert_same_generation(result, expected):
    assert torch.equal(result.sequences, expected.sequences)
    assert_same(torch.stack(result.logits), torch.stack(expected.logits))
