"""Replacing attributes of someone else's modules and objects, with an undo."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

Change = tuple[Any, str, Any]
Method = Callable[..., Any]
_Self = TypeVar("_Self", bound="Patch")

_ABSENT = object()

# For each attribute, what it first was and then each live patch with its value, oldest first.
_layers: dict[tuple[int, str], list[tuple["Patch | None", Any]]] = {}

_wrappers: weakref.WeakSet[Method] = weakref.WeakSet()


def wrapped(method: Method, wrap: Callable[[Method], Method]) -> Method:
    """`method` inside `wrap`, once however often it is patched."""
    if method not in _wrappers:
        method = functools.wraps(method)(wrap(method))
        _wrappers.add(method)
    return method


class Patch:
    """Changes that are in force until `undo()`, or the end of a `with` block."""

    def __init__(self, changes: Iterable[Change]) -> None:
        """Set each `(owner, name, value)`: all of them, or none if one fails."""
        self._changed: list[tuple[Any, str]] = []
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.undo)
            for owner, name, value in changes:
                before = vars(owner).get(name, _ABSENT)
                setattr(owner, name, value)
                _layers.setdefault((id(owner), name), [(None, before)]).append((self, value))
                self._changed.append((owner, name))
            on_failure.pop_all()

    def undo(self) -> None:
        """Take the changes back. Other patches stay in force, and a second call does nothing."""
        while self._changed:
            owner, name = self._changed.pop()
            layers = _layers[id(owner), name]
            del layers[[patch for patch, _ in layers].index(self)]
            if len(layers) == 1:
                del _layers[id(owner), name]
            if (value := layers[-1][1]) is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, value)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()
