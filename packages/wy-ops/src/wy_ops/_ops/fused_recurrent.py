"""`fused_recurrent_gated_delta_rule`."""

from torch import Tensor

from ops_common._linear.fused_recurrent import FusedRecurrent
from ops_common._linear.pools import pool_indices
from ops_common._runtime.backends import Backend
from ops_common._runtime.checks import refuse_option
from wy_ops._ops.arguments import Options, check_delta_rule
from wy_ops._ops.chunk import CHUNKED

_FUSED_RECURRENT = FusedRecurrent(CHUNKED, check_delta_rule)


def fused_recurrent_gated_delta_rule(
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
    state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    pad_slot_id: int | None = None,
    parents: Tensor | None = None,
    out: Tensor | None = None,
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
    gk: None = None,
    gv: None = None,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor | None]:
    """The gated delta rule a token at a time, in one launch: for decoding.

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
        gk, gv: fla's decays for each channel. Only None is accepted.

    The other arguments and the results are those of `chunk_gated_delta_rule`. With a pool, the
    second result is always the pool.
    """
    refuse_option("gk", gk)
    refuse_option("gv", gv)
    options = Options(
        *(scale, use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel),
        *(allow_neg_eigval, state_v_first, transpose_state_layout, chunk_size, cp_context),
    )
    tensors = q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens
    indices = pool_indices(
        state_indices, num_accepted_tokens, has_initial_state, parents, pad_slot_id
    )
    return _FUSED_RECURRENT(tensors, indices, options, output_final_state, backend, out)
