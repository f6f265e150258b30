"""Example calls, for `opregistry check` and the contract tests."""

import torch
from torch import Tensor

from eva_ops._cache import EvaCache
from ops_common.testing import Example, Sizes

# From this length on, examples use EvaByte's window and no dense masks, which grow as T².
_LONG = 4096


def _window_and_chunk(sizes: Sizes) -> tuple[int, int]:
    return (2048, 16) if sizes.length >= _LONG else (48, 4)


def _normal(sizes: Sizes, heads: int, length: int, width: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(sizes.batch, heads, length, width, dtype=dtype)


def _kv(sizes: Sizes, length: int, dtype: torch.dtype) -> list[Tensor]:
    return [_normal(sizes, sizes.heads, length, d, dtype) for d in (sizes.key, sizes.value)]


def _qkv(sizes: Sizes, dtype: torch.dtype) -> dict[str, Tensor]:
    k, v = _kv(sizes, sizes.length, dtype)
    q = _normal(sizes, sizes.heads * sizes.group, sizes.length, sizes.key, dtype)
    return {"q": q, "k": k, "v": v}


def _parameter(sizes: Sizes, dtype: torch.dtype) -> Tensor:
    return torch.randn(sizes.heads, sizes.key, dtype=dtype) * sizes.key**-0.5


def _mask(sizes: Sizes, width: int) -> Tensor | None:
    return torch.rand(sizes.batch, 1, sizes.length, width) < 0.2 if sizes.length < _LONG else None


def eva_prep_kv(sizes: Sizes, dtype: torch.dtype) -> Example:
    k, v = _kv(sizes, sizes.length, dtype)
    return Example(
        {
            "k": k,
            "v": v,
            "param_mu": _parameter(sizes, dtype),
            "param_phi": _parameter(sizes, dtype),
            "mask": _mask(sizes, 1),
            "chunksize": _window_and_chunk(sizes)[1],
        },
        axes={"k": "bhtd", "v": "bhtd", "mask": "b1t1"},
        output_axes=("bhcd", "bhcd"),
        gates=("param_mu", "param_phi"),
        scale="softmax_scale",
    )


def eva_agg(sizes: Sizes, dtype: torch.dtype) -> Example:
    window, chunk = _window_and_chunk(sizes)
    rfa_k, rfa_v = _kv(sizes, sizes.length // chunk, dtype)
    return Example(
        {
            **_qkv(sizes, dtype),
            "rfa_k": rfa_k,
            "rfa_v": rfa_v,
            "window_mask": _mask(sizes, window),
            "chunk_mask": _mask(sizes, sizes.length // chunk),
            "window_size": window,
            "chunks_per_window": window // chunk,
        },
        axes=dict.fromkeys("qkv", "bhtd")
        | {"rfa_k": "bhcd", "rfa_v": "bhcd", "window_mask": "b1tw", "chunk_mask": "b1tc"},
        output_axes=("bhtd",),
        scale="softmax_scale",
    )


def eva_attention(sizes: Sizes, dtype: torch.dtype) -> Example:
    window, chunk = _window_and_chunk(sizes)
    return Example(
        {
            **_qkv(sizes, dtype),
            "mu": _parameter(sizes, dtype),
            "phi": _parameter(sizes, dtype),
            "window_size": window,
            "chunk_size": chunk,
        },
        axes=dict.fromkeys("qkv", "bhtd"),
        output_axes=("bhtd",),
        gates=("mu", "phi"),
        scale="scale",
    )


def eva_decode(sizes: Sizes, dtype: torch.dtype) -> Example:
    """A prompt, from which some tokens are left out."""
    window, chunk = _window_and_chunk(sizes)
    # A size past the limit is the op's to refuse.
    key, value = min(sizes.key, 256), min(sizes.value, 256)
    lengths = {"window_size": window, "chunk_size": chunk, "max_len": sizes.length + 1}
    return Example(
        {
            **_qkv(sizes, dtype),
            "mu": _parameter(sizes, dtype),
            "phi": _parameter(sizes, dtype),
            "cache": EvaCache(
                sizes.batch, sizes.heads, key, value_dim=value, dtype=dtype, **lengths
            ),
            "attention_mask": torch.rand(sizes.batch, sizes.length) < 0.9,
        },
        axes=dict.fromkeys("qkv", "bhtd") | {"attention_mask": "bt"},
        output_axes=("bhtd",),
        gates=("mu", "phi"),
        scale="scale",
        updated=("cache",),
    )
