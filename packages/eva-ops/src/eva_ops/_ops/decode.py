"""`eva_decode`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import eva_ops._configs  # noqa: F401 (it declares the kernels to `override_config`)
from eva_ops._cache import EvaCache
from eva_ops._ops.arguments import check_parameter, check_qkv
from eva_ops._ops.drafts import NO_GRADIENT, allocate_out, score, score_operator
from eva_ops._problems import Decoding
from ops_common._runtime.aliasing import mark_updated
from ops_common._runtime.backends import Backend, choose_backend, either_backend, load_backend
from ops_common._runtime.checks import IDS, OFFSETS, check_shape, check_type, resolve_scale
from ops_common._runtime.custom_op import define_update
from ops_common._runtime.dispatch import is_plain, needs_gradient
from ops_common._runtime.dtypes import autocast, autocast_type, common_type
from ops_common._runtime.plans import opaque, planned


def _overrun(max_len: int, given: str) -> ValueError:
    return ValueError(f"a row must stay within the cache's max_len of {max_len}, got {given}")


class _Call(NamedTuple):
    """A `Decoding` with the caller's mask."""

    q: Tensor
    k: Tensor
    v: Tensor
    mu: Tensor
    phi: Tensor
    mask: Tensor | None
    keys: Tensor
    values: Tensor
    positions: Tensor
    scale: float
    window: int
    chunk: int
    max_len: int


_SCHEMA = (
    "str backend, Tensor q, Tensor k, Tensor v, Tensor mu, Tensor phi, Tensor? mask, "
    "Tensor(a!) keys, Tensor(b!) values, Tensor(c!) positions, "
    "float scale, SymInt window, SymInt chunk, SymInt max_len, bool empty"
)


@opaque
def _count(mask: Tensor, counts: Tensor, order: Tensor | None) -> None:
    real = mask.bool()
    torch.sum(real, 1, dtype=counts.dtype, out=counts)
    if order is not None:
        order.copy_(real.logical_not().byte().argsort(dim=1, stable=True))


@opaque
def _refuse_overrun(p: Decoding) -> None:
    ends = p.positions + (p.q.shape[2] if p.counts is None else p.counts)
    if (ends > p.max_len).any():
        raise _overrun(p.max_len, f"{int(ends.max())} tokens in row {int(ends.argmax())}")


def _decode(backend: str, *fields: Any) -> Tensor:
    q, k, v, mu, phi, mask, keys, values, positions, *settings = fields
    module, out = load_backend("eva_ops", backend, q), allocate_out(backend, q, k, v)
    counts = order = None
    if mask is not None:
        counts = positions.new_empty(positions.shape)
        order = mask.new_empty(mask.shape, dtype=torch.int64) if mask.shape[1] > 1 else None
        _count(mask, counts, order)
    p = Decoding(q, k, v, mu, phi, counts, order, keys, values, positions, *settings)
    if out.is_cpu:
        _refuse_overrun(p)
    if 0 not in out.shape:
        mark_updated(positions)
        module.decode(out, p)
    return out


_operator = define_update("eva_decode", _SCHEMA, either_backend(_decode), allocate_out, NO_GRADIENT)


def _check(tensors: Sequence[Any], scale: Any, sizes: Sequence[int]) -> _Call:
    """The tensors are q, k, v, mu, phi, the mask, the cache's, and any parents and `Drafts`."""
    q, k, v, mu, phi, mask, keys, values, positions, *tree = tensors
    heads, key, value, window, chunk, max_len = sizes
    check_qkv(q, k, v)
    scale = resolve_scale("scale", scale, q.shape[3])
    mu, phi = check_parameter("mu", mu, k), check_parameter("phi", phi, k)
    if mask is not None:
        check_type("attention_mask", mask, IDS, q.device)
        check_shape("attention_mask", mask, "B, n", [q.shape[0], q.shape[2]])
    if tree:
        check_type("parents", tree[0], OFFSETS, q.device)
        check_shape("parents", tree[0], "B, n", [q.shape[0], q.shape[2]])
    if keys.device != q.device:
        raise ValueError(f"cache must be on {q.device} like the tensors, got {keys.device}")
    check_shape("k", k, "the cache's B, Hkv, n, D", [keys.shape[0], heads, None, key])
    check_shape("v", v, "the cache's B, Hkv, n, Dv", [keys.shape[0], heads, None, value])
    return _Call(q, k, v, mu, phi, mask, keys, values, positions, scale, window, chunk, max_len)


