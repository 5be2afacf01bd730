"""The executor that runs loading, ranges and requests on threads, and how their work is cancelled.

`ThreadPoolExecutor` would keep idle threads through a pause or a fork, and Python waits for those threads at exit
before any hook can cancel a request that is being retried.
"""

from __future__ import annotations

import atexit
import contextvars
import functools
import operator
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")
REMOTE_THREADS = 32
_THREAD_PREFIX = "streamshard-executor-"
# The `cancelled` events of all the executors that the running code works for.
_cancellations: contextvars.ContextVar[tuple[threading.Event, ...]] = contextvars.ContextVar("cancel", default=())
_closed_at_exit: weakref.WeakSet[Executor] = weakref.WeakSet()


class Executor:
    """Runs functions in the order given, on up to `max_threads` daemon threads, which end when no work is left."""

    def __init__(self, max_threads: int, name: str) -> None:
        self.cancelled = threading.Event()
        self.exited = False  # An iteration that was left open is closed again, when this module may be gone.
        self._max_threads = max_threads
        self._name = _THREAD_PREFIX + name
        self._process = os.getpid()
        self._waiting: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._working = 0
        self._lock = threading.RLock()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        """Queues the work and returns its future, which is cancelled already if the executor is."""
        future: Future[T] = Future()
        with self._lock:
            if self.cancelled.is_set():  # A thread that started now might outlive `close`.
                future.cancel()
                return future
            self._waiting.put((work, future))
            if self._working < self._max_threads:
                self._working += 1
                thread = threading.Thread(target=self._drain, name=self._name, daemon=True)
                thread.start()
                self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        return future

    def cancel(self) -> None:
        """Drops the work that waits, and makes `check_cancelled` raise in the work that runs."""
        if not self.exited and self._process == os.getpid():
            self.cancelled.set()

    def wait_idle(self, seconds: float) -> bool:
        """Whether its threads run out of work within this time."""
        if self.exited:
            return True
        deadline = time.monotonic() + seconds
        if self._may_wait():
            for thread in self._threads:
                thread.join(max(0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in self._threads)

    def join(self) -> None:
        """Waits until its threads have ended."""
        with self._lock:  # Another thread may be starting one.
            threads = self._threads
        for thread in threads:
            thread.join()

    def close(self) -> None:
        """Cancels the work, and waits for it to stop."""
        self.cancel()
        if self._may_wait():
            self.join()

    def close_at_exit(self) -> None:
        """Has it closed when the program exits, if it is still there."""
        _closed_at_exit.add(self)
        # The newest hook runs first, before others remove the folders and connections that the work uses.
        atexit.unregister(_close_all)
        atexit.register(_close_all)

    def _may_wait(self) -> bool:
        """Whether the caller can safely wait for the threads: not after exit, in a fork or on an executor's thread."""
        if self.exited or self._process != os.getpid():
            return False
        # Garbage collection can close it from one of its own threads, which cannot wait for itself.
        return not threading.current_thread().name.startswith(_THREAD_PREFIX)

    def _drain(self) -> None:
        """Runs waiting work on this thread until none is left."""
        _cancellations.set((self.cancelled,))
        while True:
            try:
                self._run(*self._waiting.get_nowait())
            except queue.Empty:
                with self._lock:
                    if self._waiting.empty():
                        self._working -= 1
                        return

    def _run(self, work: Callable[[], T], future: Future[T]) -> None:
        """Runs the work unless it is cancelled, and gives its result or its error to the future."""
        try:
            check_cancelled()
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
            del future  # The traceback holds this frame, and a cycle would keep the work's pools and pipes alive.


def check_cancelled() -> None:
    """Raises `CancelledError` if the running code works for an executor that has been cancelled."""
    for cancelled in _cancellations.get():
        if cancelled.is_set():
            raise CancelledError


def concurrently(work: Callable[[T], R], tasks: Iterable[T]) -> list[R]:
    """Like `map`, for work that mostly waits for a server."""
    given = list(tasks)
    results: dict[int, R] = {}

    def run(number: int) -> None:
        results[number] = work(given[number])

    run_all(run, range(len(given)), REMOTE_THREADS)
    return [results[number] for number in range(len(given))]


def run_all(work: Callable[[T], None], tasks: Sequence[T], threads: int) -> None:
    """Runs the tasks on this thread and a few more, which end with the call. The first failure stops the rest."""
    waiting = iter(tasks)
    errors: list[BaseException] = []
    others = Executor(threads - 1, "range")

    def drain() -> None:
        """Runs tasks until none is left. A failure is kept, and cancels the other threads."""
        _cancellations.set((*_cancellations.get(), others.cancelled))
        try:
            for task in waiting:
                check_cancelled()
                work(task)
        except BaseException as error:
            errors.append(error)
            others.cancel()

    try:
        for _ in range(min(threads, len(tasks)) - 1):
            if operator.length_hint(waiting):
                others.submit(functools.partial(contextvars.copy_context().run, drain))
        contextvars.copy_context().run(drain)
        others.join()
        if errors:
            raise errors[0]
    finally:
        others.cancel()  # After Ctrl-C here, the others stop retrying.
        errors.clear()  # Their tracebacks hold this list, and a cycle would keep every caller's memory and files.


def _close_all() -> None:
    """Cancels every executor that is to be closed at exit, and waits for their threads."""
    executors = list(_closed_at_exit)
    for executor in executors:
        executor.cancel()
    for executor in executors:
        executor.close()
        executor.exited = True


def cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
