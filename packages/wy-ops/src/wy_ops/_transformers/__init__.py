"""`patch_transformers`: which names in Hugging Face's modeling code are replaced, and by what."""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ops_common._backend import Backend, choose_backend
from ops_common._patch import Patch
from wy_ops._transformers import adapters
from wy_ops._transformers.packing import packing_call

# The adapters depend on private calls, so a release is added only once the tests pass on it.
_RELEASES = ("5.17", "5.18", "5.19", "5.20", "5.21", "5.22", "5.23")

# For each family, the class that holds its decoder layers.
_TEXT_MODELS = {
    "qwen3_5": "Qwen3_5TextModel",
    "qwen3_5_moe": "Qwen3_5MoeTextModel",
    "qwen3_next": "Qwen3NextModel",
    "olmo_hybrid": "OlmoHybridModel",
}

# The layers look these up on every call. Transformers' choice of fla, causal-conv1d or a hub
# kernel is made inside them, so it is replaced too.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "torch_chunk_gated_delta_rule": adapters.chunked_rule,
    "torch_recurrent_gated_delta_rule": adapters.recurrent_rule,
    "causal_conv1d_fn": adapters.convolution,
}


def _changes(family: str, backend: Backend) -> Iterator[tuple[Any, str, Any]]:
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    for name in (*_FUNCTIONS, _TEXT_MODELS[family]):
        if not hasattr(module, name):
            raise RuntimeError(f"cannot patch transformers: {module.__name__} has no {name}")
    for name, adapter in _FUNCTIONS.items():
        yield module, name, functools.partial(adapter, backend)
    # Not `forward`: accelerate's hooks keep the one that a model had when it was loaded.
    model = getattr(module, _TEXT_MODELS[family])
    yield model, "__call__", packing_call(model)


def patch_transformers(backend: Backend = "auto") -> Patch:
    """Make Hugging Face's Qwen3.5, Qwen3.5-MoE, Qwen3-Next and OLMo hybrid use these ops.

    It covers training, prefill and decoding, in models made before or after the call, and gives
    each document of a packed batch what it would get alone.

    Args:
        backend: `"auto"` is Triton on a GPU and PyTorch elsewhere.

    Returns:
        A handle whose `undo()` takes the patch back. It is also a context manager.

    Raises:
        RuntimeError: this release of transformers is not supported. Nothing has been changed.
    """
    choose_backend(backend, torch.empty(0, dtype=torch.float32))
    version = importlib.import_module("transformers").__version__
    if ".".join(version.split(".")[:2]) not in _RELEASES:
        raise RuntimeError(
            f"patch_transformers needs transformers {_RELEASES[0]} to {_RELEASES[-1]}, "
            f"got {version}"
        )
    return Patch([change for family in _TEXT_MODELS for change in _changes(family, backend)])
