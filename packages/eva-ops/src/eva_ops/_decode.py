"""`eva_decode`."""

from typing import Any

import torch
from torch import Tensor

import eva_ops._configs  # noqa: F401 (it declares the kernels to `override_config`)
from eva_ops._arguments import check_parameter, check_qkv
from eva_ops._cache import EvaCache
from eva_ops._problems import DECODING, Decoding
from ops_common._backend import Backend, choose_backend, load_backend
from ops_common._checks import IDS, check_shape, check_type, resolve_scale
from ops_common._dtypes import autocast, common_type
from ops_common._gradients import without_gradient
from ops_common._library import define_update, dense_like

_NO_GRADIENT = "eva_decode has no gradients; train with eva_attention"


def _overrun(max_len: int, given: str) -> ValueError:
    return ValueError(f"a row must stay within the cache's max_len of {max_len}, got {given}")


def _allocate(backend: str, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    return dense_like(q, v.shape[3])


def _run(backend: str, *fields: Any) -> Tensor:
    p, out = Decoding(*fields), _allocate(backend, *fields)
    with torch.cuda.device_of(out), torch._C._DisableAutocast():
        module = load_backend("eva_ops", backend, out)
        if out.is_cpu:
            ends = p.positions + (p.q.shape[2] if p.counts is None else p.counts)
            if (ends > p.max_len).any():
                raise _overrun(p.max_len, f"{int(ends.max())} tokens in row {int(ends.argmax())}")
        if out.numel():
            module.decode(out, p)
    return out


_operator = define_update("eva_decode", f"(str backend, {DECODING}) -> Tensor", _run, _allocate)


def _check_cache(cache: Any, q: Tensor, k: Tensor, v: Tensor) -> None:
    if not isinstance(cache, EvaCache):
        raise TypeError(f"cache must be an EvaCache, got {type(cache).__name__}")
    batch, heads, key, value = cache._sizes
    if (device := cache._keys.device) != q.device:
        raise ValueError(f"cache must be on {q.device} like the tensors, got {device}")
    check_shape("k", k, "the cache's B, Hkv, n, D", [batch, heads, None, key])
    check_shape("v", v, "the cache's B, Hkv, n, Dv", [batch, heads, None, value])
    if common_type(q, k, v, cache._keys) != cache._keys.dtype:
        raise TypeError(
            f"cache must have a type that holds the tensors' {common_type(q, k, v)}, "
            f"got {cache._keys.dtype}"
        )


def eva_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mu: Tensor,
    phi: Tensor,
    cache: EvaCache,
    *,
    scale: float | None = None,
    attention_mask: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Append n tokens to each row of `cache`, and give what `eva_attention` does at them.

    There are no gradients. `mu`, `phi` and `scale` must stay the same through a sequence.

    Args:
        q: `[B, H, n, D]`.
        k: `[B, Hkv, n, D]`. Each head serves H/Hkv consecutive query heads.
        v: `[B, Hkv, n, Dv]`.
        mu, phi: `[Hkv, D]` or `[1, Hkv, 1, 1, D]`, of any float type.
        cache: it is updated in place.
        scale: by default D^-0.5.
        attention_mask: integer or bool `[B, n]`. Where it is 0 a token is skipped, and each row
            acts as if its other tokens had come alone.
        backend: `"auto"` is Triton on a GPU and PyTorch elsewhere.

    Returns:
        `[B, H, n, Dv]` in `v`'s type, zero at skipped tokens.
    """
    check_qkv(q, k, v)
    batch, _, length, width = q.shape
    scale = resolve_scale("scale", scale, width)
    parameters = check_parameter("mu", mu, k), check_parameter("phi", phi, k)
    q, k, v = autocast(q), autocast(k), autocast(v)
    _check_cache(cache, q, k, v)
    chosen = choose_backend(backend, cache._keys)

    counts = order = None
    certain = attention_mask is None and not cache._capturing()
    if attention_mask is not None:
        check_type("attention_mask", attention_mask, IDS, q.device)
        check_shape("attention_mask", attention_mask, "B, n", [batch, length])
        real = attention_mask.bool()
        counts = real.sum(1, dtype=torch.int32)
        if length > 1:
            order = real.logical_not().byte().argsort(dim=1, stable=True).contiguous()
    elif certain and (end := max(cache._least, 0) + length) > cache._max_len:
        raise _overrun(cache._max_len, f"at least {end} tokens")

    stored = cache._keys, cache._values, cache._positions
    sizes = cache._window, cache._chunk, cache._max_len
    with torch.no_grad():
        operands = [x.to(cache._keys.dtype) for x in (q, k, v)]
        out = _operator(chosen, *operands, *parameters, counts, order, *stored, scale, *sizes)
    if certain:
        cache._least += length
    return without_gradient(out.to(v.dtype), (q, k, v, mu, phi), _NO_GRADIENT)
