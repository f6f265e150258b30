"""`chunk_dplr_delta_rule` and `chunk_rwkv7`: one operator in two argument orders."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import dplr_ops._configs  # noqa: F401 (it declares the kernels to `override_config`)
from dplr_ops._arguments import Decay, check_decay, check_hints, check_rows
from dplr_ops._problem import SCHEMA, DeltaRule, allocate_kept
from dplr_ops._torch.activations import activated
from ops_common._backend import Backend, choose_backend
from ops_common._checks import check_flag, resolve_scale
from ops_common._dtypes import autocast, distinct, promote
from ops_common._recurrence.operator import check_sequences, define_recurrence
from ops_common._sequences import own_offsets

_OPERATOR = define_recurrence("dplr_ops", "delta_rule", DeltaRule, SCHEMA, allocate_kept)


def _run(
    rows: Mapping[str, Tensor],
    scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
    decay: str,
    state_v_first: bool,
    backend: str,
) -> tuple[Tensor, Tensor | None]:
    check_rows(rows)
    check_decay(decay)
    q, k, v, a, b, w = rows.values()
    with_final = check_flag("output_final_state", output_final_state)
    v_first = check_flag("state_v_first", state_v_first)
    settings = resolve_scale("scale", scale, k.shape[3]), decay, v_first
    check_sequences(k, v, cu_seqlens, initial_state, v_first, "H")

    v = autocast(v)
    operands = promote(q, k, v, a, b)
    chosen = choose_backend(backend, operands[0])
    if chosen == "triton" and w.dtype == torch.float64:
        w = w.float()
    fields: list[Any] = [*operands, *distinct(w, initial_state), own_offsets(cu_seqlens, v)]
    p = DeltaRule._make([*fields, *settings])
    training = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in p[:7])
    if chosen == "torch":
        p = activated(p)
    out, final = _OPERATOR.apply(chosen, with_final, training, *p)
    return out.to(v.dtype), final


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
    lower_bound: float | None = None,
    safe_gate: bool = False,
    chunk_size: int | None = None,
    disable_recompute: bool = False,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: None = None,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor | None]:
    """The diagonal-plus-low-rank delta rule. For each token in turn,

        S ← diag(e^gk) S + b (aᵀS) + k vᵀ;   o = scale Sᵀq

    Args:
        q, k, a, b: `[B, T, H, K]`.
        v: `[B, T, H, V]`.
        gk: `[B, T, H, K]`, the log decay: at most 0, and of any size.
        scale: by default K^-0.5.
        initial_state: `[N, H, K, V]`, one for each of the N sequences. None is zero.
        output_final_state: whether to return the state after each sequence.
        cu_seqlens: `[N + 1]` offsets of the sequences packed in a batch of 1.
        state_v_first: both states are `[N, H, V, K]`.
        lower_bound, safe_gate, chunk_size, disable_recompute, cu_seqlens_cpu: fla's hints, which
            change nothing here. The kernels find out for themselves which chunks decay mildly.
        cp_context: fla's context parallelism. Only None is accepted.
        backend: `"auto"` is Triton on a GPU and PyTorch elsewhere.

    Returns:
        `o [B, T, H, V]` in `v`'s type, and the final state or None. The state is float32,
        or float64 for such inputs.
    """
    check_hints(lower_bound, safe_gate, chunk_size, disable_recompute, cp_context)
    rows = {"q": q, "k": k, "v": v, "a": a, "b": b, "gk": gk}
    return _run(
        rows, scale, initial_state, output_final_state, cu_seqlens, "log", state_v_first, backend
    )


def chunk_rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float | None = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    decay: Decay = "log",
    state_v_first: bool = False,
    lower_bound: float | None = None,
    safe_gate: bool = False,
    chunk_size: int | None = None,
    disable_recompute: bool = False,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: None = None,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor | None]:
    """RWKV-7's time mixing: `chunk_dplr_delta_rule` with `r` for q, and `w` for the decay.

    Args:
        scale: by default 1. None is the default too.
        decay: what `w` is. With `"log"`, gk = w; with `"loglog"`, gk = −e^w; and with `"logit"`,
            gk = −e^-0.5 sigmoid(w).

    The other arguments and the results are those of `chunk_dplr_delta_rule`.
    """
    check_hints(lower_bound, safe_gate, chunk_size, disable_recompute, cp_context)
    rows = {"r": r, "k": k, "v": v, "a": a, "b": b, "w": w}
    scale = 1.0 if scale is None else scale
    return _run(
        rows, scale, initial_state, output_final_state, cu_seqlens, decay, state_v_first, backend
    )
