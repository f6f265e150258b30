"""One traced call, as lines of Python: first its arithmetic and guards, and then its effects.

All guards come before the first allocation, so a call that fails one has changed nothing.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import Any, ParamSpec

from ops_common._runtime.plans.symbols import Arithmetic, Symbol

_Arguments = ParamSpec("_Arguments")


class Trace:
    def __init__(self, namespace: dict[str, Any]) -> None:
        """`namespace` is the plan's globals. What a trace puts there lives as long as the plan."""
        self.arithmetic, self._namespace = Arithmetic(), namespace
        self.effects: list[Any] = []
        """Lines of Python, and the `Launch`es whose kernels are yet to be compiled."""
        self._variables: dict[str, str] = {}

    def constant(self, x: Any) -> str:
        """The name of a global that holds `x`."""
        name = f"c{id(x):x}"
        self._namespace[name] = x
        return name

    def variable(self, expression: str) -> str:
        """The name of a local that holds `expression`, which is evaluated at its first use."""
        if expression not in self._variables:
            name = self._variables[expression] = f"v{len(self._variables)}"
            self.effects.append(f"{name} = {expression}")
        return self._variables[expression]

    def code(self, x: Any) -> str:
        """An expression for `x` in later calls, with real tensors and numbers."""
        if isinstance(x, Symbol):
            return x.name
        if x is None or type(x) in (bool, int):
            return repr(x)
        if isinstance(x, (list, tuple)) and (_varies(x) or isinstance(x, tuple)):
            items = "".join(f"{self.code(item)}, " for item in x)
            if hasattr(x, "_fields"):
                return f"{self.constant(type(x))}({items})"
            return f"[{items}]" if isinstance(x, list) else f"({items})"
        return x.code if isinstance(x, Spelled) else self.constant(x)

    def call(self, function: Callable[..., Any], /, *args: Any, **named: Any) -> str:
        parts = [*map(self.code, args), *(f"{name}={self.code(x)}" for name, x in named.items())]
        return f"{self.constant(function)}({', '.join(parts)})"


class Spelled:
    """A value that exists only when the plan runs, and the expression for it."""

    def __init__(self, code: str) -> None:
        self._code = code

    @property
    def code(self) -> str:
        return self._code


def _varies(x: Any) -> bool:
    if isinstance(x, (list, tuple)):
        return any(map(_varies, x))
    return isinstance(x, (Symbol, Spelled))


current: contextvars.ContextVar[Trace | None] = contextvars.ContextVar("trace", default=None)


def opaque(function: Callable[_Arguments, None]) -> Callable[_Arguments, None]:
    """A function that plans do not trace, but call each time with real tensors and numbers.

    It may use all of PyTorch, and leaves its results in its arguments.
    """

    @functools.wraps(function)
    def call(*args: _Arguments.args, **named: _Arguments.kwargs) -> None:
        if (trace := current.get()) is None:
            function(*args, **named)
        else:
            trace.effects.append(trace.call(function, *args, **named))

    return call
