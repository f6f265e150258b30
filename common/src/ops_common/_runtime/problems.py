"""Problems: an op's checked arguments as a named tuple, which is how its operator takes them."""

from collections.abc import Iterable
from typing import Any, get_type_hints

from torch import Tensor

from ops_common._runtime.plans import is_tensor

_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    bool: "bool",
    float: "float",
    int: "SymInt",
    int | None: "SymInt?",
    str: "str",
}


def schema(problem: type) -> str:
    """A problem's fields, as the parameters of a `torch.library` operator."""
    return ", ".join(f"{_TYPES[kind]} {name}" for name, kind in get_type_hints(problem).items())


def tensor_names(problem: type) -> tuple[str, ...]:
    """The fields that hold a tensor, or may."""
    hints = get_type_hints(problem)
    return tuple(name for name, kind in hints.items() if _TYPES[kind].startswith("Tensor"))


def float_tensors(p: Any) -> dict[str, Tensor]:
    """By name, the tensors of a problem that get a gradient."""
    fields = zip(p._fields, p, strict=True)
    return {name: x for name, x in fields if is_tensor(x) and x.dtype.is_floating_point}


def take(record: Any, args: Iterable[Any]) -> Any:
    """A named tuple of the class `record`, from the next of an iterator's arguments."""
    return record(*[x for _, x in zip(record._fields, args, strict=False)])


def save_problem(ctx: Any, p: Any, *others: Tensor) -> None:
    """Keep a problem and some other tensors for the backward."""
    tensors = {name: x for name, x in zip(p._fields, p, strict=True) if isinstance(x, Tensor)}
    ctx.save_for_backward(*tensors.values(), *others)
    ctx.problem, ctx.saved_names = p._replace(**dict.fromkeys(tensors)), tuple(tensors)


def saved_problem(ctx: Any) -> tuple[Any, list[Tensor]]:
    """What `save_problem` was given."""
    tensors = iter(ctx.saved_tensors)
    return ctx.problem._replace(**dict(zip(ctx.saved_names, tensors, strict=False))), list(tensors)


def gradients_of(p: Any, names: Iterable[str], grads: Iterable[Tensor]) -> Any:
    """A record like `p` with the gradients of these fields, and None in the others."""
    named = dict(zip(names, grads, strict=True))
    return p._make(map(named.get, p._fields))
