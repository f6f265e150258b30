"""`EvaCache`.

Keys and values are `[B, Hkv, W + summaries + 1, D]`, with D padded for the kernels:

    token W − 1, …, token 1, token 0 | summary 0, summary 1, … | a spare row

The window is stored backwards so that all a query sees of the cache is one range of rows. A summary
is written when its chunk is complete. The spare row takes the PyTorch backend's masked writes.

A tree's nodes wait in separate tensors, the `Drafts`, until a path is accepted.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from eva_ops._ops.arguments import check_window
from eva_ops._ops.drafts import accept, capturing, hold_if_recorded, is_held
from eva_ops._problems import Drafts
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
from ops_common._runtime.dispatch import is_plain
from ops_common._runtime.dtypes import accumulator
from ops_common._runtime.sizes import cdiv, padded

_ROWS = ("type bool, int32 or int64", BOOL[1] + OFFSETS[1])
# Drafts get space for a multiple of this many nodes, so that few programs ever move them.
_NODES = 128


def _updatable(x: Tensor) -> Tensor:
    """A new object, which no graph holds, and which can be updated outside `inference_mode`."""
    with torch.inference_mode(False):
        return x.clone() if x.is_inference() else x.detach()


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
        self._least: float = 0
        """No position is below this. It lets the host refuse most overruns without waiting."""
        self._drafts: list[Tensor] = []
        """The fields of `Drafts`, from the first tree on."""
        self._skips_drafts = False
        """Whether a graph resets or reorders the rows, and was made before there were drafts."""
        self._scoring: tuple[str, float] | None = None
        """The backend and the scale of the last tree."""
        self._empty = True
        """Whether every position is 0. It counts only while `_followed`."""
        self._version = self._positions._version if self._eager() else None
        """That of the positions after the last eager call, or None once the host has lost track."""
        self._mark_static()

    def __getstate__(self) -> dict[str, Any]:
        """A shallow copy shares the tensors, so it knows no more of them than this does."""
        return vars(self) | {"_version": self._version if self._followed() else None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A cache that is copied or loaded under `inference_mode` works outside it too."""
        self._drafts, self._scoring, self._version, self._empty = [], None, None, False
        for name, x in state.items():
            setattr(self, name, _updatable(x) if isinstance(x, Tensor) else x)
        self._drafts, self._skips_drafts = list(map(_updatable, self._drafts)), False
        self._sizes = list(self._sizes[-6:])  # earlier releases pickled the batch size first
        if self._version is not None:
            self._version = self._positions._version if self._eager() else None
        self._mark_static()

    def _mark_static(self) -> None:
        """Without this, `torch.compile` makes no CUDA graph of a function that updates them."""
        if self._keys.is_cuda and not torch.compiler.is_compiling():
            for x in (self._keys, self._values, self._positions, *self._drafts):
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
    def room(self) -> Tensor:
        """int32 `[B]`, on the cache's device: the tokens left in each row's window.

        It is how deep a tree may be. It stops at `max_len`, so it is 0 for a full row.
        """
        left = self._window - self._positions % self._window
        return left.minimum(self._max_len - self._positions)

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (self._keys, self._values, self._positions, *self._drafts))

    def reserve(self, nodes: int) -> None:
        """Allocate space for trees of up to this many nodes. The first tree does so otherwise."""
        if self._holds(nodes := check_integer("nodes", nodes, 0, MAX_LENGTH)):
            return
        if self._skips_drafts:
            raise ValueError(
                "a graph resets or reorders the cache without its drafts, got "
                f"{nodes} nodes or parents; call cache.reserve({nodes}) before making that graph"
            )
        if self._drafts and is_held(self._drafts[-1]):
            raise ValueError(
                f"a graph holds the cache's space for {self._drafts[0].shape[2]} nodes, got "
                f"{nodes} nodes or parents; call cache.reserve({nodes}) before capturing"
            )
        (batch, heads, _, key), value = self._keys.shape, self._values.shape[3]
        capacity, wide = cdiv(max(nodes, 1), _NODES) * _NODES, accumulator(self._keys.dtype)
        # A tracer would leave fake tensors in a real cache. Only Dynamo replaces them afterwards.
        real = not torch.compiler.is_dynamo_compiling() and type(self._keys) is Tensor
        with (
            _disable_current_modes() if real else contextlib.nullcontext(),
            torch.inference_mode(False),
        ):
            drafts = Drafts(
                k=self._keys.new_zeros(batch, heads, capacity, key),
                v=self._keys.new_zeros(batch, heads, capacity, value),
                mu=self._keys.new_zeros(1, heads, 1, key, dtype=wide),
                phi=self._keys.new_zeros(1, heads, 1, key, dtype=wide),
                parents=self._positions.new_zeros(batch, capacity),
                scored=self._positions.new_zeros(batch, 2),
            )
            if not capturing(self._keys):  # a replay would read tensors that have been freed
                for new, old in zip(drafts, self._drafts, strict=False):
                    new[tuple(slice(size) for size in old.shape)] = old
        self._drafts = list(drafts)
        self._mark_static()

    def accept(self, nodes: Tensor | Sequence[Sequence[int]]) -> Tensor:
        """Append one path of each row's last tree, as `eva_decode` would append its tokens.

        Args:
            nodes: int32 or int64 `[B, m]`, from a root down and padded with −1.

        Returns:
            int32 `[B]`: the tokens that each row has taken. A row takes none if its path is bad,
            or if it has changed since the tree was scored. On the CPU those raise `ValueError`.
        """
        if isinstance(nodes, (list, tuple)):
            try:
                nodes = torch.tensor(nodes, dtype=None if any(nodes) else torch.int64, device="cpu")
            except (TypeError, ValueError, RuntimeError) as error:
                raise ValueError(f"nodes must be B lists of m integers: {error}") from error
        check_type("nodes", nodes, OFFSETS)
        path = cast(Tensor, nodes)
        check_shape("nodes", path, "B, m", [self._keys.shape[0], None])
        if self._scoring is None:
            raise ValueError("nodes must come from a tree: first call eva_decode with parents")
        backend, scale = self._scoring
        cache = self._keys, self._values, self._positions, scale, *self._sizes[3:]
        followed = self._followed()
        taken = accept(backend, self._moved("nodes", path), *cache, *self._use_drafts())
        self._follow(followed, empty=False)
        return taken

    def reset(self, rows: int | Sequence[int] | Tensor | None = None) -> None:
        """Empty some rows for new sequences: all, those with these indices, or a bool `[B]`.

        An index that is no row raises `ValueError` on the CPU, and on a GPU is ignored.
        """
        followed = self._followed()
        if rows is None:
            self._positions.zero_()
        else:
            if (chosen := self._rows("rows", rows, _ROWS)).dtype == torch.bool:
                check_shape("rows", chosen, "B", self._positions.shape)
            else:
                every = torch.arange(len(self._positions), device=chosen.device)
                chosen = (every[:, None] == chosen).any(1)
            self._positions.masked_fill_(chosen, 0)
        self._follow(followed, empty=rows is None)
        if self._drafts:
            scored = Drafts(*self._use_drafts()).scored
            if rows is None:
                scored.fill_(-1)
            else:
                scored.masked_fill_(chosen[:, None], -1)
        elif not self._eager():
            self._skips_drafts = True
        # A CUDA graph may replay this at any time, without the host knowing.
        self._least = min(self._least, 0) if self._eager() else -math.inf

    def reorder(self, indices: Sequence[int] | Tensor) -> None:
        """Make each row i a copy of the present row `indices[i]`, as beam search does."""
        chosen = self._rows("indices", indices, OFFSETS)
        check_shape("indices", chosen, "B", self._positions.shape)
        by_row = [self._keys, self._values, self._positions]
        if self._drafts:
            drafts = Drafts(*self._use_drafts())
            by_row += drafts.k, drafts.v, drafts.parents, drafts.scored
        elif not self._eager():
            self._skips_drafts = True
        followed = self._followed()
        for x in by_row:
            x.copy_(x.index_select(0, chosen))
        self._follow(followed, empty=False)

    def _lengthened(self, max_len: int) -> "EvaCache":
        """A copy with a larger `max_len` and no drafts. No row may have entered its last window."""
        heads, key, value = self._sizes[:3]
        new = EvaCache(
            *(len(self._positions), heads, key),
            window_size=self._window_size,
            chunk_size=self._chunk,
            max_len=max_len,
            dtype=self._keys.dtype,
            device=self._keys.device,
            value_dim=value,
        )
        rows = self._keys.shape[2] - 1
        new._keys[:, :, :rows] = self._keys[:, :, :rows]
        new._values[:, :, :rows] = self._values[:, :, :rows]
        new._positions.copy_(self._positions)
        return new

    def _holds(self, nodes: int) -> bool:
        return len(self._drafts) > 0 and nodes <= self._drafts[0].shape[2]

    def _use_drafts(self) -> list[Tensor]:
        if not torch.compiler.is_dynamo_compiling():
            scored = self._drafts[-1]
            # A compiled function allocates in its caller's mode.
            if scored.is_inference() and not is_held(scored) and self._eager():
                self._drafts = list(map(_updatable, self._drafts))
                self._mark_static()
            hold_if_recorded(self._drafts[-1])
        return self._drafts

    def _eager(self) -> bool:
        """Whether the present call runs now, and only once."""
        return is_plain(()) and not capturing(self._keys)

    def _followed(self) -> bool:
        """Whether only this object's eager calls have ever changed the positions.

        Any other change may have been captured, and a replay would repeat it unseen. It shows in
        the tensor's version, so a compiled function needs no side effect to report it.
        """
        if not self._eager() or self._version is None:
            return False
        if self._version != self._positions._version:
            self._version = None
        return self._version is not None

    def _follow(self, followed: bool, *, empty: bool) -> None:
        """Call it after a change, with what `_followed` gave before."""
        if followed:
            self._version, self._empty = self._positions._version, empty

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
        return self._moved(name, rows)

    def _moved(self, name: str, indices: Tensor) -> Tensor:
        if indices.is_cpu and self._keys.is_cuda:
            if capturing(self._keys):
                raise ValueError(f"{name} must be on the GPU to capture a CUDA graph, got the CPU")
            # The clone lets the caller edit pinned indices while the copy is still queued.
            return indices.clone().to(self._keys.device, non_blocking=True)
        return indices.to(self._keys.device)
