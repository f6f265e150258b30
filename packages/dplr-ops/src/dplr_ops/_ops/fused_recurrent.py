"""`fused_recurrent_dplr_delta_rule`, and its two forms for RWKV-7."""

import torch
from torch import Tensor

from dplr_ops._ops.arguments import (
    DPLR_NAMES,
    RWKV7_NAMES,
    Decay,
    Options,
    check_delta_rule,
    check_rows,
    refuse_no_scale,
)
from dplr_ops._ops.chunk import CHUNKED
from ops_common._linear.fused_recurrent import FusedRecurrent
from ops_common._linear.pools import pool_indices
from ops_common._runtime.backends import Backend
from ops_common._runtime.checks import check_flag
from ops_common._runtime.dispatch import needs_gradient
from ops_common._runtime.dtensor import any_dtensor
from ops_common._runtime.dtypes import accumulator, autocast
from ops_common._runtime.varlen import check_cu_seqlens

_FUSED_RECURRENT = FusedRecurrent(CHUNKED, check_delta_rule)


def _refuse_reverse(reverse: bool) -> None:
    if check_flag("reverse", reverse):
        raise ValueError("reverse is not supported: it must be False, got True")


def fused_recurrent_dplr_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    gk: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    decay: Decay = "log",
    state_v_first: bool = False,
    state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    pad_slot_id: int | None = None,
    parents: Tensor | None = None,
    out: Tensor | None = None,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor | None]:
    """The diagonal-plus-low-rank delta rule a token at a time, in one launch: for decoding.

    Args:
        reverse: fla's option to run backwards in time. Only False is accepted.
        decay: what `gk` is, as for the `w` of `chunk_rwkv7`.
        state_indices: int32 or int64 `[N]`. `initial_state` is then a pool `[slots, H, K, V]`,
            whose slots are read and updated in place, with no gradients. A negative index is
            padding: nothing is written, and the output is zero. With `[N, n]`, the state after
            sequence i's token t goes to slot `[i, t]`.
        num_accepted_tokens: `[N]`, from 1 to n. Sequence i starts from slot
            `[i, num_accepted_tokens[i] − 1]`, and without it from `[i, 0]`.
        has_initial_state: `[N]`. Where False, the sequence starts from zero.
        pad_slot_id: an index that counts as negative.
        parents: `[N, n]`, for a tree of drafts. Token t follows token `parents[i, t] < t`, or the
            start if that is −1.
        out: where to write the output, with no gradients.

    The other arguments and the results are those of `chunk_dplr_delta_rule`. With a pool, the
    second result is always the pool.
    """
    _refuse_reverse(reverse)
    tensors = q, k, v, a, b, gk, initial_state, cu_seqlens
    indices = pool_indices(
        state_indices, num_accepted_tokens, has_initial_state, parents, pad_slot_id
    )
    options = Options(scale, decay, state_v_first, DPLR_NAMES)
    return _FUSED_RECURRENT(tensors, indices, options, output_final_state, backend, out)


def fused_recurrent_rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = True,
    cu_seqlens: Tensor | None = None,
    *,
    decay: Decay = "log",
    state_v_first: bool = False,
    state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    pad_slot_id: int | None = None,
    parents: Tensor | None = None,
    out: Tensor | None = None,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor | None]:
    """RWKV-7's time mixing for decoding: `fused_recurrent_dplr_delta_rule` in RWKV-7's order.

    The scale is `chunk_rwkv7`'s: 1 by default, and never None. As in fla, the final state is
    returned by default.
    """
    refuse_no_scale(scale)
    tensors = r, k, v, a, b, w, initial_state, cu_seqlens
    indices = pool_indices(
        state_indices, num_accepted_tokens, has_initial_state, parents, pad_slot_id
    )
    options = Options(scale, decay, state_v_first, RWKV7_NAMES)
    return _FUSED_RECURRENT(tensors, indices, options, output_final_state, backend, out)


def fused_mul_recurrent_rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    kk: Tensor,
    a: Tensor,
    scale: float = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    decay: Decay = "log",
    state_v_first: bool = False,
    state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    pad_slot_id: int | None = None,
    parents: Tensor | None = None,
    out: Tensor | None = None,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor | None]:
    """`fused_recurrent_rwkv7` as fla's RWKV-7 layer calls it: with −kk for a, and kk · a for b.

    Args:
        kk: `[B, T, H, K]`, the unit key that a token erases.
        a: `[B, T, H, K]`, the rate at which it does.
        reverse: fla's option to run backwards in time. Only False is accepted.
    """
    _refuse_reverse(reverse)
    check_rows({"r": r, "w": w, "k": k, "v": v, "kk": kk, "a": a})
    if any_dtensor([kk]) != any_dtensor([a]):
        raise ValueError("kk and a must both be DTensors or both be plain tensors, got one of each")
    r, k, v, kk, a = map(autocast, (r, k, v, kk, a))
    if cu_seqlens is not None and needs_gradient((kk, a)):
        # Rows past the last offset may hold NaN, and must still get a gradient of zero.
        check_cu_seqlens(cu_seqlens, v.shape[0], v.device)
        real = torch.arange(v.shape[1], device=v.device)[:, None, None] < cu_seqlens[-1]
        kk, a = kk.where(real, 0), a.where(real, 0)
    # b stays in float32, since rounding it would cost the state its accuracy.
    b = kk.to(accumulator(kk.dtype)) * a
    with torch.autocast("cuda" if r.is_cuda else "cpu", enabled=False):
        return fused_recurrent_rwkv7(
            *(r, w, k, v, -kk, b, scale, initial_state, output_final_state, cu_seqlens),
            decay=decay,
            state_v_first=state_v_first,
            state_indices=state_indices,
            num_accepted_tokens=num_accepted_tokens,
            has_initial_state=has_initial_state,
            pad_slot_id=pad_slot_id,
            parents=parents,
            out=out,
            backend=backend,
        )
