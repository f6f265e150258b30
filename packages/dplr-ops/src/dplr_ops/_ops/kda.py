"""`chunk_kda` and `fused_recurrent_kda`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

import dplr_ops._configs  # noqa: F401 (it declares the kernels to `override_config`)
from dplr_ops._problems import Kda, KdaSaved
from dplr_ops._torch.kda import activated
from ops_common._linear.chunk import Chunked
from ops_common._linear.fused_recurrent import FusedRecurrent
from ops_common._linear.gated import check_qkv, shared_flags
from ops_common._linear.pools import pool_indices
from ops_common._linear.prefill import Prefill, Results, Serving
from ops_common._runtime.backends import Backend
from ops_common._runtime.checks import (
    FLOAT,
    check_flag,
    check_shape,
    check_type,
    refuse_option,
    resolve_scale,
)
from ops_common._runtime.distributed import Group, failing_together


class _Options(NamedTuple):
    """The arguments of both ops that are not tensors, as the caller gave them."""

    scale: Any
    use_gate_in_kernel: Any
    lower_bound: Any
    use_qk_l2norm_in_kernel: Any
    use_beta_sigmoid_in_kernel: Any
    allow_neg_eigval: Any
    state_v_first: Any
    transpose_state_layout: Any


def check_lower_bound(lower_bound: Any) -> float:
    """0 stands for None."""
    if lower_bound is None:
        return 0.0
    if (bound := resolve_scale("lower_bound", lower_bound, 1)) >= 0:
        raise ValueError(f"lower_bound must be negative or None, got {lower_bound}")
    return bound


def _flat(parameter: Any, shape: Any) -> Any:
    """Models also keep A_log as `[1, 1, HV, 1]` and dt_bias as `[HV, K]`."""
    if not isinstance(parameter, Tensor) or parameter.dim() == 1:
        return parameter
    sizes, wanted = ([n for n in x if n != 1] for x in (parameter.shape, shape))
    return parameter.flatten() if sizes == wanted else parameter


def _tensors(
    q: Any, k: Any, v: Any, g: Any, beta: Any, A_log: Any, dt_bias: Any, *rest: Any
) -> Any:
    heads_and_key = getattr(g, "shape", ())[2:]
    return q, k, v, g, beta, _flat(A_log, heads_and_key[:1]), _flat(dt_bias, heads_and_key), *rest


def _check(tensors: Sequence[Any], options: _Options) -> Kda:
    """`tensors` are the problem's. `initial_state` and `cu_seqlens` are checked later."""
    q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens = tensors
    check_qkv(q, k, v)
    use_gate = check_flag("use_gate_in_kernel", options.use_gate_in_kernel)
    if not use_gate:
        A_log = dt_bias = None
    rows, heads, key = v.shape[:3], v.shape[2], k.shape[3]
    for name, x, layout, shape in [
        ("g", g, "B, T, HV, K", [*rows, key]),
        ("beta", beta, "B, T, HV", rows),
        ("A_log", A_log, "HV", [heads]),
        ("dt_bias", dt_bias, "HV K", [heads * key]),
    ]:
        if x is not None or name in ("g", "beta"):
            check_type(name, x, FLOAT, v.device)
            check_shape(name, x, layout, shape)
    lower_bound = check_lower_bound(options.lower_bound if use_gate else None)
    if not use_gate:
        gate = "log"
    elif options.lower_bound is not None:
        gate = "sigmoid"
    elif A_log is not None:
        gate = "softplus"
    else:
        raise ValueError(
            "A_log must be a tensor with use_gate_in_kernel=True and no lower_bound, got None"
        )
    return Kda(
        *(q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens),
        scale=resolve_scale("scale", options.scale, key),
        gate=gate,
        lower_bound=lower_bound,
        **shared_flags(options),
    )


