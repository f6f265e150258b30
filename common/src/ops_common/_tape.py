"""Repeating a whole operator without running its Python.

Most of that only works out shapes and views, which follow from the arguments' layouts. So the
second call with the same layouts is taped: its allocations, its PyTorch ops and its recorded
launches. Later calls play the tape. An operator that reads a value, or does anything that a tape
cannot see, is simply run each time.
"""

import contextvars
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ops_common._configs import overridden
from ops_common._context import working_on

_MOST = 256
# Their answers follow from the key of a tape. `__get__` reads an attribute, such as the shape.
_LAYOUT_QUERIES = {"__get__", "__len__", "data_ptr", "dim", "get_device", "numel", "stride"}

# It takes the list of tensors so far, in which each has its slot.
_Step = Callable[[list[Any]], Any]


class _Place(NamedTuple):
    """Where a tensor starts: this many bytes into an argument, or into one that was allocated."""

    root: int
    offset: int


class _Entry(NamedTuple):
    step: _Step
    reads: Sequence[int]
    views: Sequence[int] = ()
    """The slots that it fills, if making those views is all that it does."""


def _tensors(x: Any) -> Iterator[Tensor]:
    if isinstance(x, Tensor):
        yield x
    elif isinstance(x, (list, tuple)):
        for item in x:
            yield from _tensors(item)


class _Tape(NamedTuple):
    steps: list[_Step]
    spare: list[None]
    results: list[int]

    def play(self, values: list[Any]) -> list[Tensor]:
        values += self.spare
        for step in self.steps:
            step(values)
        return [values[slot] for slot in self.results]


class _Recorder(TorchFunctionMode):
    def __init__(self, arguments: list[Tensor]) -> None:
        super().__init__()
        self._values: list[Tensor] = []
        self._roots: list[int] = []
        self._slots: dict[int, int] = {}
        self._entries: list[_Entry] = []
        self._arguments, self.broken = len(arguments), False
        for x in arguments:
            self._enter(x)

    def _enter(self, x: Tensor, root: int | None = None) -> int:
        slot = self._slots[id(x)] = len(self._values)
        self._values.append(x)
        self._roots.append(slot if root is None else root)
        return slot

    def _knows(self, tensors: Sequence[Tensor]) -> bool:
        self.broken |= any(id(x) not in self._slots for x in tensors)
        return not self.broken

    def _reader(self, x: Any) -> _Step:
        if isinstance(x, Tensor):
            slot = self._slots[id(x)]
            return lambda values: values[slot]
        if not any(True for _ in _tensors(x)):
            return lambda values: x
        kind, readers = type(x), [self._reader(item) for item in x]
        return lambda values: kind([read(values) for read in readers])

    def _caller(self, function: Any, args: Sequence[Any], named: dict[str, Any]) -> _Step:
        given, rest = list(_tensors([args, *named.values()])), args[1:]
        if len(given) == 1 and args and given[0] is args[0]:
            slot = self._slots[id(args[0])]
            return lambda values: function(values[slot], *rest, **named)
        read, readers = self._reader(args), {name: self._reader(x) for name, x in named.items()}
        return lambda values: function(*read(values), **{n: f(values) for n, f in readers.items()})

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if isinstance(result, Tensor) or function.__name__ not in _LAYOUT_QUERIES:
            self._note(function, args, kwargs or {}, result)
        return result

    def _note(self, function: Any, args: Sequence[Any], named: dict[str, Any], result: Any) -> None:
        given, made = list(_tensors([args, *named.values()])), list(_tensors(result))
        self.broken |= bool(given) and result is not None and not made
        if not self._knows(given) or not (given or made):
            return
        call, reads = self._caller(function, args, named), [self._slots[id(x)] for x in given]
        if all(id(x) in self._slots for x in made):
            self._entries.append(_Entry(call, reads))
            return
        viewing = bool(given) and made[0].untyped_storage() is given[0].untyped_storage()
        slots = [self._enter(x, self._roots[reads[0]] if viewing else None) for x in made]
        where = slots[0] if isinstance(result, Tensor) else slice(slots[0], slots[-1] + 1)

        def step(values: list[Any]) -> None:
            values[where] = call(values)

        self._entries.append(_Entry(step, reads, slots if viewing else ()))

    def launched(
        self, repeat: Callable[[list[int]], None], sources: list[Tensor], addresses: list[int]
    ) -> None:
        """`repeat(addresses)` has just run. Each address lies within its tensor in `sources`."""
        if not self._knows(sources):
            return
        places: list[_Place | None] = []
        for x, address in zip(sources, addresses, strict=True):
            root = self._roots[self._slots[id(x)]]
            offset = address - self._values[root].data_ptr()
            places.append(_Place(root, offset) if x.numel() else None)
        # Launches know tensors by their addresses, so any that meet here must meet in every call.
        self.broken |= len(set(places)) > len(set(addresses))

        def step(values: list[Any]) -> None:
            repeat([0 if x is None else values[x[0]].data_ptr() + x[1] for x in places])

        self._entries.append(_Entry(step, ()))

    def finish(self, results: list[Tensor]) -> _Tape | None:
        """The tape, without the views that only launches used."""
        if not self._knows(results):
            return None
        slots = [self._slots[id(x)] for x in results]
        steps, wanted = [], set(slots)
        for entry in reversed(self._entries):
            if not entry.views or wanted.intersection(entry.views):
                steps.append(entry.step)
                wanted.update(entry.reads)
        return _Tape(steps[::-1], [None] * (len(self._values) - self._arguments), slots)


