"""A CUDA graph for each decoder layer's step, since its 50 launches take longer than its kernels.

Graphs last for one call of `generate` or `multi_byte_generate`, during which the model stays the
same. A layer's first step on a cache is eager and compiles the kernels. Its second is captured.
"""

import threading
import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from eva_ops._cache import EvaCache
from eva_ops._integrations.evabyte.cache import ModelCache
from eva_ops._ops.drafts import capturing
from ops_common._integrations.patch import Method
from ops_common._runtime.dispatch import is_plain
from ops_common._runtime.dtypes import autocast_type

_Inputs = dict[str, Tensor]

# Sampling in one thread fails while another captures. So a generation captures only when it runs
# alone, and none starts during a capture.
_generations: list[object] = []
_lock = threading.Lock()

# For each stream that replays: the stream that captures, and the latest graph, whose memory pool
# the next one shares. PyTorch would keep a pool for each generation until memory ran out.
_pools: dict[torch.cuda.Stream, tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]] = {}


class _Graph:
    def __init__(
        self, step: Callable[..., Tensor], inputs: _Inputs, like: Tensor, weights: Iterable[Tensor]
    ) -> None:
        self.weights = [(weight, weight.data_ptr()) for weight in weights]
        self.graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        side, last = _pools.get(stream) or (torch.cuda.Stream(), None)
        # A capture makes tensors that later ones update, which may be outside `inference_mode`.
        with torch.inference_mode(False), torch.no_grad():
            self.inputs = {name: x.clone() for name, x in inputs.items()}
            self.out = torch.empty_like(like)
            # `torch.cuda.graph` would wait for the device and empty the allocator, for each layer.
            with torch.cuda.stream(side):
                pool = last.pool() if last else None
                self.graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    self.out.copy_(step(**self.inputs))
                finally:
                    self.graph.capture_end()
        _pools[stream] = side, self.graph

    def is_current(self) -> bool:
        """A sharded model gathers its weights anew for each forward."""
        return all(weight.data_ptr() == address for weight, address in self.weights)

    def replay(self, inputs: _Inputs) -> Tensor:
        for name, x in inputs.items():
            self.inputs[name].copy_(x)
        self.graph.replay()
        return self.out.clone()


# For each layer's cache and each layout of the inputs: the graph, the first step's result until
# there is one, or None if there can be none.
_Graphs = weakref.WeakKeyDictionary[EvaCache, dict[tuple[Any, ...], _Graph | Tensor | None]]
_graphs: ContextVar[_Graphs | None] = ContextVar("graphs", default=None)


def with_graphs(original: Method) -> Method:
    """Wrap a generation loop."""

    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        token = _graphs.set(_Graphs() if self._eva_ops_graphs else None)
        with _lock:
            _generations.append(token)
        try:
            return original(self, *args, **kwargs)
        finally:
            _generations.remove(token)
            _graphs.reset(token)

    return generate


def _is_static(layer: nn.Module, device: torch.device) -> bool:
    """A replay runs no Python, so hooks, adapters and offloaded weights keep a layer eager."""
    hooks = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
    model_code = type(layer).__module__.rpartition(".")[0] + "."
    known = model_code, "torch.nn.modules.", "transformers.activations"
    weights = list(layer.parameters())
    return (
        not (any(hooks) or layer.training)
        and is_plain(weights)
        and all(weight.device == device for weight in weights)
        and all(
            type(part).__module__.startswith(known)
            and not (part._forward_hooks or part._forward_pre_hooks or "forward" in vars(part))
            for part in layer.modules()
        )
    )


def _replay(
    cache: EvaCache, step: Callable[..., Tensor], inputs: _Inputs, layer: nn.Module | None = None
) -> Tensor:
    """`step(**inputs)`, which updates `cache` and may read `layer`'s weights."""
    x = next(iter(inputs.values()))
    graphs = _graphs.get()
    if graphs is None or not x.is_cuda or torch.is_grad_enabled() or autocast_type(x):
        return step(**inputs)
    known = graphs.setdefault(cache, {})
    layout = tuple((name, t.shape, t.dtype, t.device) for name, t in inputs.items())
    if layout not in known:
        out = step(**inputs)
        together = all(t.device == x.device for t in (out, *inputs.values()))
        possible = together and not capturing(x) and (layer is None or _is_static(layer, x.device))
        known[layout] = out if possible else None
        return out
    if isinstance(graph := known[layout], Tensor):
        with _lock, torch.cuda.device(x.device):
            if len(_generations) == 1:
                weights = () if layer is None else layer.parameters()
                graph = known[layout] = _Graph(step, inputs, graph, weights)
    if isinstance(graph, _Graph) and graph.is_current():
        return graph.replay(inputs)
    return step(**inputs)


def replayed(original: Method) -> Method:
    """Wrap a decoder layer's forward."""

    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        past, tree = kwargs.get("past_key_value"), kwargs.get("multibyte_decoding")
        index = self.self_attn.layer_idx
        if not (
            is_plain([hidden_states])
            and (tree or hidden_states.shape[1] == 1)
            and isinstance(past, ModelCache)
            and index in past.eva_caches
            and kwargs.get("use_cache")
            and not (args or kwargs.get("output_attentions"))
        ):
            return original(self, hidden_states, *args, **kwargs)

        def step(**inputs: Tensor) -> Any:
            return original(self, **kwargs | inputs)[0]

        others = {name: x for name, x in kwargs.items() if isinstance(x, Tensor)}
        length = past.get_seq_length(index)
        out = _replay(
            past.lengthened(index, 1), step, {"hidden_states": hidden_states} | others, self
        )
        past.lengths[index] = length if tree else length + 1
        return out, past

    return forward


def accept(past: ModelCache, nodes: Tensor) -> None:
    """Every layer's `accept`, in one graph if they share a device."""
    caches = list(past.eva_caches.values())

    def step(nodes: Tensor) -> Tensor:
        for cache in caches:
            taken = cache.accept(nodes)
        return taken

    if all(cache._keys.device == nodes.device for cache in caches):
        _replay(caches[0], step, {"nodes": nodes})
    else:
        step(nodes)
