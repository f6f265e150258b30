"""Repeating a sequence of launches without working it out again.

Choosing settings, describing operands and Triton's dispatch take most of a short call's time, and
every layer of a model gets the same answers. So a sequence is recorded under its tensors' shapes,
strides and types, and repeated with other addresses. No tensor and no value is kept.
A new sequence's kernels are compiled side by side.
"""

import collections
import contextlib
import contextvars
import functools
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.runtime import driver
from triton.runtime.cache import triton_key

from ops_common._binding import Binding
from ops_common._configs import overridden
from ops_common._device import interpreting
from ops_common._memo import layouts
from ops_common._tape import coincidences, no_tape, recorder


class _Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    named: dict[str, Any]

    def build(self) -> Any:
        """The kernel, compiled and loaded. Compiling for an absent card gives None."""
        compiled = self.kernel.run(*self.args, grid=self.grid, warmup=True, **self.named)
        return compiled if compiled is not None and compiled.run else None

    @property
    def variant(self) -> Hashable:
        """Launches that differ in this are different kernels."""
        constants = (value for name, value in self.named.items() if name.isupper())
        return self.kernel, *constants, *(value is None for value in self.values)

    @property
    def values(self) -> list[Any]:
        return [*self.args, *(self.named[n] for n in self.kernel.arg_names[len(self.args) :])]


_log: contextvars.ContextVar[list[_Launch] | None] = contextvars.ContextVar("log", default=None)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **named: Any) -> None:
    """`kernel[grid](*args, **named)`, in a way that `replay` can see.

    An empty grid only compiles the kernel.
    """
    # Fusion is the default, but Triton 3.9 warns unless it is asked for.
    named = {"enable_fp_fusion": True} | named
    if (log := _log.get()) is None:
        no_tape()
        kernel[grid](*args, **named)
    else:
        log.append(_Launch(kernel, grid, args, named))


def compile_ahead(run: Callable[[], None]) -> None:
    """In a sequence being recorded, also compile what `run` launches, for a later sequence."""
    if (log := _log.get()) is not None:
        kept = len(log)
        run()
        log[kept:] = [x._replace(grid=(0,)) for x in log[kept:]]


_met: set[Hashable] = set()


def _build(log: list[_Launch], types: Hashable) -> list[Any]:
    """In threads if the tensors' types or the kernels' constants are new: it will then compile."""
    firsts = {x.variant: i for i, x in reversed(list(enumerate(log)))}
    jobs = {}
    if (variants := (types, *firsts)) not in _met:
        _met.add(variants)
        triton_key()  # or every thread would hash Triton's library for itself
        device = (driver.active.get_current_device(),)
        threads = ThreadPoolExecutor(initializer=driver.active.set_current_device, initargs=device)
        # In threads, Triton's changes to the warning filters would outlive it. A Python that is
        # shutting down starts no threads.
        with contextlib.suppress(RuntimeError), warnings.catch_warnings(), threads:
            jobs = {i: threads.submit(log[i].build) for i in firsts.values()}
    # Some releases of Python cannot parse source in two threads at once, so a failure is retried.
    built = {i: job.result() for i, job in jobs.items() if job.exception() is None}
    return [built[i] if i in built else x.build() for i, x in enumerate(log)]


class _Recording:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.stream: Callable[[], int] = int
        self.launches: list[Binding] = []

    def record(self, run: Callable[[], None], types: Hashable, addresses: list[int]) -> None:
        log: list[_Launch] = []
        token = _log.set(log)
        try:
            run()
        finally:
            _log.reset(token)
        device = driver.active.get_current_device()
        self.stream = functools.partial(driver.active.get_current_stream, device)
        self.launches = [
            Binding(compiled, x.grid, x.values, addresses)
            for x, compiled in zip(log, _build(log, types), strict=True)
            if compiled is not None and all(x.grid)
        ]
        if not self.launches:
            no_tape()  # they may have been compiled for an absent card

    def repeat(self, addresses: list[int]) -> None:
        with self.lock:
            stream = self.stream()
            for binding in self.launches:
                binding(stream, addresses)


class Repeater:
    """`replay` for a caller that keeps one of these for each set of layouts and settings."""

    def __init__(self, middles: bool = False) -> None:
        self._middles = middles
        self._recordings: dict[Hashable, _Recording] = collections.defaultdict(_Recording)

    def __call__(self, run: Callable[[], None], tensors: Sequence[Tensor | None]) -> None:
        if overridden() or interpreting():
            run()
            return
        addresses, rows = [x.data_ptr() for x in tensors if x is not None], []
        if self._middles:
            rows = [x for x in tensors if x is not None and x.dim() > 1]
            addresses += [x.data_ptr() + x.shape[0] // 2 * x.stride(0) * x.itemsize for x in rows]
        recording = self._recordings[coincidences(addresses)]
        if not recording.launches:
            with recording.lock:
                types = tuple(None if x is None else x.dtype for x in tensors)
                recording.record(run, types, addresses)
        recording.repeat(addresses)
        if (tape := recorder.get()) is not None:
            tape.launched(recording.repeat, [x for x in tensors if x is not None] + rows, addresses)


@functools.lru_cache(maxsize=256)
def _repeater(key: Hashable, middles: bool) -> Repeater:
    return Repeater(middles)


def replay(
    run: Callable[[], None],
    tensors: Sequence[Tensor | None],
    *settings: Hashable,
    middles: bool = False,
) -> None:
    """`run()`, which may only `launch` kernels on views that start where these `tensors` do.

    What it launches must follow from the tensors' layouts and the `settings`. With `middles`,
    a view may also start halfway along a tensor's first axis.
    """
    precision = torch.backends.cuda.matmul.fp32_precision
    _repeater((run.__code__, precision, *settings, *layouts(tensors)), middles)(run, tensors)
