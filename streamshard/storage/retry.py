"""The one retry policy: backoff with jitter, a second request for a straggler, and a deadline."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import random
import time
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass
from typing import Any

from streamshard.arguments import is_real
from streamshard.errors import SettingsError, StreamshardError
from streamshard.storage.attempts import RequestAttempt
from streamshard.storage.backends.base import Backend
from streamshard.storage.failures import LIMIT_ADVICE, Failure, classify, describe, explain
from streamshard.storage.refusals import refusal_in
from streamshard.storage.threads import check_cancelled

DEFAULT_DEADLINE = 120.0
LONGEST_WAIT = 10  # Times the deadline, for a wait that is no sign of a fault.
_FREE_WAITS = 3  # So many of the waits that a server asks for do not count towards the deadline.
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 4.0
_QUIET_SECONDS = 10
_POLL_SECONDS = 0.05  # Between two looks at whether the call is cancelled.
_EXPIRED_TRIES = 5  # With credentials that were given as values, which nothing can renew.
_jitter = random.SystemRandom()  # Leaves the trainer's random state alone, and differs between forked workers.


def parse_deadline(seconds: Any) -> float:
    """The retry deadline in seconds: the one given, else STREAMSHARD_RETRY_DEADLINE, else the default."""
    if seconds is None:
        seconds = os.environ.get("STREAMSHARD_RETRY_DEADLINE") or DEFAULT_DEADLINE
        with contextlib.suppress(ValueError):
            seconds = float(seconds)
    if not is_real(seconds) or not float(seconds) > 0:
        name = "retry_deadline (or STREAMSHARD_RETRY_DEADLINE)"
        raise SettingsError(f"{name} must be a positive number of seconds, not {seconds!r}.")
    return float(seconds)


@dataclass(frozen=True)
class Call:
    """One thing to ask of the storage, which may take several attempts."""

    work: Callable[[Any], Any]  # Takes the file system. It must be safe to repeat.
    url: str  # As messages show it.
    patience: float  # Seconds without progress, after which it is sent a second time.
    deadline: float
    count: Callable[[str], None]
    scrub: Callable[[str], str]
    credit: float = 0  # Seconds for which an attempt counts as moving, though it cannot show it.


@dataclass(frozen=True)
class FailedTry:
    """A first try that the caller has made itself. It counts towards the tries and the deadline."""

    started: float
    error: Exception


def run(call: Call, backend: Backend, failed: FailedTry | None = None) -> Any:
    """The result of the first attempt that succeeds. A backend's exception is never chained: it may hold secrets."""
    retrying = _Retrying(call, backend)
    try:
        return retrying.finish(failed)
    finally:
        for attempt in retrying.running:
            attempt.drop()


