"""`patch_evabyte`: our kernels in a loaded EvaByte model.

The model keeps its own projections, rotary embedding and generation loops.

| module       | holds                                             |
| `training`   | calls without a cache                             |
| `generation` | calls with one                                    |
| `multibyte`  | the draft trees of `multi_byte_generate`          |
| `graphs`     | CUDA graphs of the layers' steps                  |
| `cache`      | the model's cache, made of `EvaCache`s            |
"""

import functools
import importlib
import inspect
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from eva_ops._integrations.evabyte import generation, graphs, multibyte, training
from eva_ops._integrations.evabyte.cache import cache_class
from ops_common._integrations.patch import Change, Method, Patch, wrapped
from ops_common._runtime.backends import Backend, check_backend


def _route_layer(original: Method) -> Method:
    """Wrap a layer's forward for all but trees."""

    def forward(
        self: Any, hidden_states: Tensor, *, attention_mask: Any = None, **rest: Any
    ) -> Any:
        if rest.get("use_cache"):
            return self._eva_ops_decode(hidden_states, attention_mask=attention_mask, **rest)
        masks = training.fused(attention_mask, hidden_states)
        return original(self, hidden_states, attention_mask=masks, **rest)

    return forward


def _read_positions(original: Method) -> Method:
    """Wrap the backbone's forward, which alone sees the positions as given."""
    signature = inspect.signature(original)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(self, *args, **kwargs)
        call = bound.arguments
        rows, positions, mask = map(call.get, ("input_ids", "position_ids", "attention_mask"))
        if rows is None or call.get("multibyte_decoding") or isinstance(mask, tuple):
            return original(self, *args, **kwargs)
        use_cache = self.config.use_cache if call.get("use_cache") is None else call["use_cache"]
        if self.training and not use_cache:
            if positions is not None:
                call["attention_mask"] = training.doc_ids(positions, mask, rows.shape[0])
        elif positions is None:
            real, cache = generation.real_bytes(mask, rows), call.get("past_key_values")
            call["position_ids"] = generation.default_positions(rows, real, cache)
        elif rows.shape[1] > 1:
            real = generation.real_bytes(mask, rows)
            if training.find_restarts(positions, real).any():
                raise ValueError(generation.PACKED)
        return original(*bound.args, **bound.kwargs)

    return forward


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


def _changes(
    backbone: type, instances: list[nn.Module], backend: Backend, cuda_graphs: bool
) -> Iterator[Change]:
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

    yield _replace(
        eva, "eva_prep_kv_func_triton", functools.partial(training.pool, backend=backend)
    )
    yield _replace(eva, "eva_agg_func_triton", functools.partial(training.attend, backend=backend))
    yield _replace(eva, "USE_TRITON_IMPL", True)
    yield _replace(modeling, "USE_TRITON_IMPL", True)
    for module in modeling, _home(mixin):
        name = "EvaStaticCacheForTriton"
        yield module, name, cache_class(_require(module, name))

    yield _replace(backbone, "_prepare_eva_generation_attn_mask_triton", generation.padding_mask)
    for name, method in [
        ("_multi_byte_pred_update_cache_when_prefil_len_eq_window_size", multibyte.after_prompt),
        ("multi_byte_pred_update_attn_mask", multibyte.tree_parents),
        ("multi_byte_pred_update_cache", multibyte.accept_path),
    ]:
        yield _replace(mixin, name, method)
    causal_lm = _require(modeling, "EvaByteForCausalLM")
    yield causal_lm, "_eva_ops_graphs", cuda_graphs
    for owner, name, wrap in [
        (_require(modeling, "EvaByteDecoderLayer"), "forward", graphs.replayed),
        (causal_lm, "generate", graphs.with_graphs),
        (backbone, "forward", _read_positions),
        (causal_lm, "prepare_inputs_for_generation", generation.guard_prompts),
        (mixin, "multi_byte_generate", lambda loop: graphs.with_graphs(multibyte.row_by_row(loop))),
        (_home(mixin), "generate_candidates", multibyte.guard_candidates),
    ]:
        yield owner, name, wrapped(_require(owner, name), wrap)

    _require(attention, "_multibyte_decoding_forward")
    rotate = _require(eva, "apply_rotary_pos_emb")
    methods = {
        "_triton_forward": wrapped(_require(attention, "_triton_forward"), _route_layer),
        "_eva_ops_decode": generation.cached_forward(rotate, backend, tree=False),
        "_multibyte_decoding_forward": generation.cached_forward(rotate, backend, tree=True),
    }
    for layer in {attention, *layers}:
        yield from ((layer, name, method) for name, method in methods.items())
        if layer is not attention:
            # With its Triton path off, the model is built from another class with the same weights.
            yield layer, "forward", _require(attention, "forward")


def patch_evabyte(
    model: nn.Module, backend: Backend = "auto", *, cuda_graphs: bool = True
) -> Patch:
    """Make a loaded EvaByte model use these kernels, for training, prompts and generation.

    It changes the model's code and not its weights, so it holds for every model that was loaded
    from the same code. In training, `attention_mask` may then also be `eva_attention`'s `doc_ids`.
    Generation runs on `EvaCache`s, and takes prompts that are padded on the left.

    Args:
        model: an EvaByte model, or any module that holds one, such as a PEFT or DDP wrapper.
        backend: `"auto"` is Triton on a GPU and PyTorch elsewhere.
        cuda_graphs: whether the generation loops replay each layer's step as a CUDA graph.

    Returns:
        A handle. Its `undo()` takes the patch back, and so does the end of a `with` block.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    check_backend(backend)
    backbones = _classes(model, "EvaByteModel")
    if not backbones:
        raise TypeError(f"model must be or hold an EvaByteModel, got {type(model).__name__}")
    changes = [_changes(*found, backend, cuda_graphs) for found in backbones.items()]
    return Patch([change for each in changes for change in each])