recorder: contextvars.ContextVar[_Recorder | None] = contextvars.ContextVar("tape", default=None)


def no_tape() -> None:
    """Call before work that a tape would miss, or whose tensors it should not keep alive."""
    if (current := recorder.get()) is not None:
        current.broken = True


def _fresh(x: Any) -> Any:
    """A recorder tells tensors apart by identity, and a caller may give one twice."""
    if isinstance(x, list):
        return list(map(_fresh, x))
    return x.detach() if isinstance(x, Tensor) else x


def _record(run: Callable[..., list[Tensor]], args: Sequence[Any]) -> tuple[Any, _Tape | None]:
    args = _fresh(list(args))
    token = recorder.set(current := _Recorder(list(_tensors(args))))
    try:
        with current:
            results = run(*args)
    finally:
        recorder.reset(token)
    return results, current.finish(results)


def coincidences(addresses: list[int]) -> Hashable:
    """Which addresses are the same or not aligned. Those that differ in this share no recording."""
    if len(set(addresses)) == len(addresses) and math.gcd(16, *addresses) == 16:
        return None
    return *map(addresses.index, addresses), *[address & 15 for address in addresses]


_SEEN = object()
tapes: dict[Hashable, Any] = {}
"""For each kind of call: `_SEEN` after one, and then its tape, or None if it can have none."""


def taped(run: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
    """An operator's implementation. What it does must follow from its arguments' layouts."""

    def call(*args: Any) -> list[Tensor]:
        if overridden():
            return run(*args)
        tensors, parts = [], [run, torch.backends.cuda.matmul.fp32_precision]
        for x in args:
            if isinstance(x, list):
                tensors += x
                parts.append(len(x))
            elif isinstance(x, Tensor):
                tensors.append(x)
                parts.append(Tensor)
            else:
                parts.append(x)
        parts += [(x.shape, x.stride(), x.dtype, x.get_device()) for x in tensors]
        key = *parts, coincidences([x.data_ptr() for x in tensors])
        tape = tapes.get(key, False)
        if isinstance(tape, _Tape):
            with working_on(tensors[0]):
                return tape.play(tensors)
        if tape is _SEEN:
            results, tapes[key] = _record(run, args)
            return results
        if tape is False:
            if len(tapes) >= _MOST:
                tapes.clear()
            tapes[key] = _SEEN
        return run(*args)

    return call
