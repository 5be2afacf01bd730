"""One try at a request, which runs elsewhere so that its caller can stop waiting for it."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import math
import queue
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import fsspec.asyn

from streamshard.storage.refusals import BUSY, Refusal

_OWN_PAUSE = 2  # Seconds that gcsfs and huggingface_hub add before they first ask for a page again.
current: contextvars.ContextVar[Attempt | None] = contextvars.ContextVar("attempt", default=None)


class Attempt:
    """Puts itself in `ended` when it has a result or an error. A coroutine needs no thread of its own."""

    def __init__(
        self, work: Callable[[Any], Any], files: Any, ended: queue.Queue[Attempt], credit: float, longest_wait: float
    ) -> None:
        self.files, self._work, self._ended, self.longest_wait = files, work, ended, longest_wait
        self.answered = False  # Whether a request of it has succeeded, so that starting again would lose something.
        self.refusal: Refusal | None = None  # The one that it is waiting out.
        self.started = time.monotonic()
        self.moved = self.started + credit if credit else -math.inf  # When it last made progress.
        self.result: Any = None
        self.error: BaseException | None = None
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
