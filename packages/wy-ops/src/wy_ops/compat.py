"""The three functions of flash-linear-attention's earlier `gated_delta_rule/wy_fast.py`.

They are the parts of `wy_prepare`, for code that has an `autograd.Function` of its own, and are not
differentiable themselves. `g` is the log decay's sum within each chunk. `indices` is not read.
"""

from typing import Any

import torch
from torch import Tensor

from ops_common._linear.gated import check_kv
from ops_common._runtime.backends import Backend, choose_backend
from ops_common._runtime.checks import FLOAT, check_flag, check_shape, check_type
from ops_common._runtime.dtypes import accumulator
from ops_common._runtime.varlen import own_cu_seqlens
from wy_ops._ops import operators
from wy_ops._ops.arguments import check_chunk_size

__all__ = ["bwd_prepare_wy_repr", "fwd_prepare_wy_repr", "fwd_recompute_w_u"]


class _Call:
    """Checked arguments, in the operators' layout and types."""

    def __init__(
        self,
        k: Any,
        v: Any,
        beta: Any,
        offsets: Any,
        head_first: Any,
        chunk_size: Any,
        backend: str,
    ) -> None:
        self.head_first = check_flag("head_first", head_first)
        check_kv(k, v, self.head_first)
        self.k, self.dtype = k, torch.promote_types(k.dtype, v.dtype)
        # A row shorter than a chunk gets narrower matrices.
        length = k.shape[2 if self.head_first else 1]
        self.chunk = min(
            check_chunk_size(chunk_size), 16 if length <= 16 else 32 if length <= 32 else 64
        )
        keys, values = self.rows("k", k, k.shape[3]), self.rows("v", v, v.shape[3])
        chosen, strength = choose_backend(backend, keys), self.gate("beta", beta)
        self.common = chosen, keys, values, strength, own_cu_seqlens(offsets, keys), self.chunk

    def _take(self, name: str, x: Any, dtype: torch.dtype, *width: int) -> Tensor:
        axes = ("B, H, T" if self.head_first else "B, T, H") + ", D" * len(width)
        check_type(name, x, FLOAT, self.k.device)
        check_shape(name, x, axes, [*self.k.shape[:3], *width])
        return (x.transpose(1, 2) if self.head_first else x).detach().to(dtype)

    def rows(self, name: str, x: Any, width: int) -> Tensor:
        return self._take(name, x, self.dtype, width)

    def gate(self, name: str, x: Any) -> Tensor:
        return self._take(name, x, accumulator(self.dtype))

    def results(self, results: list[Tensor], *likes: Tensor) -> Any:
        """Contiguous, since the callers' own kernels take no strides."""
        return tuple(
            (x.transpose(1, 2) if self.head_first else x).to(like.dtype).contiguous()
            for x, like in zip(results, likes, strict=True)
        )


def fwd_prepare_wy_repr(
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    offsets: Tensor | None,
    indices: Tensor | None,
    head_first: bool = True,
    chunk_size: int = 64,
    *,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`w`, `u`, and the matrices `Aw` and `Au`, which have a row for each token."""
    call = _Call(k, v, beta, offsets, head_first, chunk_size, backend)
    return call.results(operators.represent(*call.common, call.gate("g", g), 2), k, v, k, k)


def fwd_recompute_w_u(
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    Aw: Tensor,
    Au: Tensor,
    offsets: Tensor | None,
    indices: Tensor | None,
    head_first: bool,
    chunk_size: int,
    *,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """`w` and `u` from the matrices."""
    call = _Call(k, v, beta, offsets, head_first, chunk_size, backend)
    matrices = call.rows("Aw", Aw, call.chunk), call.rows("Au", Au, call.chunk)
    return call.results(operators.recompute(*call.common, *matrices), k, v)


def bwd_prepare_wy_repr(
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    Aw: Tensor,
    Au: Tensor,
    dw: Tensor,
    du: Tensor,
    offsets: Tensor | None,
    indices: Tensor | None,
    head_first: bool,
    chunk_size: int,
    *,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`dk`, `dv`, `dbeta` and `dg`. `Au` follows from `Aw` and `g`, so it is not read."""
    call = _Call(k, v, beta, offsets, head_first, chunk_size, backend)
    call.rows("Au", Au, call.chunk)
    grads = operators.represent_backward(
        *call.common,
        call.gate("g", g),
        call.rows("Aw", Aw, call.chunk),
        call.rows("dw", dw, k.shape[3]),
        call.rows("du", du, v.shape[3]),
    )
    return call.results(grads, k, v, beta, g)
