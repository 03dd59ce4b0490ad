"""Jobs on every core, with their results in order. Only a few are ahead, so memory is bounded and Ctrl-C is quick."""

from __future__ import annotations

import gc
import io
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import numpy as np

from augwise.errors import AugwiseError

IMAGES_PER_JOB = 32
MOST_WORKERS = 16  # more would wait for the one thread that takes their results
WORKERS = min(os.cpu_count() or 1, MOST_WORKERS)

_forked_work: Callable[[int], Any]  # set in a worker process


def as_jobs(indices: np.ndarray, size: int = IMAGES_PER_JOB) -> list[np.ndarray]:
    return [indices[first : first + size] for first in range(0, len(indices), size)]


def in_threads(work: Callable[[Any], Any], jobs: Sequence[Any], ahead: int = 0) -> Generator[Any, None, None]:
    """`ahead` is how many jobs may be done before their results are taken. By default it is one for each worker."""
    return _in_order(ThreadPoolExecutor(WORKERS), work, jobs, ahead)


def can_fork() -> bool:
    """A server's threads might hold a lock that the copy then waits for, and a daemon may have no children."""
    is_alone = threading.current_thread() is threading.main_thread() and not multiprocessing.current_process().daemon
    return sys.platform == "linux" and WORKERS > 1 and is_alone


def in_processes(work: Callable[[Any], Any], jobs: Sequence[Any], ahead: int = 0) -> Generator[Any, None, None]:
    """As `in_threads`, for work that is mostly Python. The workers are forked, so only results are pickled."""
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(WORKERS, context, _become_worker, (lambda number: work(jobs[number]),))
    try:
        yield from _in_order(pool, _do_forked_work, range(len(jobs)), ahead)
    except BrokenProcessPool:
        raise AugwiseError(
            "A process that decodes images has died, for lack of memory or on a damaged file. "
            "Run the command again, which goes on where it was."
        ) from None


def _in_order(
    pool: Executor, work: Callable[[Any], Any], jobs: Sequence[Any], ahead: int
) -> Generator[Any, None, None]:
    running: deque[Future] = deque()
    try:
        for job in jobs:
            running.append(pool.submit(work, job))
            if len(running) > max(ahead, WORKERS):
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _become_worker(work: Callable[[int], Any]) -> None:
    global _forked_work
    _forked_work = work
    gc.freeze()  # the parent's garbage may hold a GPU's memory, which a copy cannot free
    sys.stdout = sys.stderr = io.StringIO()  # a progress bar's thread may have held their lock
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """An orphan would wait for jobs for ever, and keep the cache's lock."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _do_forked_work(number: int) -> Any:
    return _forked_work(number)
