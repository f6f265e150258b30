"""What the `nn` layers share: their calling convention, padding, and the recurrent cache."""

import abc
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ops_common._runtime.aliasing import is_expanded
from ops_common._runtime.checks import (
    FLOAT,
    IDS,
    MAX_LENGTH,
    check_integer,
    check_shape,
    check_type,
)
from ops_common._runtime.distributed import Group, failing_together
from ops_common._runtime.dtypes import accumulator
from ops_common._runtime.varlen import check_cu_seqlens, sequence_count

# Up to this many tokens a row, the recurrent ops are faster than the chunked ones.
FEW_TOKENS = 16


def check_size(name: str, size: Any, most: int = MAX_LENGTH) -> int:
    return check_integer(name, size, 1, most)


class RecurrentCache:
    """One layer's state between calls. `layer.new_cache` makes it.

    Calls change it only in place, so a CUDA graph may hold it. Both tensors have a row for each
    sequence, and a row of zeros starts a new one.

    Attributes:
        conv_state: `[N, D, W]`, the last inputs of the convolution or the token shift.
        recurrent_state: `[N, H, K, V]`, in float32, or float64 for such a layer.
    """

    def __init__(self, conv_state: Tensor, recurrent_state: Tensor) -> None:
        self.__setstate__({"conv_state": conv_state, "recurrent_state": recurrent_state})

    def __setstate__(self, state: dict[str, Tensor]) -> None:
        """A cache that is made, copied or loaded under `inference_mode` works outside it too."""
        with torch.inference_mode(False):
            self.conv_state, self.recurrent_state = (
                x.clone() if x.is_inference() else x
                for x in (state["conv_state"], state["recurrent_state"])
            )
        if self.conv_state.is_cuda:
            # Without this, `torch.compile` makes no CUDA graph of a function that updates them.
            for x in (self.conv_state, self.recurrent_state):
                torch._dynamo.mark_static_address(x)

    def reset(self) -> None:
        """Start a new sequence in every row."""
        self.conv_state.zero_()
        self.recurrent_state.zero_()


class Call(NamedTuple):
    """A layer's keywords, but for `attention_mask`."""

    cache: Any
    cu_seqlens: Tensor | None
    cp_group: Group | None

    def sequences(self, x: Tensor) -> int:
        return sequence_count(x, self.cu_seqlens)

    def has_few_tokens(self, x: Tensor) -> bool:
        """Whether this is a decode step, for the recurrent ops."""
        decoding = self.cache is not None and self.cp_group is None and not torch.is_grad_enabled()
        packed = 1 if self.cu_seqlens is None else self.sequences(x)
        return decoding and x.shape[1] <= FEW_TOKENS * packed


def _check_mask(mask: Any, x: Tensor, call: Call) -> None:
    check_type("attention_mask", mask, IDS, x.device)
    check_shape("attention_mask", mask, "B, T", x.shape[:2])
    for name in ("cu_seqlens", "cp_group"):
        if getattr(call, name) is not None:
            raise ValueError(
                f"attention_mask cannot be used with {name}; leave the padding out, and mark the "
                "sequences with cu_seqlens"
            )
    if mask.dtype != torch.bool:
        rule = "attention_mask must hold only 0 and 1; mark packed documents with cu_seqlens"
        valid = ((mask == 0) | (mask == 1)).all()
        if not mask.is_cpu or torch.compiler.is_compiling():
            torch._assert_async(valid, rule)
        elif not valid:
            raise ValueError(f"{rule}, got {mask.unique().tolist()}")


def _in_a_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def check_call(x: Any, hidden_size: int, call: Call, attention_mask: Any) -> None:
    check_type("x", x, FLOAT)
    check_shape("x", x, "B, T, hidden_size", [None, None, hidden_size])
    if call.cu_seqlens is not None:
        check_cu_seqlens(call.cu_seqlens, x.shape[0], x.device)
    if call.cache is not None and not torch.compiler.is_compiling() and _in_a_backward():
        raise ValueError(
            "cache cannot be used under activation checkpointing: the recomputation would start "
            "from a cache that has already advanced"
        )
    if attention_mask is not None:
        _check_mask(attention_mask, x, call)


