"""One try at a request, which runs elsewhere or in short steps, so that its caller can stop waiting for it."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import math
import queue
import threading
import time
from collections.abc import Awaitable, Callable, Generator, Mapping
from typing import Any, TypeVar

import fsspec.asyn

from streamshard.storage.refusals import BUSY, Refusal

T = TypeVar("T")
Steps = Generator[bool, None, T]  # Work that pauses about every `STEP` seconds, to say whether it has made progress.
STEP = 0.05
_OWN_PAUSE = 2  # Seconds that gcsfs and huggingface_hub add before they first ask for a page again.
current: contextvars.ContextVar[BackgroundAttempt | None] = contextvars.ContextVar("attempt", default=None)


class Declined(Exception):
    """An inline attempt has met something that it leaves to the next. It does not count as a failure."""


class Attempt:
    """What the retry policy knows of a try."""

    answered = False  # Whether a request of it has succeeded, so that starting again would lose something.
    refusal: Refusal | None = None  # The one that it is waiting out.
    moved = -math.inf  # When it last made progress.
    result: Any = None
    error: BaseException | None = None

    def __init__(self, files: Any) -> None:
        self.files, self.started = files, time.monotonic()

    def drop(self) -> None:
        raise NotImplementedError


class InlineAttempt(Attempt):
    """Runs on its caller's thread, a step at a time, which spares handing the work and the result over."""

    _ended = False

    def __init__(self, steps: Steps[Any], files: Any) -> None:
        super().__init__(files)
        self._steps = steps

    def step(self) -> bool:
        """Works or waits for a moment, and returns whether it has ended."""
        try:
            if not self._ended and next(self._steps):
                self.moved = time.monotonic()
        except StopIteration as end:
            self.result, self._ended = end.value, True
        except Exception as error:
            self.error, self._ended = error, True
        return self._ended

    def drop(self) -> None:
        self._steps.close()


class BackgroundAttempt(Attempt):
    """Puts itself in `ended` when it has a result or an error. A coroutine needs no thread of its own."""

    def __init__(
        self, work: Callable[[Any], Any], files: Any, ended: queue.Queue[Attempt], credit: float, longest_wait: float
    ) -> None:
        super().__init__(files)
        self._work, self._ended, self.longest_wait = work, ended, longest_wait
        if credit:
            self.moved = self.started + credit
        self._dropped = False
        self._tasks: set[asyncio.Task[Any]] = set()
        if inspect.iscoroutinefunction(work):
            asyncio.run_coroutine_threadsafe(self._await(), fsspec.asyn.get_loop())
        else:
            run = contextvars.copy_context().run
            threading.Thread(target=run, args=[self._call], name="streamshard-request", daemon=True).start()

    def adopt_task(self) -> None:
        """Makes the running task end when this attempt is dropped."""
        if task := asyncio.current_task():
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self.end_if_dropped()

    def end_if_dropped(self) -> None:
        if self._dropped:
            raise asyncio.CancelledError

    def drop(self) -> None:
        self._dropped = True
        for task in list(self._tasks):
            task.get_loop().call_soon_threadsafe(task.cancel)

    async def _await(self) -> None:
        current.set(self)
        try:
            self.adopt_task()
            self.result = await self._work(self.files)
        except BaseException as error:
            self.error = error
        self._end()

    def _call(self) -> None:
        current.set(self)
        try:
            self.result = self._work(self.files)
        except BaseException as error:
            self.error = error
        self._end()

    def _end(self) -> None:
        if not self._dropped:
            self._ended.put(self)


def note_progress() -> None:
    if attempt := current.get():
        attempt.end_if_dropped()
        attempt.moved = max(attempt.moved, time.monotonic())


def note_answer(status: int, headers: Mapping[str, str]) -> float:
    """Hears each HTTP answer of a backend that has retries of its own, and raises a busy server's past those.

    In the middle of a listing the backend may repeat the one page instead, after the seconds that this returns.
    """
    if (attempt := current.get()) is None:
        return 0
    if status < 300:
        attempt.answered, attempt.refusal = True, None
        note_progress()
    if status not in BUSY:
        return 0
    attempt.end_if_dropped()
    attempt.refusal = refusal = Refusal(status, headers)
    if not attempt.answered or refusal.wait > attempt.longest_wait:
        raise refusal
    attempt.moved = max(attempt.moved, time.monotonic() + refusal.wait + _OWN_PAUSE)
    return refusal.wait


async def watched(call: Callable[..., Awaitable[Any]], *arguments: Any, **options: Any) -> Any:
    """Makes one of a backend's own requests, such as for a page of a listing, count as progress and be cancellable."""
    if attempt := current.get():
        attempt.adopt_task()
    response = await call(*arguments, **options)
    note_progress()
    return response
