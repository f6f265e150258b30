"""`chunk_gated_delta_rule`."""

from torch import Tensor

import wy_ops._configs  # noqa: F401 (it declares the kernels to `override_config`)
from ops_common._linear.chunk import Chunked
from ops_common._linear.prefill import Prefill, Results, Serving
from ops_common._runtime.backends import Backend
from ops_common._runtime.distributed import Group, failing_together
from wy_ops._ops.arguments import Options, check_delta_rule
from wy_ops._problems import DeltaRule, Saved
from wy_ops._torch.activations import activated

CHUNKED = Chunked(
    "wy_ops", DeltaRule, Saved, operands=("q", "k", "v"), heads="HV", activated=activated
)
_PREFILL = Prefill(CHUNKED)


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
        cp_context: fla's context parallelism. Only None is accepted: use `cp_group`.
        backend: `"auto"` is Triton on a GPU and PyTorch elsewhere.

    Returns:
        `o [B, T, HV, V]` in `v`'s type, and the final state or None. The state is float32,
        or float64 for such inputs.
    """
    options = Options(
        *(scale, use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel),
        *(allow_neg_eigval, state_v_first, transpose_state_layout, chunk_size, cp_context),
    )
    serving = Serving(
        state_indices, has_initial_state, pad_slot_id, checkpoint_every, out, batch_invariant
    )
    with failing_together(cp_group):
        p = check_delta_rule((q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens), options)
        return _PREFILL(p, serving, output_final_state, backend, cp_group)
