"""Beginning to load a Loader's next iteration before the loop asks for it."""

from __future__ import annotations

import contextlib
import copy
import math
import time
from typing import Any

from streamshard.errors import StreamshardError
from streamshard.loading.stream import Stream, Tally
from streamshard.order.cursor import Position
from streamshard.readers.job import Job
from streamshard.readers.pool import ReaderPool, Steps

_GRACE_SECONDS = 2


class Lookahead:
    """Opens the iterations of a pool of readers, and keeps at most one that was begun early."""

    def __init__(self, pool: ReaderPool) -> None:
        self.pool = pool
        self._early: dict[Position, Steps | None] = {}  # By its start. It is None if beginning it has failed.
        self._expires = math.inf

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has begun nothing."""
        return Lookahead, (self.pool,)

    def prepare(self, job: Job) -> None:
        """Makes this the job of the next iterations, and drops what was begun for another or in a dead reader."""
        if self.pool.is_inherited:
            self._early = {}  # It is the parent's to close.
            self.pool = copy.copy(self.pool)
        if not self.pool.is_ready_for(job):
            self.drop()
            self.pool.restart(job)

    def open(self, start: Position, tally: Tally) -> Steps:
        """The steps from this position to the end of its epoch: those that were begun early, if they start there."""
        early = self._early.pop(start, None) if time.monotonic() < self._expires else None
        self.drop()
        return early or self.pool.open(start, tally)

    def begin(self, start: Position, tally: Tally) -> None:
        """Begins to load the iteration that will probably come next, unless one has begun."""
        if not self._early:
            self._early[start] = None
            with contextlib.suppress(StreamshardError):  # It comes again if that iteration does.
                self._early[start] = self.pool.open(start, tally)

    def rest(self) -> None:
        """Leaves no thread running in this process. What was begun on threads is kept if its first steps come soon."""
        streams = [steps for steps in self._early.values() if isinstance(steps, Stream)]
        if all(stream.wait_idle(_GRACE_SECONDS) for stream in streams):
            # A reader loads on through a long pause, and may give up in an outage that is over by the next iteration.
            self._expires = time.monotonic() + self.pool.retry_deadline / 2
        else:
            self.drop()

    def drop(self) -> None:
        """Closes what was begun early."""
        self._expires = float("inf")  # This also happens as Python exits, when `math` may be gone.
        for steps in filter(None, self._early.values()):
            steps.close()
        self._early.clear()
