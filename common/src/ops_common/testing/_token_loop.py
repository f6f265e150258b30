"""What the recurrences' references share: going through each sequence a token at a time."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def spans(cu_seqlens: Tensor | None, length: int) -> list[tuple[int, int]]:
    return list(itertools.pairwise([0, length] if cu_seqlens is None else cu_seqlens.tolist()))


def stack_rows(rows: list[Tensor], like: Tensor) -> Tensor:
    """Rows past the last one given are zero."""
    return torch.cat([*(row[:, None] for row in rows), torch.zeros_like(like[:, len(rows) :])], 1)


def run_tokens(
    step: Callable[..., Tensor],
    q: Tensor,
    v: Tensor,
    others: Sequence[Tensor],
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    state_v_first: bool,
) -> tuple[Tensor, Tensor]:
    """The outputs Sᵀq and the final states, where `step(S, v, *others)` takes in one token."""
    zero = v.new_zeros(v.shape[0], v.shape[2], q.shape[3], v.shape[3])
    tokens = list(zip(*(x.unbind(1) for x in (q, v, *others)), strict=True))
    outputs, finals = [], [zero[:0]]
    for n, (start, stop) in enumerate(spans(cu_seqlens, v.shape[1])):
        state = zero
        if initial_state is not None:
            state = initial_state if cu_seqlens is None else initial_state[n : n + 1]
            state = state.mT if state_v_first else state
        for query, *token in tokens[start:stop]:
            state = step(state, *token)
            outputs.append((query[..., None] * state).sum(2))
        finals.append(state)
    return stack_rows(outputs, v), torch.cat(finals).mT if state_v_first else torch.cat(finals)
