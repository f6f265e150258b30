"""`eva_decode`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import eva_ops._configs  # noqa: F401 (it declares the kernels to `override_config`)
from eva_ops._arguments import check_parameter, check_qkv
from eva_ops._cache import EvaCache
from eva_ops._problems import DECODING, Decoding
from ops_common._backend import Backend, choose_backend, load_backend
from ops_common._checks import IDS, check_shape, check_type, resolve_scale
from ops_common._context import working_on
from ops_common._dtypes import autocast, autocast_type, common_type
from ops_common._gradients import without_gradient
from ops_common._library import define_update, dense_like
from ops_common._memo import Memo, is_plain

_NO_GRADIENT = "eva_decode has no gradients; train with eva_attention"


def _overrun(max_len: int, given: str) -> ValueError:
    return ValueError(f"a row must stay within the cache's max_len of {max_len}, got {given}")


def _allocate(backend: str, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    return dense_like(q, v.shape[3])


def _run(backend: str, *fields: Any) -> Tensor:
    p, out = Decoding(*fields), _allocate(backend, *fields)
    with working_on(out):
        module = load_backend("eva_ops", backend, out)
        if out.is_cpu:
            ends = p.positions + (p.q.shape[2] if p.counts is None else p.counts)
            if (ends > p.max_len).any():
                raise _overrun(p.max_len, f"{int(ends.max())} tokens in row {int(ends.argmax())}")
        if out.numel():
            module.decode(out, p)
    return out


_operator = define_update("eva_decode", f"(str backend, {DECODING}) -> Tensor", _run, _allocate)


def _count(mask: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """A problem's `counts` and `order`."""
    if mask is None:
        return None, None
    real, order = mask.bool(), None
    if mask.shape[1] > 1:
        order = real.logical_not().byte().argsort(dim=1, stable=True).contiguous()
    return real.sum(1, dtype=torch.int32), order


def _check(tensors: Sequence[Any], scale: Any, sizes: Sequence[int]) -> Decoding:
    """The tensors are q, k, v, mu, phi, the mask and the cache's. Only autocast casts them."""
    q, k, v, mu, phi, mask, keys, values, positions = tensors
    batch, heads, key, value, window, chunk, max_len = sizes
    check_qkv(q, k, v)
    scale = resolve_scale("scale", scale, q.shape[3])
    mu, phi = check_parameter("mu", mu, k), check_parameter("phi", phi, k)
    if mask is not None:
        check_type("attention_mask", mask, IDS, q.device)
        check_shape("attention_mask", mask, "B, n", [q.shape[0], q.shape[2]])
    if keys.device != q.device:
        raise ValueError(f"cache must be on {q.device} like the tensors, got {keys.device}")
    check_shape("k", k, "the cache's B, Hkv, n, D", [batch, heads, None, key])
    check_shape("v", v, "the cache's B, Hkv, n, Dv", [batch, heads, None, value])
    q, k, v = autocast(q), autocast(k), autocast(v)
    if common_type(q, k, v, keys) != keys.dtype:
        raise TypeError(
            f"cache must have a type that holds the tensors' {common_type(q, k, v)}, "
            f"got {keys.dtype}"
        )
    counts, order = _count(mask)
    stored = keys, values, positions
    return Decoding(q, k, v, mu, phi, counts, order, *stored, scale, window, chunk, max_len)


def _plan(tensors: Sequence[Any], settings: Sequence[Any]) -> Callable[..., Tensor] | None:
    """A step that goes straight to the kernels, if the tensors can as they are."""
    scale, backend, sizes, *_ = settings
    p = _check(tensors, scale, sizes)
    uncast = all(x.dtype == p.keys.dtype for x in (*tensors[:3], *p[:3]))
    viewed = all(x.is_contiguous() for x in tensors[3:5])
    if not (p.q.is_cuda and uncast and viewed and choose_backend(backend, p.keys) == "triton"):
        return None
    with working_on(p.q):
        kind = load_backend("eva_ops", "triton", p.q).Steps
        if not kind.serves(p):
            return None
        steps, like = kind(p), _allocate("triton", *p)
    shape, strides = like.shape, like.stride()

    def run(q: Tensor, k: Tensor, v: Tensor, mu: Tensor, phi: Tensor, *rest: Any) -> Tensor:
        out = q.new_empty_strided(shape, strides)
        steps(out, q, k, v, mu, phi, *_count(rest[0]), *rest[1:])
        return out

    return run


_PLANS = Memo(_plan)


def _through_operator(tensors: Sequence[Any], scale: Any, backend: Any, sizes: Any) -> Tensor:
    with torch.no_grad():
        p = _check(tensors, scale, sizes)
        operands = [x.to(p.keys.dtype) for x in p[:3]]
        out = _operator(choose_backend(backend, p.keys), *operands, *p[3:]).to(p.v.dtype)
    return without_gradient(out, tensors[:5], _NO_GRADIENT)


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
    if not isinstance(cache, EvaCache):
        raise TypeError(f"cache must be an EvaCache, got {type(cache).__name__}")
    tensors = q, k, v, mu, phi, attention_mask, cache._keys, cache._values, cache._positions
    run = None
    if is_plain(tensors):
        precision = torch.backends.cuda.matmul.fp32_precision
        run = _PLANS(tensors, (scale, backend, cache._sizes, autocast_type(), precision))
    if run is None:
        check_qkv(q, k, v)

    certain = attention_mask is None and not cache._capturing()
    if certain and (end := max(cache._least, 0) + q.shape[2]) > cache.max_len:
        raise _overrun(cache.max_len, f"at least {end} tokens")
    if run is not None and q.get_device() == torch.cuda.current_device():
        out = run(*tensors)
    else:
        out = _through_operator(tensors, scale, backend, cache._sizes)
    if certain:
        cache._least += q.shape[2]
    return out