@planned
def _check_and_launch(settings: tuple[Any, ...], sizes: list[int], *tensors: Any) -> Tensor | None:
    """None, with nothing done, unless the kernels can take the tensors as they are."""
    scale, backend, cast, empty = settings
    p = _check(tensors, scale, sizes)
    uncast = cast in (None, p.keys.dtype) and all(x.dtype == p.keys.dtype for x in (p.q, p.k, p.v))
    if not uncast or choose_backend(backend, p.keys) != "triton":
        return None
    tree = tensors[9:]
    return score("triton", *p, *tree) if tree else _decode("triton", *p, empty)


def _cast(p: _Call) -> _Call:
    q, k, v = autocast(p.q), autocast(p.k), autocast(p.v)
    if common_type(q, k, v, p.keys) != (dtype := p.keys.dtype):
        raise TypeError(
            f"cache must have a type that holds the tensors' {common_type(q, k, v)}, got {dtype}"
        )
    return p._replace(q=q.to(dtype), k=k.to(dtype), v=v.to(dtype))


def _run(
    tensors: Sequence[Any], scale: Any, backend: Any, sizes: list[int], empty: bool = False
) -> Tensor:
    if is_plain(tensors) and not needs_gradient(tensors):
        settings = scale, backend, autocast_type(tensors[0]), empty
        try:
            out = _check_and_launch(settings, sizes, *tensors)
        except TypeError:
            out = None  # a bad argument, which the checks below name
        if out is not None:
            return out
    p, tree = _check(tensors, scale, sizes), tensors[9:]
    cast, backend = _cast(p), choose_backend(backend, p.keys)
    out = score_operator(backend, *cast, *tree) if tree else _operator(backend, *cast, empty)
    return out.to(autocast(p.v).dtype)


def _score_tree(tensors: Sequence[Any], scale: Any, backend: Any, cache: EvaCache) -> Tensor:
    """The tensors end with the parents."""
    _, _, nodes, width = tensors[0].shape
    if not cache._holds(nodes):
        _cast(_check(tensors, scale, cache._sizes))  # a bad call must allocate nothing
        choose_backend(backend, cache._keys)
        cache.reserve(nodes)
    out = _run((*tensors, *cache._use_drafts()), scale, backend, cache._sizes)
    cache._scoring = choose_backend(backend, cache._keys), resolve_scale("scale", scale, width)
    return out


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
    parents: Tensor | None = None,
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
        parents: int32 or int64 `[B, n]`. The tokens are then a tree of drafts, in which token t
            follows token `parents[b, t] < t`, or the cache if that is −1. Nothing is appended
            until `cache.accept`. A node deeper than `cache.room` gives zero.
        backend: `"auto"` is Triton on a GPU and PyTorch elsewhere.

    Returns:
        `[B, H, n, Dv]` in `v`'s type, zero at skipped tokens. On a GPU, a row that would pass
        the cache's `max_len`, or has a bad parent, is left as it was and gives NaN.
    """
    if not isinstance(cache, EvaCache):
        raise TypeError(f"cache must be an EvaCache, got {type(cache).__name__}")
    tensors = q, k, v, mu, phi, attention_mask, cache._keys, cache._values, cache._positions
    if not isinstance(q, Tensor) or q.dim() != 4:
        check_qkv(q, k, v)
    if parents is not None:
        return _score_tree((*tensors, parents), scale, backend, cache)
    certain, followed = attention_mask is None and cache._eager(), cache._followed()
    if certain and (end := max(cache._least, 0) + q.shape[2]) > cache.max_len:
        raise _overrun(cache.max_len, f"at least {end} tokens")
    out = _run(tensors, scale, backend, cache._sizes, certain and followed and cache._empty)
    cache._follow(followed, empty=False)
    if certain:
        cache._least += q.shape[2]
    return out
