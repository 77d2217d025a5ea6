"""The library's one pool of threads, and how many of them this process may use.

The caller always takes part in its own work, and never waits for a thread that has not begun. So
work gets done when it is nested, and also after the main thread has ended, when the pool refuses
new jobs. Unlike the threads of BLAS and of numba, these do not spin while they are idle.
"""

import collections
import concurrent.futures.process  # noqa: F401 (See `_cores`.)
import contextlib
import functools
import itertools
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextvars import ContextVar
from threading import Event
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# Waking a thread takes about as long as the cheapest loop takes over this many entries.
ENTRIES_PER_THREAD = 2**20
# Python acts on Ctrl-C only between compiled calls. The slowest loop needs 0.3 s for this many.
ENTRIES_PER_CALL = 2**27

# In a thread of the pool, this is set once the caller for whom it works has been interrupted.
_interrupted: ContextVar[Event | None] = ContextVar("interrupted", default=None)


def stop_if_interrupted() -> None:
    """Ctrl-C reaches only the main thread, so long work in the pool calls this now and then."""
    if (interrupted := _interrupted.get()) and interrupted.is_set():
        raise CancelledError


def usable_threads() -> int:
    """The cores that this process may use, or fewer if the environment asks for that."""
    for name in ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS"):
        # OpenMP takes a list, whose first number is for the outermost level.
        asked = os.environ.get(name, "").partition(",")[0].strip()
        if asked.isdecimal() and int(asked) > 0:
            return min(int(asked), _cores())
    return _cores()


@functools.cache
def _cores() -> int:
    """The cores within the process's affinity and its container's quota.

    loky needs `concurrent.futures.process`, which cannot be imported once the main thread has
    ended. That is why this module imports it at the top.
    """
    import loky

    return int(loky.cpu_count())


def split_over_threads(
    loop: Callable[..., Result], count: int, entries: int, *args: object
) -> list[Result]:
    """Run ``loop(lo, hi, *args)`` on consecutive parts of range(count), and list the results.

    ``entries`` measures the work, in matrix entries that are read once.
    """
    stop_if_interrupted()
    if entries < 2 * ENTRIES_PER_THREAD or count <= 1:
        return [loop(0, count, *args)]
    threads = min(usable_threads(), entries // ENTRIES_PER_THREAD)
    parts = min(count, threads * math.ceil(entries / (threads * ENTRIES_PER_CALL)))
    ranges = list(itertools.pairwise(count * part // parts for part in range(parts + 1)))
    return map_over_threads(lambda ends: loop(*ends, *args), ranges)


def map_over_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return ``[function(item) for item in items]``, or raise what that would raise."""
    threads = min(len(items), usable_threads()) if len(items) > 1 else 1
    if threads == 1:
        return [function(item) for item in items]
    pending = collections.deque(enumerate(items))
    results: dict[int, Result] = {}
    errors: dict[int, BaseException] = {}

    def work() -> None:
        with contextlib.suppress(IndexError):  # Nothing is pending.
            while True:
                place, item = pending.popleft()
                try:
                    results[place] = function(item)
                except Exception as error:
                    errors[place] = error
                    pending.clear()

    def assist(job: Future[None]) -> None:
        if job.set_running_or_notify_cancel():
            _interrupted.set(interrupted)
            try:
                work()
                job.set_result(None)
            except BaseException as error:
                job.set_exception(error)

    interrupted = _interrupted.get() or Event()
    # The futures are our own, since a job that `submit` refuses may be in its queue all the same.
    jobs: list[Future[None]] = [Future() for _ in range(threads - 1)]
    try:
        # The pool refuses jobs once the main thread has ended, or if the system has no thread left.
        with contextlib.suppress(RuntimeError):
            for job in jobs:
                _pool(os.getpid(), _cores() - 1).submit(assist, job)
        work()
        for job in _join(jobs):
            job.result()  # Raises what `work` does not catch, such as SystemExit.
    except BaseException:
        pending.clear()
        interrupted.set()
        _join(jobs)
        raise
    if errors:
        raise errors[min(errors)]
    return [results[place] for place in range(len(items))]


def _join(jobs: list[Future[None]]) -> set[Future[None]]:
    """Cancel the jobs that have not begun, and return the others once they have ended."""
    return wait([job for job in jobs if not job.cancel()]).done


@functools.cache
def _pool(process: int, size: int) -> ThreadPoolExecutor:
    """One for each process, since a fork keeps the pool and loses its threads."""
    return ThreadPoolExecutor(size, thread_name_prefix="otxp")
