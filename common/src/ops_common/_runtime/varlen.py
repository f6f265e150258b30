"""Packed sequences: checking `cu_seqlens` without making the host wait for a GPU."""

from typing import Any

import torch
from torch import Tensor

from ops_common._runtime.checks import OFFSETS, check_shape, check_type
from ops_common._runtime.custom_op import define
from ops_common._runtime.distributed import WHOLE, Shard, failing_together, find_group


def sequence_count(rows: Tensor, cu_seqlens: Tensor | None) -> int:
    """For `rows [B, T, …]`, plain or packed."""
    return rows.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1


def sequence_lengths(rows: Tensor, cu_seqlens: Tensor | None) -> Any:
    """For `rows [B, T, …]`: one number for a plain batch, and otherwise `[N]`."""
    return rows.shape[1] if cu_seqlens is None else cu_seqlens.diff()


def check_cu_seqlens(cu_seqlens: Any, batch: int, device: torch.device) -> None:
    """Everything but the values."""
    check_type("cu_seqlens", cu_seqlens, OFFSETS)
    check_shape("cu_seqlens", cu_seqlens, "N + 1", [None])
    if cu_seqlens.shape[0] == 0:
        raise ValueError("cu_seqlens must hold at least the offset 0, got an empty tensor")
    if cu_seqlens.device != device and not cu_seqlens.is_cpu:
        raise ValueError(f"cu_seqlens must be on {device} or the CPU, got {cu_seqlens.device}")
    if batch != 1:
        raise ValueError(f"cu_seqlens needs a batch of 1 with the sequences joined, got {batch}")


def checked_cu_seqlens(
    cu_seqlens: Tensor, length: int, device: torch.device, ranks: int = 1
) -> Tensor:
    """`cu_seqlens` on `device`. Call it inside an operator, where the values are real.

    `length` is that of all `ranks` together. Bad offsets on a GPU are only reported later, so
    whatever uses them must stay in bounds anyway.
    """
    rule = f"cu_seqlens must start at 0, never decrease and end within the length {length}"
    shard = length // ranks if ranks > 1 and length else -1
    # One rank's own offsets look like this, and would blank all later ranks.
    local = f"cu_seqlens must be global with cp_group, and so end past the first shard's {shard}"
    if not cu_seqlens.is_cpu:
        valid = (cu_seqlens[0] == 0) & (cu_seqlens[-1] <= length)
        torch._assert_async(valid & (cu_seqlens[1:] >= cu_seqlens[:-1]).all(), rule)
        if ranks > 1:
            torch._assert_async(cu_seqlens[-1] > shard, local)
        return cu_seqlens.contiguous()
    offsets = cu_seqlens.tolist()
    if offsets[0] != 0 or offsets[-1] > length or offsets != sorted(offsets):
        raise ValueError(f"{rule}, got {cu_seqlens}")
    if offsets[-1] <= shard:
        raise ValueError(f"{local} tokens, got {cu_seqlens}")
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise ValueError(f"cu_seqlens must be on {device} to capture a CUDA graph, got the CPU")
    # The clone lets the caller edit pinned offsets while the copy is still queued.
    return cu_seqlens.clone(memory_format=torch.contiguous_format).to(device, non_blocking=True)


def for_kernels(cu_seqlens: Tensor | None, length: int, device: torch.device) -> Tensor | None:
    """`cu_seqlens` on `device`, for a kernel that checks them. Those on the CPU are checked now."""
    if cu_seqlens is None or not cu_seqlens.is_cpu:
        return cu_seqlens
    return checked_cu_seqlens(cu_seqlens, length, device)


def host_checked(cu_seqlens: Tensor | None, rows: Tensor, backend: str) -> Tensor | None:
    """`cu_seqlens` for `rows [B, T, …]`, checked unless a Triton kernel will do that on the GPU."""
    if cu_seqlens is None or (backend == "triton" and not cu_seqlens.is_cpu):
        return cu_seqlens
    return checked_cu_seqlens(cu_seqlens, rows.shape[1], rows.device).clamp(0, rows.shape[1])


def _allocate_offsets(cu_seqlens: Tensor, rows: Tensor, *shard: Any) -> list[Tensor]:
    return [rows.new_empty(cu_seqlens.shape, dtype=torch.int32)]


def _copy_offsets(
    cu_seqlens: Tensor, rows: Tensor, group: str, rank: int, ranks: int
) -> list[Tensor]:
    (offsets,), length = _allocate_offsets(cu_seqlens, rows), rows.shape[1] * ranks
    # A compiled call runs this after it has left the op's own `failing_together`.
    with failing_together(find_group(group) if group else None):
        offsets.copy_(checked_cu_seqlens(cu_seqlens, length, rows.device, ranks).clamp(0, length))
    if rank:
        offsets -= rank * rows.shape[1]
    return [offsets]


_offsets = define(
    "offsets",
    "Tensor cu_seqlens, Tensor rows, str group, int rank, int ranks",
    _copy_offsets,
    _allocate_offsets,
)


def own_cu_seqlens(cu_seqlens: Any, rows: Tensor, shard: Shard = WHOLE) -> Tensor | None:
    """A checked int32 copy of `cu_seqlens` for `rows [B, T, …]`, which the caller cannot edit.

    Its values are within the row even while a failed check is yet to be reported.
    They count from the start of the `shard`.
    """
    if cu_seqlens is None:
        return None
    check_cu_seqlens(cu_seqlens, rows.shape[0], rows.device)
    return _offsets(cu_seqlens, rows.detach(), *shard)[0]
