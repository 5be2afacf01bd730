"""One try at a request. It runs on another thread, so that its caller can stop waiting for it."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import inspect
import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

import fsspec.asyn

from streamshard.storage.refusals import BUSY, Refusal
from streamshard.storage.threads import Executor

_OWN_PAUSE = 2  # Seconds that gcsfs and huggingface_hub add before they first ask for a page again.
current: contextvars.ContextVar[RequestAttempt | None] = contextvars.ContextVar("attempt", default=None)


class RequestAttempt:
    """Starts `work(files)`: a coroutine on fsspec's event loop, and a plain function on a thread of its own.

    Attributes:
        future: Gets the result or the error.
        answered: Whether a request of it has succeeded, so that starting again would lose something.
        refusal: The refusal that it is waiting out.
        moved: When it last made progress. It counts as moving for its first `credit` seconds.
    """

    def __init__(self, work: Callable[[Any], Any], files: Any, credit: float, longest_wait: float) -> None:
        self.files = files
        self.longest_wait = longest_wait
        self.started = time.monotonic()
        self.moved = self.started + credit if credit else -math.inf
        self.answered = False
        self.refusal: Refusal | None = None
        self._dropped = False
        self._tasks: set[asyncio.Task[Any]] = set()
        self.future: Future[Any]
        if inspect.iscoroutinefunction(work):
            self.future = asyncio.run_coroutine_threadsafe(self._await(work), fsspec.asyn.get_loop())
        else:
            call = functools.partial(contextvars.copy_context().run, self._call, work)
            self.future = Executor(1, "request").submit(call)

    def adopt_task(self) -> None:
        """Makes the running task end when this attempt is dropped."""
        if task := asyncio.current_task():
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self.end_if_dropped()

    def end_if_dropped(self) -> None:
        """Raises `CancelledError` if the caller has given up on this attempt."""
        if self._dropped:
            raise asyncio.CancelledError

    def drop(self) -> None:
        """Cancels its open requests. A plain function ends when it next reports progress."""
        self._dropped = True
        for task in list(self._tasks):
            task.get_loop().call_soon_threadsafe(task.cancel)

    async def _await(self, work: Callable[[Any], Any]) -> Any:
        """Runs a coroutine function as the current attempt, in a task that `drop` can cancel."""
        current.set(self)
        self.adopt_task()
        return await work(self.files)

    def _call(self, work: Callable[[Any], Any]) -> Any:
        """Runs a plain function as the current attempt."""
        current.set(self)
        return work(self.files)


def note_request() -> None:
    """Lets a request that an asynchronous backend is starting, such as for a page of a listing, be cancelled."""
    if attempt := current.get():
        attempt.adopt_task()


def note_progress() -> None:
    """Records that the current attempt is still moving, or ends it if it has been dropped."""
    if attempt := current.get():
        attempt.end_if_dropped()
        attempt.moved = max(attempt.moved, time.monotonic())


def note_answer(status: int, headers: Mapping[str, str]) -> float:
    """Records an HTTP answer, and raises `Refusal` if the server is busy, so that the backend does not retry by itself.

    In the middle of a listing it returns instead the seconds after which the backend may repeat the one page.
    """
    if (attempt := current.get()) is None:
        return 0
    if status < 300:
        attempt.answered = True
        attempt.refusal = None
        note_progress()
    if status not in BUSY:
        return 0
    attempt.end_if_dropped()
    attempt.refusal = refusal = Refusal(status, headers)
    if not attempt.answered or refusal.wait > attempt.longest_wait:
        raise refusal
    attempt.moved = max(attempt.moved, time.monotonic() + refusal.wait + _OWN_PAUSE)
    return refusal.wait