_CHUNKED = Chunked(
    "dplr_ops", Kda, KdaSaved, operands=("q", "k", "v"), heads="HV", activated=activated, rule="kda"
)
_PREFILL = Prefill(_CHUNKED)
_FUSED_RECURRENT = FusedRecurrent(_CHUNKED, _check)


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    safe_gate: bool = False,
    chunk_size: int = 64,
    disable_recompute: bool = False,
    cu_seqlens_cpu: Tensor | None = None,
    transpose_state_layout: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    return_intermediate_states: bool = False,
    state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    pad_slot_id: int | None = None,
    checkpoint_every: int | None = None,
    out: Tensor | None = None,
    batch_invariant: bool = False,
    cp_group: Group | None = None,
    cp_context: None = None,
    backend: Backend = "auto",
) -> Results:
    """Kimi Delta Attention: the delta rule with a decay for each key channel. For each token,

        S ← diag(e^g) S;   S ← S + beta k (v − Sᵀk)ᵀ;   o = scale Sᵀq

    Args:
        q, k: `[B, T, H, K]`.
        v: `[B, T, HV, V]`. Each key head serves HV/H consecutive value heads.
        g: `[B, T, HV, K]`, the log decay, at most 0.
        beta: `[B, T, HV]`, from 0 to 2.
        scale: by default K^-0.5.
        initial_state: `[N, HV, K, V]`, one for each of the N sequences. None is zero.
        output_final_state: whether to return the state after each sequence.
        use_qk_l2norm_in_kernel: divide q and k by `sqrt(Σx² + 1e-6)`.
        cu_seqlens: `[N + 1]` offsets of the sequences packed in a batch of 1.
        use_gate_in_kernel: the log decay is `−e^A_log softplus(g + dt_bias)`, or with a
            `lower_bound`, `lower_bound · sigmoid(e^A_log (g + dt_bias))`.
        A_log, dt_bias, lower_bound: `[HV]`, `[HV · K]` and a negative number, read only with
            `use_gate_in_kernel`. `dt_bias` may be None, and so may `A_log` with a `lower_bound`.
        use_beta_sigmoid_in_kernel: `beta` holds logits.
        allow_neg_eigval: double that sigmoid.
        state_v_first: both states are `[N, HV, V, K]`.
        safe_gate, chunk_size, disable_recompute, cu_seqlens_cpu, use_graph, max_num_seqs: fla's
            hints, which change nothing.
        transpose_state_layout: fla's older name for `state_v_first`.
        return_intermediate_states, cp_context: fla's options. Only the defaults are accepted.
        state_indices: int32 or int64 `[N]`. `initial_state` is then a pool `[slots, HV, K, V]`,
            which is updated in place and returned. A negative index is padding.
        has_initial_state: `[N]`. Where False, the sequence starts from zero and not from its slot.
        pad_slot_id: an index that counts as negative.
        checkpoint_every: n, a multiple of 64. A third result `[B·T // n, HV, K, V]` then holds the
            state after each whole n tokens of each sequence.
        out: where to write `o`. With it, a pool or checkpoints, there are no gradients.
        batch_invariant: give each sequence the same bits in any batch, at some cost in speed.
        cp_group: a process group whose ranks hold equal, consecutive shards of the tokens.
            `cu_seqlens` and both states are then those of the whole.
        backend: `"auto"` is Triton on a GPU and PyTorch elsewhere.

    Returns:
        `o [B, T, HV, V]` in `v`'s type, and the final state or None. The state is float32,
        or float64 for such inputs.
    """
    options = _Options(
        *(scale, use_gate_in_kernel, lower_bound, use_qk_l2norm_in_kernel),
        *(use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first, transpose_state_layout),
    )
    tensors = _tensors(q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens)
    serving = Serving(
        state_indices, has_initial_state, pad_slot_id, checkpoint_every, out, batch_invariant
    )
    with failing_together(cp_group):
        refuse_option("cp_context", cp_context)
        if check_flag("return_intermediate_states", return_intermediate_states):
            raise ValueError(
                "return_intermediate_states is not supported: it must be False, got True; "
                "use checkpoint_every"
            )
        return _PREFILL(_check(tensors, options), serving, output_final_state, backend, cp_group)


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    pad_slot_id: int | None = None,
    parents: Tensor | None = None,
    out: Tensor | None = None,
    safe_gate: bool = False,
    chunk_size: int = 64,
    disable_recompute: bool = False,
    cu_seqlens_cpu: Tensor | None = None,
    transpose_state_layout: bool = False,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor | None]:
    """Kimi Delta Attention a token at a time, in one launch: for decoding.

    Args:
        state_indices: int32 or int64 `[N]`. `initial_state` is then a pool `[slots, HV, K, V]`,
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

    The other arguments and the results are those of `chunk_kda`. With a pool, the second result is
    always the pool.
    """
    options = _Options(
        *(scale, use_gate_in_kernel, lower_bound, use_qk_l2norm_in_kernel),
        *(use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first, transpose_state_layout),
    )
    tensors = _tensors(q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens)
    indices = pool_indices(
        state_indices, num_accepted_tokens, has_initial_state, parents, pad_slot_id
    )
    return _FUSED_RECURRENT(tensors, indices, options, output_final_state, backend, out)
