"""Running contenders in processes, which compile together and then take turns."""

import contextlib
import multiprocessing
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import AsyncResult, Pool
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from tqdm import tqdm

from tests.benchmarks import curves, measure
from tests.benchmarks.rows import Contender, Row

_SLOWEST_FIRST = "fla", "FlashQLA"
# These compile for a length, or choose their kernels by it.
_AT_FULL_LENGTH = "FlashQLA", "FlexAttention"
# Their kernels serve every row, so one process takes all the rows. They get no `curves`.
_ONE_PROCESS = "FlashInfer", "cuDNN"


class Entry(NamedTuple):
    name: str
    row: Row
    contender: Contender
    swept: bool
    """Whether it also gets the `curves`."""
    result: dict[str, Any]
    """To be filled."""


_starting = threading.Lock()


def start_worker(folders: list[Path]) -> Pool:
    """A process that imports from these folders first. A checkout stands for its packages."""
    paths = []
    for folder in map(Path.resolve, folders):
        paths += [*folder.glob("common/src"), *folder.glob("packages/*/src")] or [folder]
    with _starting, mock.patch.object(sys, "path", [*map(str, paths), *sys.path]):
        return multiprocessing.get_context("spawn").Pool(1)


def groups(entries: list[Entry]) -> list[list[Entry]]:
    """The entries of each process, in the order in which they start."""
    found: dict[str | int, list[Entry]] = {}
    for place, x in enumerate(entries):
        found.setdefault(x.name if x.name.startswith(_ONE_PROCESS) else place, []).append(x)
    return sorted(found.values(), key=lambda group: [group[0].name != x for x in _SLOWEST_FIRST])


def _attempt(function: Callable[..., Any], *args: Any) -> dict[str, Any]:
    """A failure goes back as text, since not every peer's exceptions can be pickled."""
    try:
        result = function(*args) or {}
    except Exception as error:
        traceback.print_exc()
        result = {"failure": repr(error)}
    measure.free_memory()
    return result


class Worker:
    """A process that does its jobs in order."""

    def __init__(self, entries: list[Entry], caches: str) -> None:
        self.entries = entries
        others = set(multiprocessing.active_children())
        self.pool = start_worker([])
        (self.process,) = set(multiprocessing.active_children()) - others
        self.submit(measure.use_empty_caches, caches)

    def submit(self, function: Callable[..., Any], *args: Any) -> AsyncResult[Any]:
        return self.pool.apply_async(_attempt, (function, *args))

    def collect(self, job: AsyncResult[Any], deadline: float) -> dict[str, Any]:
        """The job's result or failure. A process that is still at it by the deadline is ended."""
        while not job.ready() and self.process.is_alive() and time.monotonic() < deadline:
            job.wait(0.1)
        if job.ready():
            return job.get()
        failure = "out of time" if time.monotonic() >= deadline else "its process ended"
        self.pool.terminate()
        return {"failure": failure}

    def call(self, timeout: float, function: Callable[..., Any], *args: Any) -> dict[str, Any]:
        if not self.process.is_alive():
            return {"failure": "its process ended"}
        return self.collect(self.submit(function, *args), time.monotonic() + timeout)


Jobs = list[tuple[Worker, Entry]]


def _stop(workers: list[Worker]) -> None:
    with ThreadPoolExecutor(max(len(workers), 1)) as threads:
        list(threads.map(lambda worker: worker.pool.terminate(), workers))


def _is_swept(entry: Entry) -> bool:
    return entry.swept and not entry.name.startswith(_ONE_PROCESS) and "failure" not in entry.result


@contextlib.contextmanager
def compiled(entries: list[Entry], timeout: float, save: Callable[[], object]) -> Iterator[Jobs]:
    """Compile and check everything at once, calling `save` after each result.

    Inside, the GPU is idle, and each entry has its worker or, as its result, a failure.
    """
    workers: list[Worker] = []
    with tempfile.TemporaryDirectory() as caches, contextlib.ExitStack() as stack:
        stack.callback(_stop, workers)
        deadline = time.monotonic() + timeout
        pending = []
        for group in groups(entries):
            workers.append(worker := Worker(group, caches))
            for x in group:
                shorten = x.name not in _AT_FULL_LENGTH
                job = worker.submit(measure.warm_up, x.row, x.contender, shorten, caches)
                pending.append((worker, x, job))
                if _is_swept(x):
                    pending.append((worker, x, worker.submit(curves.prime, x.row, x.contender)))
        for worker, x, job in tqdm(pending[::-1], "compiling"):
            x.result.update(worker.collect(job, deadline))
            save()
        owners = {id(x): worker for worker in workers for x in worker.entries}
        yield [(owners[id(x)], x) for x in entries]


def take_turns(jobs: Jobs, timeout: float, save: Callable[[], object]) -> None:
    """Time each entry and then sweep the `curves`, calling `save` after each result."""
    for worker, x in tqdm(jobs, "timing"):
        if "failure" not in x.result:
            x.result.update(worker.call(timeout, measure.costs, x.row, x.contender))
            save()

    swept = [(worker, x) for worker, x in jobs if _is_swept(x)]
    _stop(list({worker for worker, x in jobs if not _is_swept(x)}))
    for curve, function, at in tqdm(curves.POINTS if swept else [], "curves"):
        for worker, x in [pair for pair in swept if curves.applies(curve, pair[1].row)]:
            point = {"at": at} | worker.call(timeout, function, x.row, x.contender, at)
            x.result.setdefault(curve, []).append(point)
            save()
