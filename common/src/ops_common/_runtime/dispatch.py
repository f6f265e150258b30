"""Whether a call may skip PyTorch's dispatcher, which takes longer than a short call's launches."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_KEY = torch._C.DispatchKey
# Every other key in a thread's set belongs to a mode, a tracer or a `torch.func` transform.
_UNUSUAL_KEYS = ~torch._C.DispatchKeySet(_KEY.BackendSelect).add(_KEY.ADInplaceOrView).raw_repr()
_TENSORS = frozenset([Tensor, torch.nn.Parameter])
_SETTINGS = frozenset([type(None), bool, int, float, str])


def _all_plain(args: Iterable[Any]) -> bool:
    for x in args:
        kind = type(x)
        if kind in _TENSORS:
            if x.is_meta or x.is_neg():
                return False
        elif kind not in _SETTINGS and not (kind is list and _all_plain(x)):
            return False
    return True


def is_plain(args: Iterable[Any]) -> bool:
    """Whether all tensors are ordinary ones, and nothing is tracing or transforming the call."""
    if torch.compiler.is_compiling() or forward_ad._current_level >= 0:
        return False
    modes = torch._C._dispatch_tls_local_include_set().raw_repr() & _UNUSUAL_KEYS
    return not modes and _all_plain(args)


def needs_gradient(args: Iterable[Any]) -> bool:
    """What is not a tensor needs none."""
    if torch.is_grad_enabled():
        for x in args:
            if getattr(x, "requires_grad", False):
                return True
    return False


def refuse_forward_mode(args: Iterable[Any]) -> None:
    """An operator would otherwise drop the tangent, which reads as a derivative of zero."""
    if forward_ad._current_level >= 0 and any(
        isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in args
    ):
        raise NotImplementedError("this op has no forward-mode derivative (jvp); got a dual tensor")
