"""`chunk_dplr_delta_rule` and `chunk_rwkv7`: one operator in two argument orders."""

from torch import Tensor

import dplr_ops._configs  # noqa: F401 (it declares the kernels to `override_config`)
from dplr_ops._ops.arguments import (
    DPLR_NAMES,
    RWKV7_NAMES,
    Decay,
    Options,
    check_delta_rule,
    check_hints,
    refuse_no_scale,
)
from dplr_ops._problems import DeltaRule, Saved
from dplr_ops._torch.activations import activated
from ops_common._linear.chunk import Chunked
from ops_common._linear.prefill import Prefill, Results, Serving
from ops_common._runtime.backends import Backend
from ops_common._runtime.distributed import Group, failing_together

CHUNKED = Chunked(
    "dplr_ops", DeltaRule, Saved, operands=("q", "k", "v", "a", "b"), heads="H", activated=activated
)
_PREFILL = Prefill(CHUNKED)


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
        state_indices: int32 or int64 `[N]`. `initial_state` is then a pool `[slots, H, K, V]`,
            which is updated in place and returned. A negative index is padding.
        has_initial_state: `[N]`. Where False, the sequence starts from zero and not from its slot.
        pad_slot_id: an index that counts as negative.
        checkpoint_every: n, a multiple of 64. A third result `[B·T // n, H, K, V]` then holds the
            state after each whole n tokens of each sequence.
        out: where to write `o`. With it, a pool or checkpoints, there are no gradients.
        batch_invariant: give each sequence the same bits in any batch, at some cost in speed.
        cp_group: a process group whose ranks hold equal, consecutive shards of the tokens.
            `cu_seqlens` and both states are then those of the whole.
        cp_context: fla's context parallelism. Only None is accepted: use `cp_group`.
        backend: `"auto"` is Triton on a GPU and PyTorch elsewhere.

    Returns:
        `o [B, T, H, V]` in `v`'s type, and the final state or None. The state is float32,
        or float64 for such inputs.
    """
    serving = Serving(
        state_indices, has_initial_state, pad_slot_id, checkpoint_every, out, batch_invariant
    )
    with failing_together(cp_group):
        check_hints(lower_bound, safe_gate, chunk_size, disable_recompute, cp_context)
        tensors = q, k, v, a, b, gk, initial_state, cu_seqlens
        p = check_delta_rule(tensors, Options(scale, "log", state_v_first, DPLR_NAMES))
        return _PREFILL(p, serving, output_final_state, backend, cp_group, names={"w": "gk"})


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
    decay: Decay = "log",
    state_v_first: bool = False,
    lower_bound: float | None = None,
    safe_gate: bool = False,
    chunk_size: int | None = None,
    disable_recompute: bool = False,
    cu_seqlens_cpu: Tensor | None = None,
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
    """RWKV-7's time mixing: `chunk_dplr_delta_rule` with `r` for q, and `w` for the decay.

    Args:
        scale: by default 1. None is refused, since fla reads it as K^-0.5.
        decay: what `w` is. With `"log"`, gk = w; with `"loglog"`, gk = −e^w; and with `"logit"`,
            gk = −e^-0.5 sigmoid(w).

    The other arguments and the results are those of `chunk_dplr_delta_rule`.
    """
    serving = Serving(
        state_indices, has_initial_state, pad_slot_id, checkpoint_every, out, batch_invariant
    )
    with failing_together(cp_group):
        check_hints(lower_bound, safe_gate, chunk_size, disable_recompute, cp_context)
        tensors = r, k, v, a, b, w, initial_state, cu_seqlens
        refuse_no_scale(scale)
        p = check_delta_rule(tensors, Options(scale, decay, state_v_first, RWKV7_NAMES))
        return _PREFILL(p, serving, output_final_state, backend, cp_group, names={"q": "r"})
