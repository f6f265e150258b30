"""Running an op on the local shards of DTensors that are sharded by batch or by heads.

A tensor's axes are named by letters: `b` is the batch, `h` the heads or channels, and others must
stay whole. Neither kind of sharding needs communication, except to sum the parameters' gradients.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

Results = tuple[Tensor, Tensor | None]


def any_dtensor(tensors: Iterable[Any]) -> bool:
    """It does not import `torch.distributed.tensor`, which is slow."""
    return any(isinstance(x, Tensor) and hasattr(x, "device_mesh") for x in tensors)


def _sharded_axes(name: str, x: Any, axes: str) -> list[str | None]:
    """For each dimension of the mesh, the axis that it shards, if any."""
    from torch.distributed.tensor import Replicate, Shard

    letters: list[str | None] = []
    for placement in x.placements:
        # Comparing, and not indexing, works when `torch.compile` makes the axis symbolic.
        found = [y for i, y in enumerate(axes) if type(placement) is Shard and i == placement.dim]
        letters.append(found[0] if found else None)
        if letters[-1] not in ("b", "h") and type(placement) is not Replicate:
            raise ValueError(
                f"{name} must be replicated, or sharded by batch or heads, got {x.placements}"
            )
    return letters


def _placements(letters: list[str | None], axes: str, otherwise: Any) -> list[Any]:
    from torch.distributed.tensor import Replicate, Shard

    return [
        Replicate() if x is None else Shard(axes.index(x)) if x in axes else otherwise
        for x in letters
    ]


def _ranks(mesh: Any, letters: list[str | None], axis: str) -> Any:
    return math.prod([mesh.size(i) for i, letter in enumerate(letters) if letter == axis])


def _check(tensors: Mapping[str, Any], axes: Mapping[str, str], leader: str) -> list[str | None]:
    first = tensors[leader]
    if not any_dtensor([first]):
        raise ValueError(f"{leader} must be a DTensor if any argument is, got a plain tensor")
    letters, mesh = _sharded_axes(leader, first, axes[leader]), first.device_mesh
    for name, x in tensors.items():
        if "b" in letters and name in ("cu_seqlens", "state_indices"):
            raise ValueError(
                f"{leader} must not be sharded by batch with {name}, got {first.placements}"
            )
        if "h" in axes[name]:
            own, heads = x.shape[axes[name].index("h")], first.shape[axes[leader].index("h")]
            ranks = _ranks(mesh, letters, "h")
            # Axes of two sizes, as of grouped heads or KDA's bias, line up only in even shards.
            if own != heads and (own % ranks or heads % ranks):
                raise ValueError(
                    f"{name}'s heads must divide evenly among {ranks} ranks, "
                    f"got {own if own % ranks else heads}"
                )
        pool = axes[name].startswith("s")
        if not any_dtensor([x]) and not pool:
            continue
        # A replicated tensor is sliced as needed. A pool cannot be, since it is updated in place.
        wanted = [y if y and y in axes[name] else None for y in letters]
        given = _sharded_axes(name, x, axes[name]) if any_dtensor([x]) else None
        fits = given is not None and x.device_mesh == mesh
        if not fits or any(
            a != b and (pool or a) for a, b in zip(given or (), wanted, strict=True)
        ):
            how = f"sharded like {leader}'s {first.placements}" if any(wanted) else "replicated"
            raise ValueError(
                f"{name} must be a DTensor that is {how} on "
                f"the same mesh, got {x.placements if given else 'a plain tensor'}"
            )
    return letters


def on_local_shards(
    run: Callable[[dict[str, Tensor]], Results],
    tensors: Mapping[str, Any],
    axes: Mapping[str, str],
    leader: str,
) -> Results:
    """The output and the final state of `run(local tensors)`, as DTensors.

    The `tensors`' shapes have been checked, and a plain one counts as replicated. The output is
    sharded like the `leader`. A pool's axes start with `s`, and it is returned as the final state.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate

    tensors = {name: x for name, x in tensors.items() if x is not None}
    letters, first = _check(tensors, axes, leader), tensors[leader]
    mesh, local = first.device_mesh, {}
    for name, x in tensors.items():
        if not any_dtensor([x]):
            if not x.is_floating_point():
                continue
            x = DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim, run_check=False)
        if not axes[name].startswith("s"):
            x = x.redistribute(mesh, _placements(letters, axes[name], Replicate()))
        local[name] = x.to_local(grad_placements=_placements(letters, axes[name], Partial()))

    def distributed(x: Tensor, own: str) -> Tensor:
        sizes = [
            first.shape[axes[leader].index(y)] if y in letters else n
            for y, n in zip(own, x.shape, strict=True)
        ]
        whole: dict[str, Any] = {}
        if any(n % _ranks(mesh, letters, y) for y, n in zip(own, sizes, strict=True)):
            # `from_local` assumes even shards unless it is given these.
            whole = {
                "shape": torch.Size(sizes),
                "stride": torch.empty(sizes, device="meta").stride(),
            }
        return DTensor.from_local(
            x, mesh, _placements(letters, own, None), run_check=False, **whole
        )

    out, state = run(local)
    if axes["initial_state"].startswith("s"):
        return distributed(out, axes[leader]), tensors["initial_state"]
    final_state = None if state is None else distributed(state, axes["initial_state"])
    return distributed(out, axes[leader]), final_state
