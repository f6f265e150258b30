"""Running contenders: each in a process of its own, which compile together and then take turns."""

import contextlib
import multiprocessing
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from multiprocessing.pool import AsyncResult, Pool
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from tqdm import tqdm

from tests.benchmarks import curves, measure
from tests.benchmarks.rows import Contender, Row


class Entry(NamedTuple):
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


def _record(worker: Pool, job: AsyncResult[Any], seconds: float, result: dict[str, Any]) -> bool:
    """Return whether the worker can go on."""
    try:
        result |= job.get(max(seconds, 0))
    except Exception as error:
        result["failure"] = repr(error)
    if not job.ready():
        worker.terminate()
    return job.ready()


def run(entries: list[Entry], timeout: float) -> Iterator[None]:
    """Yield after each measurement. What fails or stalls gets that as its result."""
    with contextlib.ExitStack() as stack:
        caches = stack.enter_context(tempfile.TemporaryDirectory())
        workers = [stack.enter_context(start_worker([])) for _ in entries]
        pairs = list(zip(workers, entries, strict=True))
        warming = [w.apply_async(measure.warm_up, (x.row, x.contender, caches)) for w, x in pairs]
        priming = [w.apply_async(curves.prime, x[:2]) for w, x in pairs if x.swept]
        deadline = time.monotonic() + timeout
        for (worker, x), job in zip(tqdm(pairs, "compiling"), warming, strict=True):
            _record(worker, job, deadline - time.monotonic(), x.result)
        for primed in priming:
            primed.wait(max(deadline - time.monotonic(), 0))

        for worker, x in tqdm(pairs, "timing"):
            if "failure" not in x.result:
                _record(worker, worker.apply_async(measure.time_prepared), timeout, x.result)
            if "failure" in x.result or not x.swept:
                worker.terminate()
            yield

        swept = [(worker, x) for worker, x in pairs if x.swept and "failure" not in x.result]
        for curve, function, at in tqdm(curves.POINTS if swept else [], "curves"):
            for worker, x in [pair for pair in swept if curves.applies(curve, pair[1].row)]:
                x.result.setdefault(curve, []).append(point := {"at": at})
                job = worker.apply_async(function, (x.row, x.contender, at))
                if _record(worker, job, timeout, point):
                    worker.apply_async(measure.free_memory).wait(timeout)
                else:
                    swept = [pair for pair in swept if pair[0] is not worker]
                yield
