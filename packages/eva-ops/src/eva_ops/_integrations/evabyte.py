"""`patch_evabyte`: our kernels in a loaded EvaByte model.

The model keeps its own projections, rotary embedding and cache. It calls its pooling and then its
attention by names that are bound in its modules, and those names are what we replace.

Without a cache it hands its masks to the two calls unread, and the first call's results to the
second. So a `_Fused` in place of the masks turns the pair into one `eva_attention`: the first call
only passes `mu` and `phi` along. No state is kept between the two.
"""

import functools
import importlib
import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from eva_ops._ops.agg import eva_agg
from eva_ops._ops.attention import eva_attention
from eva_ops._ops.prep_kv import eva_prep_kv
from ops_common._integrations.patch import Change, Method, Patch, wrapped
from ops_common._runtime.backends import Backend, choose_backend
from ops_common._runtime.checks import IDS, check_shape, check_type

_PADDED = (
    "attention_mask has padding, and EvaByte's own generation is wrong for padded prompts whatever "
    "the kernels. Generate from unpadded prompts, or use eva_ops.eva_decode, which takes left "
    "padding. To score a batch, pad it on the right"
)
_PACKED = (
    "attention_mask or position_ids marks packed documents, which EvaByte takes only after "
    "model.train() and with use_cache=False; for a validation loss, do that under torch.no_grad()"
)


@dataclass(frozen=True)
class _Fused:
    doc_ids: Tensor | None


def _pool(
    k: Tensor,
    v: Tensor,
    mu: Tensor,
    phi: Tensor,
    mask: Tensor | _Fused | None,
    scale: float,
    chunk: int,
    *,
    backend: Backend,
) -> tuple[Tensor, Tensor]:
    if isinstance(mask, _Fused):
        return mu, phi
    return eva_prep_kv(k, v, mu, phi, mask, scale, chunk, backend=backend)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rfa_k: Any,
    rfa_v: Any,
    window_mask: Tensor | _Fused | None,
    chunk_mask: Any,
    scale: float,
    window: int,
    per_window: int,
    *,
    backend: Backend,
) -> Tensor:
    inputs = q, k, v, rfa_k, rfa_v
    if not isinstance(window_mask, _Fused):
        return eva_agg(*inputs, window_mask, chunk_mask, scale, window, per_window, backend=backend)
    return eva_attention(
        *inputs,
        window_size=window,
        chunk_size=window // per_window,
        scale=scale,
        doc_ids=window_mask.doc_ids,
        backend=backend,
    )


def _fuse(original: Method) -> Method:
    """Wrap a layer's forward, so that a call with no cache and no dense masks is fused."""

    def forward(
        self: nn.Module,
        hidden_states: Tensor,
        *,
        attention_mask: Any = None,
        use_cache: bool = False,
        **rest: Any,
    ) -> Any:
        if not use_cache and not isinstance(attention_mask, tuple):
            if attention_mask is not None:
                check_type("attention_mask", attention_mask, IDS, hidden_states.device)
                check_shape("attention_mask", attention_mask, "B, T", [*hidden_states.shape[:2]])
            attention_mask = (_Fused(attention_mask),) * 3
        return original(
            self, hidden_states, attention_mask=attention_mask, use_cache=use_cache, **rest
        )

    return forward


def _restarts(positions: Tensor, mask: Tensor | None) -> Tensor:
    """Where a real token's position does not rise from that of the real token beside it."""
    restarts = positions.diff() <= 0
    if mask is not None:
        restarts = restarts & (mask[:, 1:] != 0) & (mask[:, :-1] != 0)
    return nn.functional.pad(restarts, (1, 0))


def _doc_ids(positions: Tensor, mask: Tensor | None, batch: int) -> Tensor:
    """`mask`, with the documents that the positions mark in each row where it marks none."""
    if mask is None:
        return (_restarts(positions, None).cumsum(1) + 1).expand(batch, -1)
    check_type("attention_mask", mask, IDS)
    check_shape("attention_mask", mask, "B, T", [batch, positions.shape[1]])
    ids = mask.long()
    numbered = (_restarts(positions, ids).cumsum(1) + 1) * ids
    return torch.where((ids > 1).any(1, keepdim=True), ids, numbered)


def _check_step(cache: Any, length: int, positions: Tensor | None) -> None:
    if getattr(cache, "eva_ops_padded", False):
        raise ValueError(_PADDED)
    if length > 1 or positions is None:
        raise ValueError(
            "EvaByte continues past_key_values by one byte at a time, with its position_ids: "
            "several bytes would see each other's future. Start a new cache with the whole text"
        )


def _guard_forward(original: Method) -> Method:
    """Wrap the backbone's forward, which alone sees the positions and the cache as given."""
    signature = inspect.signature(original)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(self, *args, **kwargs)
        call = bound.arguments
        rows, positions, mask = map(call.get, ("input_ids", "position_ids", "attention_mask"))
        if rows is None or call.get("multibyte_decoding") or isinstance(mask, tuple):
            return original(self, *args, **kwargs)
        cache = call.get("past_key_values")
        use_cache = self.config.use_cache if call.get("use_cache") is None else call["use_cache"]
        if self.training and not use_cache:
            if positions is not None:
                call["attention_mask"] = _doc_ids(positions, mask, rows.shape[0])
        elif cache is not None and cache.get_seq_length() > 0:
            _check_step(cache, rows.shape[1], positions)
        elif positions is not None and _restarts(positions, mask).any():
            raise ValueError(_PACKED)
        return original(*bound.args, **bound.kwargs)

    return forward


