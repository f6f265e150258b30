"""Symbolic numbers: a length, a stride or a scale, while a plan is traced.

A `Symbol` has its value in the traced call, and the name of the variable that holds it in later
calls. Arithmetic adds an assignment to the plan. A comparison gives a real bool and adds a *guard*,
the condition under which the rest of the trace is valid. `int` and `float` guard on the value
itself, which suits a head size but would make a trace for every length.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Step(NamedTuple):
    code: str
    is_guard: bool


class Arithmetic:
    """A trace's assignments and guards, in order. None of them has a side effect."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._symbols: dict[str, Symbol] = {}
        self._guards: set[str] = set()

    def assign(self, expression: str, value: Any) -> "Symbol":
        if expression not in self._symbols:
            symbol = self._symbols[expression] = Symbol(self, f"n{len(self.steps)}", value)
            self.steps.append(Step(f"{symbol.name} = {expression}", False))
        return self._symbols[expression]

    def unpack(self, expression: str, values: tuple[int, ...]) -> tuple["Symbol", ...]:
        """For sizes or strides, which are never negative."""
        symbols = [Symbol(self, f"n{len(self.steps)}_{i}", x, 0) for i, x in enumerate(values)]
        self.steps.append(Step(f"[{', '.join(x.name for x in symbols)}] = {expression}", False))
        return tuple(symbols)

    def guard(self, condition: str, holds: bool) -> bool:
        if condition not in self._guards:
            self._guards.add(condition)
            self.steps.append(Step(condition if holds else f"not {condition}", True))
        return holds


def value_of(x: Any) -> Any:
    """The value in the traced call. It adds no guard."""
    return x.value if isinstance(x, Symbol) else x


def code_of(x: Any) -> str:
    return x.name if isinstance(x, Symbol) else repr(x)


def folded(x: Any) -> Any:
    """A plain number for a symbol that a guard has fixed."""
    return x.value if isinstance(x, Symbol) and x.fixed else x


def _facts(x: Any) -> tuple[float, int]:
    """A lower bound and a divisor."""
    if isinstance(x, Symbol):
        return x.least, x.divisor
    return x, x if isinstance(x, int) else 1


def _combine(template: str, function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    a, b = folded(a), folded(b)
    value = function(value_of(a), value_of(b))
    if not isinstance(a, Symbol) and not isinstance(b, Symbol):
        return value
    symbol, other = (a, b) if isinstance(a, Symbol) else (b, a)
    if isinstance(other, int):
        if (function, other) in ((operator.add, 0), (operator.mul, 1)):
            return symbol
        if (function, other) == (operator.mul, 0):
            return 0
    (a_least, a_divisor), (b_least, b_divisor) = _facts(a), _facts(b)
    if function is operator.mod and other is b and isinstance(b, int) and a_divisor % b == 0:
        return 0
    if function is operator.lt and other is b and not isinstance(b, Symbol) and a_least >= b:
        return False

    expression = template.format(code_of(a), code_of(b))
    if isinstance(value, bool):
        return symbol.arithmetic.guard(expression, value)
    result = symbol.arithmetic.assign(expression, value)
    if function is operator.add:
        result.least, result.divisor = a_least + b_least, math.gcd(a_divisor, b_divisor)
    elif function in (operator.mul, operator.floordiv) and min(a_least, b_least) >= 0:
        result.least = 0
    if function is operator.mul and isinstance(value, int):
        result.divisor = a_divisor * b_divisor
    return result


def _both_ways(template: str, function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return (
        lambda self, other: _combine(template, function, self, other),
        lambda self, other: _combine(template, function, other, self),
    )


class Symbol:
    """It is no subclass of `int`, so that nothing can read its value without a guard."""

    def __init__(
        self, arithmetic: Arithmetic, name: str, value: Any, least: float = -math.inf
    ) -> None:
        self.arithmetic, self.name, self.value = arithmetic, name, value
        self.fixed = False
        # What holds of it in every call. Most questions that Triton asks of a stride then need no
        # guard.
        self.least, self.divisor = least, 1

    __add__, __radd__ = _both_ways("{} + {}", operator.add)
    __sub__, __rsub__ = _both_ways("{} - {}", operator.sub)
    __mul__, __rmul__ = _both_ways("{} * {}", operator.mul)
    __floordiv__, __rfloordiv__ = _both_ways("{} // {}", operator.floordiv)
    __mod__, __rmod__ = _both_ways("{} % {}", operator.mod)
    __lt__, __gt__ = _both_ways("{} < {}", operator.lt)
    __le__, __ge__ = _both_ways("{} <= {}", operator.le)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, (Symbol, int, float)):
            return NotImplemented
        if code_of(other) == self.name:
            return True
        equal = _combine("{} == {}", operator.eq, self, other)
        if equal and isinstance(folded(other), Symbol) and not self.fixed:
            self.name = code_of(other)  # the two can now share their arithmetic
        elif equal:
            for x in self, other:
                if isinstance(x, Symbol):
                    x.name, x.fixed = repr(x.value), True
        return equal

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        self.__eq__(self.value)
        return self.value

    def __float__(self) -> float:
        return float(self.__index__())

    def __pow__(self, exponent: float) -> float:
        return int(self) ** exponent

    def __repr__(self) -> str:
        return repr(self.value)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, named: Any = None) -> Any:
        """`torch.sym_min` and `torch.sym_max` need no guard, unlike Python's `min` and `max`."""
        if function is torch.sym_min:
            return _combine("{0} if {0} < {1} else {1}", min, *args)
        if function is torch.sym_max:
            return _combine("{0} if {0} > {1} else {1}", max, *args)
        return NotImplemented
