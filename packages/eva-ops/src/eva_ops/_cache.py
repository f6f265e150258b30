"""`EvaCache`.

Keys and values are `[B, Hkv, W + summaries + 1, D]`, with D padded for the kernels:

    token W − 1, …, token 1, token 0 | summary 0, summary 1, … | a spare row

The window is stored backwards so that all a query sees of the cache is one range of rows. A summary
is written when its chunk is complete. The spare row takes the PyTorch backend's masked writes.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from eva_ops._ops.arguments import check_window
from ops_common._runtime.checks import (
    BOOL,
    FLOAT,
    MAX_HEAD_SIZE,
    MAX_LENGTH,
    OFFSETS,
    check_integer,
    check_shape,
    check_type,
)
from ops_common._runtime.sizes import cdiv, padded

_ROWS = ("type bool, int32 or int64", BOOL[1] + OFFSETS[1])


class EvaCache:
    """What `eva_decode` keeps for one layer: each row's window, summaries and position.

    It is allocated once and only ever changed in place, so a CUDA graph may hold it.

    Args:
        window_size, chunk_size: as for `eva_attention`.
        max_len: the most tokens that a row will take.
        dtype, device: by default PyTorch's. Attention is computed in this type.
        value_dim: the values' head size, if it is not `head_dim`.
    """

    def __init__(
        self,
        batch: int,
        kv_heads: int,
        head_dim: int,
        *,
        window_size: int,
        chunk_size: int,
        max_len: int,
        dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        value_dim: int | None = None,
    ) -> None:
        batch = check_integer("batch", batch, 0, MAX_LENGTH)
        heads = check_integer("kv_heads", kv_heads, 0, MAX_LENGTH)
        key = check_integer("head_dim", head_dim, 1, MAX_HEAD_SIZE)
        value = check_integer(
            "value_dim", key if value_dim is None else value_dim, 1, MAX_HEAD_SIZE
        )
        self._window_size, self._chunk = check_window(window_size, chunk_size)
        self._max_len = check_integer("max_len", max_len, 1, MAX_LENGTH)
        if dtype is not None and dtype not in FLOAT[1]:
            raise TypeError(f"dtype must be {FLOAT[0]}, got {dtype!r}")

        self._window = min(self._window_size, cdiv(self._max_len, self._chunk) * self._chunk)
        self._sizes = [heads, key, value, self._window, self._chunk, self._max_len]
        # Nothing reads the last window's summaries.
        summaries = (self._max_len - 1) // self._window * self._window // self._chunk
        rows = batch, heads, self._window + summaries + 1
        with torch.inference_mode(False):  # otherwise it could be updated only in inference mode
            self._keys = torch.zeros(*rows, padded(key), dtype=dtype, device=device)
            self._values = self._keys.new_zeros(*rows, padded(value))
            self._positions = self._keys.new_zeros(batch, dtype=torch.int32)
        self._mark_static()
        self._least: float = 0
        """No position is below this. It lets the host refuse most overruns without waiting."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A cache that is copied or loaded under `inference_mode` works outside it too."""
        with torch.inference_mode(False):
            for name, x in state.items():
                setattr(self, name, x.clone() if isinstance(x, Tensor) and x.is_inference() else x)
        self._mark_static()

    def _mark_static(self) -> None:
        """Without this, `torch.compile` makes no CUDA graph of a function that updates them."""
        if self._keys.is_cuda and not torch.compiler.is_compiling():
            for x in (self._keys, self._values, self._positions):
                torch._dynamo.mark_static_address(x)

    @property
    def window_size(self) -> int:
        return self._window_size

    @property
    def chunk_size(self) -> int:
        return self._chunk

    @property
    def max_len(self) -> int:
        return self._max_len

    @property
    def positions(self) -> Tensor:
        """A copy of int32 `[B]`, on the cache's device: the tokens that each row has taken."""
        return self._positions.clone()

    @property
    def nbytes(self) -> int:
        return self._keys.nbytes + self._values.nbytes + self._positions.nbytes

    def reset(self, rows: int | Sequence[int] | Tensor | None = None) -> None:
        """Empty some rows for new sequences: all, those with these indices, or a bool `[B]`.

        An index that is no row raises `ValueError` on the CPU, and on a GPU is ignored.
        """
        if rows is None:
            self._positions.zero_()
        elif (chosen := self._rows("rows", rows, _ROWS)).dtype == torch.bool:
            check_shape("rows", chosen, "B", self._positions.shape)
            self._positions.masked_fill_(chosen, 0)
        else:
            every = torch.arange(len(self._positions), device=chosen.device)
            self._positions.masked_fill_((every[:, None] == chosen).any(1), 0)
        # A CUDA graph may replay this at any time, without the host knowing.
        self._least = -math.inf if self._capturing() else min(self._least, 0)

    def reorder(self, indices: Sequence[int] | Tensor) -> None:
        """Make each row i a copy of the present row `indices[i]`, as beam search does."""
        chosen = self._rows("indices", indices, OFFSETS)
        check_shape("indices", chosen, "B", self._positions.shape)
        for x in (self._keys, self._values, self._positions):
            x.copy_(x.index_select(0, chosen))

    def _capturing(self) -> bool:
        if torch.compiler.is_compiling():
            return True
        return self._keys.is_cuda and torch.cuda.is_current_stream_capturing()

    def _rows(self, name: str, rows: Any, kind: Any) -> Tensor:
        if isinstance(rows, (int, list, tuple, range)):
            rows = [rows] if isinstance(rows, int) else list(rows)
            rows = torch.tensor(rows, dtype=None if rows else torch.int64, device="cpu")
        check_type(name, rows, kind)
        check_shape(name, rows := torch.atleast_1d(rows), "rows", [None])
        batch = self._keys.shape[0]
        readable = rows.is_cpu and rows.dtype != torch.bool and not torch.compiler.is_compiling()
        if readable and ((rows < 0) | (rows >= batch)).any():
            raise ValueError(f"{name} must be from 0 to {batch - 1}, got {rows.tolist()}")
        if rows.is_cpu and self._keys.is_cuda:
            if not torch.compiler.is_compiling() and self._capturing():
                raise ValueError(f"{name} must be on the GPU to capture a CUDA graph, got the CPU")
            # The clone lets the caller edit pinned indices while the copy is still queued.
            return rows.clone().to(self._keys.device, non_blocking=True)
        return rows.to(self._keys.device)
