"""Taking tokens back out of a cache, as `crop` does for rejected drafts.

A state cannot forget a token. Transformers either leaves it as it is, or looks an earlier one up
in a list that need not have one for each token. So while a cache records its past, we keep the
rule's inputs and the state before them, and a crop runs the rule again on the tokens that stay.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ops_common._integrations.patch import Patch
from ops_common._integrations.transformers.rule import Op, Rule

# Up to here, the recurrent op's single launch is quicker.
_FEW_TOKENS = 64


class Past:
    """What one layer's rule has been given since the last crop."""

    def __init__(self) -> None:
        self._start: Tensor | None = None
        self._inputs: list[tuple[Tensor, ...]] = []
        self._options: dict[str, Any] = {}
        self._ops: tuple[Op, ...] = ()
        self.tokens = 0
        # A recording cache replaces this tensor whenever it takes tokens or reorders its rows.
        self.conv_state: Tensor | None = None

    def add(self, rule: Rule, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> None:
        self._ops, self._options = (rule.chunked, rule.recurrent), dict(options)
        start = self._options.pop("initial_state", None)
        if not self._inputs and start is not None:
            self._start = start.clone()
        self._inputs.append((q, k, v, self._options.pop("g"), self._options.pop("beta")))
        self.tokens += v.shape[1]

    def state_after(self, tokens: int) -> Tensor | None:
        chunked, recurrent = self._ops
        op = chunked if tokens > _FEW_TOKENS else recurrent
        inputs = [torch.cat(pieces, 1)[:, :tokens] for pieces in zip(*self._inputs, strict=True)]
        return op(*inputs, initial_state=self._start, **self._options)[1]


def _current(layer: Any) -> Past | None:
    """The cache layer's past, unless something that we did not see has changed the layer since."""
    past = getattr(layer, "seqops_past", None)
    fresh = past is not None and past.conv_state is layer.conv_states[0]
    return past if fresh and layer.has_previous_state[0] else None


def resume(layer: Any) -> Past | None:
    """Where the rule records a call on this cache layer, or None if it is not recording."""
    layer.seqops_past = (_current(layer) or Past()) if layer.record_past else None
    return layer.seqops_past


@contextlib.contextmanager
def keeping_inputs(layer: Any, width: int, x: Tensor) -> Iterator[None]:
    """Around a call on `x`, for a recording cache layer and a convolution of this width.

    In older releases, a step of KDA's layers ignores the recording. It needs a whole window in the
    convolution's state, and shifts the oldest input out of it.
    """
    state = layer.conv_states[0]
    if state is None or x.shape[1] != 1:
        yield
        return
    state = torch.nn.functional.pad(state, (max(width - state.shape[-1], 0), 0))
    layer.conv_states[0], oldest = state, state[..., :1].clone()
    yield
    if layer.conv_states[0] is state:
        layer.conv_states[0] = torch.cat([oldest, state], -1)


def _to_remove(layer: Any, tokens_to_remove: int) -> int:
    """How many tokens a crop takes from this layer's state. Other models' layers give 0."""
    # Transformers itself refuses a positive count, and a layer that is not recording.
    if not hasattr(layer, "seqops_past") or not layer.record_past or tokens_to_remove >= 0:
        return 0
    past, count = _current(layer), -int(tokens_to_remove)
    recorded = 0 if past is None else past.tokens
    if count > recorded:
        raise ValueError(
            f"cannot crop {count} tokens: the cache can take back only the {recorded} that came "
            "after activate_past_recording() and the last crop, reorder or reset"
        )
    return count


def layer_crop(stock: Callable[..., None]) -> Callable[..., None]:
    def crop(self: Any, tokens_to_remove: int) -> None:
        if not hasattr(self, "seqops_past"):
            return stock(self, tokens_to_remove)
        if count := _to_remove(self, tokens_to_remove):
            state = self.seqops_past.state_after(self.seqops_past.tokens - count)
            if hasattr(self, "recurrent_states_history"):
                self.recurrent_states_history[0] = [state] * count
            self.recurrent_states[0] = state
        # Before 5.26, it trips over the states that Qwen4-Exp has in every layer and uses in some.
        used = max((i + 1 for i, x in self.conv_states.items() if x is not None), default=0)
        with Patch([(self, "number_of_states", used)]):
            stock(self, tokens_to_remove)
        self.seqops_past = None

    return crop


def cache_crop(stock: Callable[..., None]) -> Callable[..., None]:
    def crop(self: Any, tokens_to_remove: int) -> None:
        # Every layer is asked first, so that a refusal leaves the cache whole.
        counts = [_to_remove(layer, tokens_to_remove) for layer in self.layers]
        stock(self, tokens_to_remove)
        # Before 5.21, Qwen4-Exp keeps its indexer's positions here, where no layer crops them.
        if any(counts) and hasattr(self, "position_ids"):
            self.position_ids = self.position_ids[..., : -max(counts)]

    return crop
