"""EvaByte's `past_key_values`, with an `EvaCache` for each layer."""

import functools
from typing import Any

from torch import Tensor, nn

from eva_ops._cache import EvaCache
from ops_common._runtime.sizes import cdiv


def _max_len(tokens: int, window: int) -> int:
    """A cache drops its last window's summaries, so that window is never used."""
    return cdiv(tokens, window) * window + 1


class ModelCache:
    """It is mixed into the model's own cache class, so that transformers takes it for one."""

    def __init__(self, *sizes: Any, **named: Any) -> None:
        """It ignores the model's sizes. Each layer's first call gives them."""
        if isinstance(self, nn.Module):  # as transformers 4.47's caches are
            nn.Module.__init__(self)
        self.eva_caches: dict[int, EvaCache] = {}
        self.lengths: dict[int, int] = {}
        """The columns that each layer has taken. As in transformers, padding counts."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _new, (type(self).__bases__[1],), vars(self)

    def __repr__(self) -> str:
        return f"<EvaByte cache of {len(self)} layers and {self.get_seq_length()} bytes>"

    def __len__(self) -> int:
        return len(self.eva_caches)

    @property
    def seen_tokens(self) -> int:
        return self.get_seq_length()

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.lengths.get(layer_idx, 0)

    def get_past_window_pos(self, layer_idx: int) -> int:
        """For `multi_byte_generate`, whose one row has no padding."""
        return self.lengths[layer_idx] % self.eva_caches[layer_idx].window_size

    def reorder_cache(self, beam_idx: Tensor) -> None:
        for cache in self.eva_caches.values():
            cache.reorder(beam_idx)

    def with_space(self, layer: Any, v: Tensor, tokens: int) -> EvaCache:
        """The layer's cache, which grows a window at a time since nothing bounds a generation."""
        if layer.layer_idx not in self.eva_caches:
            self.eva_caches[layer.layer_idx] = EvaCache(
                *(len(v), v.shape[1], v.shape[3]),
                window_size=layer.window_size,
                chunk_size=layer.chunk_size,
                max_len=_max_len(tokens, layer.window_size),
                dtype=v.dtype,
                device=v.device,
            )
        return self.lengthened(layer.layer_idx, tokens)

    def lengthened(self, index: int, tokens: int) -> EvaCache:
        cache = self.eva_caches[index]
        if cache.max_len < (
            needed := _max_len(self.get_seq_length(index) + tokens, cache.window_size)
        ):
            cache = self.eva_caches[index] = cache._lengthened(needed)
        return cache

    def advance(self, index: int, tokens: int) -> None:
        self.lengths[index] = self.get_seq_length(index) + tokens


@functools.cache
def cache_class(stock: type) -> type:
    if issubclass(stock, ModelCache):
        return stock
    return type("EvaByteCache", (ModelCache, stock), {})


def _new(stock: type) -> Any:
    return cache_class(stock)()


def adopted(cache: Any) -> ModelCache:
    """An empty cache of the model's own becomes ours in place, since its caller may keep it."""
    if isinstance(cache, ModelCache):
        return cache
    if cache.get_seq_length() > 0:
        raise ValueError(
            "past_key_values was filled without patch_evabyte, and cannot be continued with it. "
            "Start a new cache with the whole text"
        )
    vars(cache).clear()
    stock: type = type(cache)
    cache.__class__ = cache_class(stock)
    ModelCache.__init__(cache)
    return adopted(cache)
