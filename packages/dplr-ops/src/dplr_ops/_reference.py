"""The ops by their definitions, a token at a time. Slow, and independent of both backends."""

import functools
import math
from typing import Any

from torch import Tensor

from ops_common.testing._token_loop import run_tokens


def _step(state: Tensor, v: Tensor, k: Tensor, a: Tensor, b: Tensor, gk: Tensor) -> Tensor:
    recalled = (a[..., None] * state).sum(2, keepdim=True)
    return gk.exp()[..., None] * state + b[..., None] * recalled + k[..., None] * v[:, :, None]


def chunk_dplr_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    gk: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    state_v_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    q = q * (k.shape[3] ** -0.5 if scale is None else scale)
    o, final = run_tokens(_step, q, v, (k, a, b, gk), initial_state, cu_seqlens, state_v_first)
    return o, final if output_final_state else None


def chunk_rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    decay: str = "log",
    state_v_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    # An infinite e^w would make NaN of a gradient of 0. Long before this, e^gk is 0.
    gk = {"log": w, "loglog": -w.clamp(max=10).exp(), "logit": -math.exp(-0.5) * w.sigmoid()}[decay]
    states = initial_state, output_final_state, cu_seqlens
    return chunk_dplr_delta_rule(r, k, v, a, b, gk, scale, *states, state_v_first=state_v_first)


fused_recurrent_dplr_delta_rule = chunk_dplr_delta_rule
fused_recurrent_rwkv7 = functools.partial(chunk_rwkv7, output_final_state=True)


def fused_mul_recurrent_rwkv7(
    r: Tensor, w: Tensor, k: Tensor, v: Tensor, kk: Tensor, a: Tensor, **options: Any
) -> tuple[Tensor, Tensor | None]:
    return chunk_rwkv7(r, w, k, v, -kk, kk * a, **options)
