"""What a delta rule's problem must hold, and the calls that its backends get.

A problem is a named tuple. It starts with the rule's *inputs*, which include `q`, `k` and `v` as
`[B, T, H, …]`. Then come `initial_state` and `cu_seqlens`, and then settings, which include
`scale`, `state_v_first` and `batch_invariant`.
"""

import functools
from typing import Any, NamedTuple

from torch import Tensor

from ops_common._linear.context_parallel import ContextParallel
from ops_common._runtime.checks import FLOAT, check_shape, check_type
from ops_common._runtime.problems import tensor_names
from ops_common._runtime.varlen import check_cu_seqlens, sequence_count


class Checkpoints(NamedTuple):
    """The state after each whole `every` tokens of each sequence, in order. Other rows are zero."""

    states: Tensor
    every: int


class Forward(NamedTuple):
    """The argument of a backend's `forward`, which fills `out`, `final_state` and `checkpoints`."""

    p: Any
    saved: Any
    """The rule's `Saved`, or None on the PyTorch backend."""
    cp: ContextParallel | None
    out: Tensor
    final_state: Tensor | None
    checkpoints: Checkpoints | None = None
    indices: Any = None
    """The `PoolIndices`, if both states are one pool. Only the Triton backend takes a pool."""


class Backward(NamedTuple):
    """The argument of a backend's `backward`, which fills `grads`."""

    p: Any
    saved: Any
    cp: ContextParallel | None
    d_out: Tensor
    d_final_state: Tensor | None
    grads: Any
    """A record like `p`, with a gradient in the place of each float tensor."""


@functools.cache
def input_names(problem: type) -> tuple[str, ...]:
    return tuple(x for x in tensor_names(problem) if x not in ("initial_state", "cu_seqlens"))


def inputs(p: Any) -> dict[str, Any]:
    """A problem's inputs by name, absent ones too."""
    return {name: getattr(p, name) for name in input_names(p.__class__)}


def token_inputs(p: Any) -> dict[str, Tensor]:
    """The inputs that are `[B, T, …]`. Unlike `inputs`, `torch.compile` can trace this."""
    fields = zip(p._fields, p, strict=True)
    return {
        n: x for n, x in fields if isinstance(x, Tensor) and x.dim() > 2 and n != "initial_state"
    }


def tensor_axes(p: Any) -> dict[str, str]:
    """A letter for each axis of each tensor, as `on_local_shards` takes them."""
    given = {name: x for name, x in p._asdict().items() if isinstance(x, Tensor)}
    rows = {name: "h" if x.dim() == 1 else "bthd"[: x.dim()] for name, x in given.items()}
    return rows | {"initial_state": "bhkv", "cu_seqlens": "n"}


def state_shape(k: Tensor, v: Tensor, cu_seqlens: Tensor | None, state_v_first: bool) -> list[int]:
    sequences = sequence_count(v, cu_seqlens)
    sizes = [v.shape[3], k.shape[3]] if state_v_first else [k.shape[3], v.shape[3]]
    return [sequences, v.shape[2], *sizes]


def check_sequences(p: Any, heads: str) -> None:
    """Check `cu_seqlens` and `initial_state`. `heads` is the name of v's head axis in errors."""
    if p.cu_seqlens is not None:
        check_cu_seqlens(p.cu_seqlens, p.v.shape[0], p.v.device)
    if p.initial_state is not None:
        check_type("initial_state", p.initial_state, FLOAT, p.v.device)
        layout = f"N, {heads}, " + ("V, K" if p.state_v_first else "K, V")
        shape = state_shape(p.k, p.v, p.cu_seqlens, p.state_v_first)
        check_shape("initial_state", p.initial_state, layout, shape)