def _guard_cached_call(original: Method) -> Method:
    """Wrap the method that makes the masks for every call with a cache, or in `eval()` mode."""

    def make_masks(self: nn.Module, attention_mask: Any, *args: Any, **kwargs: Any) -> Any:
        if attention_mask is not None:
            if isinstance(attention_mask, tuple) or (attention_mask > 1).any():
                raise ValueError(_PACKED)
            real = attention_mask != 0
            if (real[..., 1:] & ~real[..., :-1]).any():
                raise ValueError(_PADDED)
            # The model passes its cache last. Later steps would attend to the padding in it.
            if not real.all() and hasattr(args[-1], "get_seq_length"):
                args[-1].eva_ops_padded = True
        # Padding on the right needs no mask, because no token sees what follows it.
        return original(self, None, *args, **kwargs)

    return make_masks


def _guard_multibyte(original: Method) -> Method:
    """Wrap `multi_byte_generate`, which takes no mask at all."""

    def generate(
        self: nn.Module, input_ids: Tensor, attention_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if attention_mask is not None and not attention_mask.all():
            raise ValueError(_PADDED)
        return original(self, input_ids, None, *args, **kwargs)

    return generate


def _unknown(problem: str) -> ValueError:
    return ValueError(
        f"patch_evabyte does not know this version of EvaByte's code: {problem}. "
        "It needs that of 28 February 2025, the first with training kernels"
    )


def _require(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise _unknown(f"{owner.__name__} has no {name}")
    return getattr(owner, name)


def _replace(owner: Any, name: str, value: Any) -> Change:
    _require(owner, name)
    return owner, name, value


def _classes(model: nn.Module, name: str) -> dict[type, list[nn.Module]]:
    """The classes of that name which `model`'s parts are or derive from, each with those parts."""
    found: dict[type, list[nn.Module]] = {}
    for part in model.modules():
        for base in reversed(type(part).__mro__):
            if base.__name__ == name:
                found.setdefault(base, []).append(part)
                break
    return found


def _home(owner: type) -> ModuleType:
    if owner.__module__ not in sys.modules:
        raise ValueError(
            f"{owner.__name__}'s module {owner.__module__} must be in sys.modules to be patched"
        )
    return sys.modules[owner.__module__]


def _changes(backbone: type, instances: list[nn.Module], backend: Backend) -> Iterator[Change]:
    modeling = _home(backbone)
    layers = _classes(nn.ModuleList(instances), "EvaAttention")
    if not layers:
        raise _unknown("EvaByteModel has no EvaAttention layers")
    try:
        eva = importlib.import_module(".eva", modeling.__package__)
    except (ImportError, TypeError) as error:
        raise ValueError(f"cannot import the eva.py beside {modeling.__name__}: {error}") from error
    attention = _require(eva, "EvaAttention")
    mixin = _require(modeling, "MultiByteDecodingMixin")

    pool = functools.partial(_pool, backend=backend)
    yield _replace(eva, "eva_prep_kv_func_triton", pool)
    yield _replace(eva, "eva_agg_func_triton", functools.partial(_attend, backend=backend))
    yield _replace(_home(mixin), "triton_eva_prep_kv_fwd", torch.no_grad()(pool))
    yield _replace(eva, "USE_TRITON_IMPL", True)
    yield _replace(modeling, "USE_TRITON_IMPL", True)

    for owner, name, wrap in [
        (backbone, "forward", _guard_forward),
        (backbone, "_prepare_eva_generation_attn_mask_triton", _guard_cached_call),
        (mixin, "multi_byte_generate", _guard_multibyte),
    ]:
        yield owner, name, wrapped(_require(owner, name), wrap)

    fused = wrapped(_require(attention, "_triton_forward"), _fuse)
    for layer in {attention, *layers}:
        yield layer, "_triton_forward", fused
        if layer is not attention:
            # With its Triton path off, the model is built from another class with the same weights.
            for name in ("forward", "_multibyte_decoding_forward"):
                yield layer, name, _require(attention, name)


def patch_evabyte(model: nn.Module, backend: Backend = "auto") -> Patch:
    """Make a loaded EvaByte model use these kernels, for training, prompts and generation.

    It changes the model's code and not its weights, so it holds for every model that was loaded
    from the same code. In training, `attention_mask` may then also be `eva_attention`'s `doc_ids`.
    Generating from padded prompts raises `ValueError`, because EvaByte gets it wrong.

    Args:
        model: an EvaByte model, or any module that holds one, such as a PEFT or DDP wrapper.
        backend: `"auto"` is Triton on a GPU and PyTorch elsewhere.

    Returns:
        A handle. Its `undo()` takes the patch back, and so does the end of a `with` block.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    choose_backend(backend, torch.empty(0, dtype=torch.float32))  # refuses an unknown name now
    backbones = _classes(model, "EvaByteModel")
    if not backbones:
        raise TypeError(f"model must be or hold an EvaByteModel, got {type(model).__name__}")
    return Patch([change for found in backbones.items() for change in _changes(*found, backend)])
