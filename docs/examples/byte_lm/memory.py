"""What a mixer carries from one call of its `decode` to the next."""

from dataclasses import dataclass

import torch
from torch import Tensor

from eva_ops import EvaCache


@dataclass
class Memory:
    """One layer's, for rows of at most `max_len` tokens. The prompt fills it."""

    max_len: int
    position: int = 0  # EVA's next rotary position
    cache: EvaCache | None = None  # EVA's window and summaries
    state: Tensor | None = None  # a recurrence's state
    recent: Tensor | None = None  # the last inputs of a convolution or a token shift

    def extend(self, x: Tensor, steps: int) -> Tensor:
        """`[B, n, C]` with the `steps` tokens before it in front, and keep the last `steps`."""
        if self.recent is None:
            self.recent = x.new_zeros(x.shape[0], steps, x.shape[2])
        extended = torch.cat([self.recent, x], 1)
        self.recent = extended[:, -steps:]
        return extended