class _Retrying:
    """The attempts at one call. A slow one is hedged: the first attempt is kept, and the backup is replaced."""

    warned = -math.inf

    def __init__(self, call: Call, backend: Backend) -> None:
        self.call = call
        self.backend = backend
        self.running: list[RequestAttempt] = []
        self.failures: list[Failure] = []
        self.free_waits: list[float] = []
        self.tries = 0
        self.patience = call.patience
        self.detail = "no complete answer"
        self.started = self.not_before = time.monotonic()

    def finish(self, failed: FailedTry | None) -> Any:
        """Makes attempts until one succeeds, and returns its result. Raises at a lasting failure or the deadline."""
        if failed:
            self.started = failed.started
            self.tries = 1
            self._failed(*self._examine(failed.error), files=None)
        while True:
            check_cancelled()
            wait = self._until_due()
            files = None
            try:
                if wait <= 0:
                    files = self.backend.files()
                    self._count_try()
                    if self.backend.direct:
                        return self.call.work(files)
                    self._start(files)
                elif attempt := self._next_ended(min(wait, _POLL_SECONDS)):
                    files = attempt.files
                    return attempt.future.result()
                continue
            except (StreamshardError, MemoryError, futures.CancelledError):
                raise
            except Exception as error:  # Each backend has exceptions of its own.
                failure, asked = self._examine(error)
            self._failed(failure, asked, files)  # Out here, what it raises has no context.

    def _examine(self, error: Exception) -> tuple[Failure, float]:
        """Keeps the error's words. Gives its kind, and the seconds that the server has asked us to wait."""
        self.detail = describe(error)
        refusal = refusal_in(error)
        return classify(error, self.backend.local), refusal.wait if refusal else 0

    def _until_due(self) -> float:
        """Seconds until the next attempt. Raises at the deadline, unless a transfer is still moving."""
        now = time.monotonic()
        deadline = self.call.deadline
        if not self.tries and not self.failures:
            return 0
        if self._is_too_late(now):
            if any(now - attempt.moved < min(10, deadline) for attempt in self.running):
                return _POLL_SECONDS
            for refusal in filter(None, (attempt.refusal for attempt in self.running)):
                self.failures.append(classify(refusal, local=False))
                self.detail = describe(refusal)
            raise self._give_up()
        # A second attempt would repeat every page of a listing, so one that is under way may pause for longer.
        stalled = [max(one.started, one.moved) + self.patience * (4 if one.answered else 1) for one in self.running]
        return max([self.not_before, *stalled]) - now

    def _is_too_late(self, moment: float) -> bool:
        """Whether this moment is past the deadline, not counting the first waits that the server asked for."""
        deadline = self.call.deadline
        return moment - self.started - sum(self.free_waits) > deadline - min(2 * _POLL_SECONDS, deadline / 10)

    def _give_up(self) -> StreamshardError:
        """The error for a call that has run out of time, with its duration and number of tries."""
        last = self.failures[-1] if self.failures else None
        preface = (
            f"gave up after {time.monotonic() - self.started:.1f} s and {self.tries or len(self.failures)} tries: "
        )
        return self._error(last if last in (Failure.EXPIRED, Failure.LIMITED) else Failure.PASSING, preface)

    def _warn(self, ahead: float = 0) -> None:
        """Logs a warning once the trouble, with the wait that is `ahead`, is long enough to be noticed."""
        now = time.monotonic()
        if now + ahead - self.started > _QUIET_SECONDS and now - _Retrying.warned > _QUIET_SECONDS:
            _Retrying.warned = now
            advice = f" {LIMIT_ADVICE}." if self.failures[-1:] == [Failure.LIMITED] else ""
            detail = self.call.scrub(self.detail)
            logging.getLogger("streamshard").warning("Still trying %s: %s.%s", self.call.url, detail, advice)

    def _count_try(self) -> None:
        """Counts a request. The first starts the clock, and a later one is also a retry and may log a warning."""
        if not self.tries and not self.failures:
            self.started = time.monotonic()  # Loading a backend is no fault of the storage.
        else:
            self.call.count("retries")
            self._warn()
        self.tries += 1
        self.call.count("requests")

    def _start(self, files: Any) -> None:
        """Starts an attempt. If two are running, it replaces the newer one and doubles the patience."""
        if len(self.running) > 1:
            self.running.pop().drop()
            self.patience *= 2
        self.running.append(RequestAttempt(self.call.work, files, self.call.credit, LONGEST_WAIT * self.call.deadline))

    def _next_ended(self, seconds: float) -> RequestAttempt | None:
        """Takes out an attempt that ends within this time, if one does."""
        if not self.running:
            time.sleep(seconds)
        futures.wait([attempt.future for attempt in self.running], seconds, futures.FIRST_COMPLETED)
        for attempt in self.running:
            if attempt.future.done():
                self.running.remove(attempt)
                return attempt
        return None

    def _failed(self, failure: Failure, asked: float, files: Any) -> None:
        """Raises, or sets the time of the next attempt. `asked` is the wait that the server has asked for."""
        self.failures.append(failure)
        times = self.failures.count(failure)
        renewable = self.backend.renewable
        if failure in (Failure.EXPIRED, Failure.DENIED, Failure.NO_CREDENTIALS):
            self.backend.renew(files)
            # Some servers deny a key that was replaced, and do not say that it expired.
            again = (renewable or times < _EXPIRED_TRIES) if failure is Failure.EXPIRED else (renewable and times < 2)
        else:
            # A checksum that fails once may have been spoiled on the way.
            again = failure in (Failure.PASSING, Failure.LIMITED) or (failure is Failure.CHECKSUM and times < 2)
        if not again:
            raise self._error(failure)
        if asked:
            if len(self.free_waits) < _FREE_WAITS and asked <= LONGEST_WAIT * self.call.deadline:
                self.free_waits.append(asked)
            elif self._is_too_late(time.monotonic() + asked):
                raise self._give_up()
            self._warn(asked)
        longest = min(_FIRST_PAUSE * 2 ** min(times - 1, 16), _LONGEST_PAUSE, self.call.deadline / 8)
        self.not_before = max(self.not_before, time.monotonic() + asked + _jitter.uniform(longest / 2, longest))

    def _error(self, failure: Failure, preface: str = "") -> StreamshardError:
        """The user's error for this failure, with the last exception's words and without their secrets."""
        return explain(failure, self.call.url, preface + self.call.scrub(self.detail))
