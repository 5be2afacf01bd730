"""Threads that work ahead of a training loop. They end soon after their work, so a pause leaves none behind."""

from __future__ import annotations

import atexit
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

from streamshard.storage import retry

T = TypeVar("T")
_LOADING = ("streamshard-lane", "streamshard-range")
_running: weakref.WeakSet[Background] = weakref.WeakSet()


class Background:
    """Runs functions in the order given, on up to `width` threads. When the program exits, the work is cancelled."""

    def __init__(self, width: int) -> None:
        self._width, self._process = width, os.getpid()
        self._waiting: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._working = 0
        self.exited = False  # A pass that was left open is closed once more, when this module may be gone.
        self._lock, self.cancelled = threading.RLock(), threading.Event()
        _running.add(self)
        # The newest hook runs first, before others remove the folders and connections that the work uses.
        atexit.unregister(_end_all)
        atexit.register(_end_all)

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if self.cancelled.is_set():  # A thread that started now might outlive `close`.
                future.cancel()
                return future
            self._waiting.put((work, future))
            if self._working < self._width:
                self._working += 1
                # Python would wait for any other kind of thread before it ran the hook that cancels the work.
                thread = threading.Thread(target=self._drain, name="streamshard-lane", daemon=True)
                thread.start()
                self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        return future

    def cancel(self) -> None:
        if not self.exited and self._process == os.getpid():
            self.cancelled.set()

    def wait_idle(self, seconds: float) -> bool:
        """Waits this long at most for its threads to run out of work."""
        if self.exited:
            return True
        deadline = time.monotonic() + seconds
        for thread in self._threads_to_wait_for():
            thread.join(max(0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in self._threads)

    def close(self) -> None:
        self.cancel()
        for thread in self._threads_to_wait_for():
            thread.join()

    def _threads_to_wait_for(self) -> list[threading.Thread]:
        # Garbage collection can close it from one of its own threads, which cannot wait for itself.
        if self.exited or self._process != os.getpid() or threading.current_thread().name in _LOADING:
            return []
        with self._lock:  # Another thread may be starting one.
            return self._threads

    def _drain(self) -> None:
        retry.cancelled.set(self.cancelled)
        while True:
            try:
                self._run(*self._waiting.get_nowait())
            except queue.Empty:
                with self._lock:
                    if self._waiting.empty():
                        self._working -= 1
                        return

    def _run(self, work: Callable[[], T], future: Future[T]) -> None:
        try:
            if self.cancelled.is_set():
                raise CancelledError
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
            del future  # The traceback holds this frame, and a cycle would keep the work's pools and pipes alive.


def _end_all() -> None:
    running = list(_running)
    for background in running:
        background.cancel()
    for background in running:
        background.close()
        background.exited = True
