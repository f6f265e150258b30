"""Context parallelism's collectives, and checking that all ranks make the same call.

Operators take a group by its name, which `torch.compile` can pass. The empty name is no group.
"""

import contextlib
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from ops_common._runtime.checks import check_length

Group: TypeAlias = dist.ProcessGroup

_RULE = "every rank of cp_group must make the same call, on a shard of the same length"


class Shard(NamedTuple):
    group: str
    rank: int
    ranks: int


WHOLE = Shard("", 0, 1)


class _Disagreement(ValueError):
    """Every rank raises this together."""

    told = True


def own_shard(cp_group: Any, length: int) -> Shard:
    if cp_group is None:
        return WHOLE
    if not isinstance(cp_group, Group):
        raise TypeError(
            "cp_group must be a torch.distributed process group that this rank is in, or None, "
            f"got {type(cp_group).__name__}"
        )
    check_length("the shards of cp_group together", length * cp_group.size())
    return Shard(cp_group.group_name, cp_group.rank(), cp_group.size())


def find_group(name: Any) -> Group:
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[attr-defined]


def all_gather(group: Group, x: Tensor, out: Tensor | None = None) -> Tensor:
    """Every rank's `x`, stacked."""
    out = x.new_empty(group.size(), *x.shape) if out is None else out
    # Torch 2.13 renames this collective and the next, and warns of the old names.
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    gather(out.view(-1), x.contiguous().view(-1), group=group)
    return out


def reduce_scatter(group: Group, x: Tensor, out: Tensor) -> None:
    """`out` gets the sum over ranks of `x[rank]`. Both are contiguous."""
    scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    scatter(out.view(-1), x.view(-1), group=group)


def _serves(group: Group, device_type: str) -> bool:
    return f"{device_type}:" in dist.get_backend_config(group)


def _difference(calls: list[Any]) -> str:
    for rank, call in enumerate(calls):
        if "error" in call:
            return f"rank {rank} raised {call['error']}"
    return next(
        f"{name} is {calls[0].get(name)} on rank 0 and {call.get(name)} on rank {rank}"
        for rank, call in enumerate(calls)
        for name in calls[0] | call
        if call.get(name) != calls[0].get(name)
    )


def _compare(group: Group, call: Mapping[str, str]) -> None:
    """Its message has one size whatever the call, so it cannot hang on a mismatch."""
    on_host = _serves(group, "cpu")
    digest = torch.full([1], zlib.crc32(repr(call).encode()), device="cpu" if on_host else "cuda")
    digests = all_gather(group, digest)
    if not on_host:
        hint = "a 'cpu:gloo,cuda:nccl' group says what differs"
        torch._assert_async((digests == digest).all(), f"{_RULE}; {hint}")
    elif digests.tolist() != [digest.tolist()] * group.size():
        calls: list[Any] = [None] * group.size()
        dist.all_gather_object(calls, call, group)
        raise _Disagreement(f"{_RULE}, but {_difference(calls)}")


def describe(arguments: Mapping[str, Any]) -> str:
    """Flags and tensors' types, as text that an operator can take and `described` reads."""
    pairs = arguments.items()
    return ";".join([f"{name}={x.dtype if isinstance(x, Tensor) else x}" for name, x in pairs])


def described(text: str) -> dict[str, str]:
    return dict(pair.split("=") for pair in text.split(";"))


def agree(group: Group, device: torch.device, **arguments: Any) -> None:
    """Raise on every rank unless all give these settings, and tensors of these shapes and types.

    It must be a call's first collective. A group with no CPU backend trips a device assertion.
    """
    if not _serves(group, device.type):
        backends = dist.get_backend_config(group)
        raise ValueError(f"cp_group must have a backend for {device.type} tensors, got {backends}")
    _compare(
        group,
        {
            name: f"{list(x.shape)} of {x.dtype}" if isinstance(x, Tensor) else str(x)
            for name, x in (arguments | {"the device": device.type}).items()
        },
    )


def agree_on_cu_seqlens(group: Group, cu_seqlens: Tensor) -> None:
    rule = "cu_seqlens must be global, and so the same on every rank of cp_group"
    everyones = all_gather(group, cu_seqlens)
    same = (everyones == cu_seqlens).all()
    if not same.is_cpu:
        torch._assert_async(same, rule)
    elif not same:
        raise _Disagreement(f"{rule}, got {everyones}")


def _tell(group: Group, error: Any) -> None:
    if not hasattr(error, "told"):
        error.told = True
        with contextlib.suppress(_Disagreement):
            _compare(group, {"error": repr(error)})


@contextlib.contextmanager
def failing_together(cp_group: Any) -> Iterator[None]:
    """Tell the other ranks of a bad argument on this one. They would wait for it in `agree`."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if isinstance(cp_group, Group):
            torch.compiler.disable(_tell)(cp_group, error)
        raise
