"""`chunk_gated_delta_rule`."""

from typing import Any

import torch
from torch import Tensor

from ops_common._backend import Backend, choose_backend
from ops_common._checks import (
    FLOAT,
    check_flag,
    check_head_size,
    check_shape,
    check_type,
    resolve_scale,
)
from ops_common._dtypes import autocast, distinct, promote
from ops_common._recurrence.operator import check_sequences
from ops_common._sequences import own_offsets
from wy_ops import _operators
from wy_ops._arguments import check_chunk_size, check_gate, check_kv
from wy_ops._problems import DeltaRule
from wy_ops._torch.activations import activated


def _check_fused_gate(use_gate: bool, g: Any, A_log: Any, dt_bias: Any, v: Tensor) -> None:
    for name, x in (("A_log", A_log), ("dt_bias", dt_bias)):
        if x is not None:
            check_type(name, x, FLOAT, v.device)
            check_shape(name, x, "HV", [v.shape[2]])
    for name, x in (("g", g), ("A_log", A_log)):
        if use_gate and x is None:
            raise ValueError(f"{name} must be a tensor with use_gate_in_kernel=True, got None")


def _sigmoid_factor(beta: Tensor | None, use_sigmoid: bool, doubled: bool) -> int:
    if doubled and not use_sigmoid:
        raise ValueError("allow_neg_eigval=True needs use_beta_sigmoid_in_kernel=True, got False")
    if use_sigmoid and beta is None:
        raise ValueError("beta must be a tensor with use_beta_sigmoid_in_kernel=True, got None")
    return int(use_sigmoid) + int(doubled)


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    state_v_first: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    chunk_size: int = 64,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    transpose_state_layout: bool = False,
    cp_context: None = None,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor | None]:
    """The gated delta rule. For each token in turn,

        S ← e^g S;   S ← S + beta k (v − Sᵀk)ᵀ;   o = scale Sᵀq

    Args:
        q, k: `[B, T, H, K]`.
        v: `[B, T, HV, V]`. Each key head serves HV/H consecutive value heads.
        g: `[B, T, HV]`, the log decay, at most 0. None gives the plain delta rule.
        beta: `[B, T, HV]`, from 0 to 2. None is 1.
        scale: by default K^-0.5.
        initial_state: `[N, HV, K, V]`, one for each of the N sequences. None is zero.
        output_final_state: whether to return the state after each sequence.
        use_qk_l2norm_in_kernel: divide q and k by `sqrt(Σx² + 1e-6)`.
        cu_seqlens: `[N + 1]` offsets of the sequences packed in a batch of 1.
        state_v_first: both states are `[N, HV, V, K]`.
        use_gate_in_kernel: the log decay is `−e^A_log softplus(g + dt_bias)`.
        A_log, dt_bias: `[HV]`, read only with `use_gate_in_kernel`. `dt_bias` may be None.
        use_beta_sigmoid_in_kernel: `beta` holds logits.
        allow_neg_eigval: double that sigmoid.
        chunk_size, cu_seqlens_cpu, chunk_indices: fla's hints, which change nothing here.
        transpose_state_layout: fla's older name for `state_v_first`.
        cp_context: fla's context parallelism. Only None is accepted.
        backend: `"auto"` is Triton on a GPU and PyTorch elsewhere.

    Returns:
        `o [B, T, HV, V]` in `v`'s type, and the final state or None. The state is float32,
        or float64 for such inputs.
    """
    check_type("q", q, FLOAT)
    check_shape("q", q, "B, T, H, K", [None] * 4)
    check_head_size("q", q)
    check_type("k", k, FLOAT, q.device)
    check_shape("k", k, "B, T, H, K", q.shape)
    check_kv(k, v)
    check_gate("g", g, v)
    check_gate("beta", beta, v)
    use_gate = check_flag("use_gate_in_kernel", use_gate_in_kernel)
    _check_fused_gate(use_gate, g, A_log, dt_bias, v)
    check_chunk_size(chunk_size)
    if cp_context is not None:
        raise ValueError(f"cp_context is not supported: it must be None, got {cp_context!r}")
    with_final = check_flag("output_final_state", output_final_state)
    v_first = check_flag("state_v_first", state_v_first)
    v_first |= check_flag("transpose_state_layout", transpose_state_layout)
    settings = (
        resolve_scale("scale", scale, k.shape[3]),
        _sigmoid_factor(
            beta,
            check_flag("use_beta_sigmoid_in_kernel", use_beta_sigmoid_in_kernel),
            check_flag("allow_neg_eigval", allow_neg_eigval),
        ),
        check_flag("use_qk_l2norm_in_kernel", use_qk_l2norm_in_kernel),
        v_first,
    )
    check_sequences(k, v, cu_seqlens, initial_state, v_first, "HV")

    v = autocast(v)
    operands = promote(q, k, v)
    chosen = choose_backend(backend, operands[0])
    optional = distinct(g, beta, *((A_log, dt_bias) if use_gate else (None, None)), initial_state)
    fields: list[Any] = [*operands, *optional, own_offsets(cu_seqlens, v), *settings]
    p = DeltaRule(*fields)
    training = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in p[:8])
    if chosen == "torch":
        p = activated(p)
    out, final = _operators.delta_rule.apply(chosen, with_final, training, *p)
    return out.to(v.dtype), final