class RecurrentLayer(nn.Module, abc.ABC):
    """A layer whose cache is a `RecurrentCache`."""

    hidden_size: int

    @abc.abstractmethod
    def _state_shapes(self, sequences: int) -> tuple[list[int], list[int]]:
        """Those of the cache's two tensors."""

    def new_cache(self, batch: int, max_len: int | None = None) -> RecurrentCache:
        """For `batch` new sequences. Its size does not depend on `max_len`."""
        conv, state = self._state_shapes(check_integer("batch", batch, 0, MAX_LENGTH))
        # The layer's own parameters come first, and unlike its projections are never quantised.
        like = next(self.parameters())
        return RecurrentCache(
            torch.zeros(conv, dtype=like.dtype, device=like.device),
            torch.zeros(state, dtype=accumulator(like.dtype), device=like.device),
        )

    def _check_call(self, x: Any, call: Call, attention_mask: Any) -> None:
        check_call(x, self.hidden_size, call, attention_mask)
        if (cache := call.cache) is None:
            return
        if not isinstance(cache, RecurrentCache):
            raise TypeError(
                f"cache must come from this layer's new_cache, got {type(cache).__name__}"
            )
        conv_shape, state_shape = self._state_shapes(call.sequences(x))
        for name, state, layout, shape in [
            ("cache.conv_state", cache.conv_state, "N, D, W", conv_shape),
            ("cache.recurrent_state", cache.recurrent_state, "N, H, K, V", state_shape),
        ]:
            check_type(name, state, FLOAT, x.device)
            check_shape(name, state, layout, shape)
            if is_expanded(state):
                raise ValueError(f"{name} must have no expanded axis, got strides {state.stride()}")


def without_padding(
    run: Callable[..., list[Tensor]], call: Call, attention_mask: Tensor | None, *rows: Any
) -> list[Tensor]:
    """`run(call, *rows)` on the real tokens of `[B, T, C]` tensors, packed in one row.

    The padding goes past the last offset, so no shape depends on the mask's values and the host
    never waits for them. Its results are zero.
    """
    if attention_mask is None:
        return run(call, *rows)
    real = attention_mask != 0
    order = (~real).flatten().to(torch.uint8).argsort(stable=True)
    packed = (
        None if x is None else x.where(real[..., None], 0).flatten(0, 1)[order][None] for x in rows
    )
    cu_seqlens = torch.nn.functional.pad(real.sum(1).cumsum(0), (1, 0))
    results, back = run(call._replace(cu_seqlens=cu_seqlens), *packed), order.argsort()
    return [y[0, back].unflatten(0, real.shape).where(real[..., None], 0) for y in results]


@torch.no_grad()
def draw_decay(A_log: Tensor, dt_bias: Tensor) -> None:
    """As in Mamba-2: A is uniform, and softplus(dt_bias) log-uniform."""
    A_log.uniform_(1, 16).log_()
    dt_bias.uniform_(math.log(1e-3), math.log(1e-1)).exp_().expm1_().log_()


class DeltaLayer(RecurrentLayer):
    """A recurrent layer that takes x alone."""

    @abc.abstractmethod
    def _run(self, call: Call, x: Tensor) -> list[Tensor]:
        """The output, for a checked call with no padding."""

    def forward(
        self,
        x: Tensor,
        *,
        cache: RecurrentCache | None = None,
        cu_seqlens: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cp_group: Group | None = None,
    ) -> Tensor:
        """From `x [B, T, hidden_size]` to a tensor of the same shape.

        Args:
            cache: continue its sequences, and update it in place.
            cu_seqlens: `[N + 1]` offsets of the sequences packed in a batch of 1.
            attention_mask: `[B, T]`, with 0 for padding, which is skipped and gives zeros.
            cp_group: a process group whose ranks hold equal, consecutive shards of the tokens.
        """
        call = Call(cache, cu_seqlens, cp_group)
        with failing_together(cp_group):
            self._check_call(x, call, attention_mask)
        return without_padding(self._run, call, attention_mask, x)[0]
