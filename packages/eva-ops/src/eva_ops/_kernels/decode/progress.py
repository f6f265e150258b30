"""A row's position. `update_summaries` copies it, so that the call's last kernel may advance it."""

import triton
import triton.language as tl

from ops_common._kernels.tile import Value

FIELDS = tl.constexpr(3)


@triton.jit
def note_progress(
    progress: tl.tensor, batch: tl.tensor, position: tl.tensor, count: tl.tensor, fits: tl.tensor
) -> None:
    tl.store(progress + batch * FIELDS, position)
    tl.store(progress + batch * FIELDS + 1, count)
    tl.store(progress + batch * FIELDS + 2, fits.to(tl.int32))


@triton.jit
def read_progress(progress: tl.tensor, batch: tl.tensor) -> Value:
    """The row's position before this call, and its real tokens in it."""
    return tl.load(progress + batch * FIELDS), tl.load(progress + batch * FIELDS + 1)


@triton.jit
def unless_overrun(result: tl.tensor, progress: tl.tensor, batch: tl.tensor) -> tl.tensor:
    """NaN for a row that would pass `max_len`. Such a row counts as having no real tokens."""
    return tl.where(tl.load(progress + batch * FIELDS + 2) != 0, result, float("nan"))


@triton.jit
def given_place(
    order: Value, batch: tl.tensor, length: tl.tensor, token: tl.tensor, valid: tl.tensor
) -> tl.tensor:
    """Where these tokens are in the caller's tensors."""
    if order is not None:
        token = tl.load(order + batch.to(tl.int64) * length + token, mask=valid, other=0)
    return token


@triton.jit
def window_row(position: tl.tensor, window: tl.tensor) -> tl.tensor:
    """The cache's row for the token at this position."""
    return window - 1 - position % window
