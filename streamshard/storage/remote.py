"""One URL and its options: every request to it goes through the retry policy."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from streamshard.errors import CorruptDataError
from streamshard.storage import chained_urls, retry
from streamshard.storage.backends import connect, settings
from streamshard.storage.backends.base import Backend
from streamshard.storage.failures import Failure, classify, describe, explain
from streamshard.storage.redaction import scrubbed, shown
from streamshard.storage.refusals import Refusal
from streamshard.storage.responses import Fetched

T = TypeVar("T")
_LEAST_PATIENCE = 0.5
_STRAGGLER = 4  # Times the usual duration.
_CALL_PATIENCE = 2.0
_LOCAL_READS, _REMOTE_READS = 2, 6  # Of bytes that fail their check, before they count as damaged.
# An upload shows no progress, so it gets time by its size: a large one counts as moving at the slow rate.
_SMALL_UPLOAD = 8 << 20
_USUAL_RATE = 1 << 20
_SLOW_RATE = 256 << 10


class Remote:
    """Makes requests under one URL or local path. It pickles, and connects anew in each process."""

    def __init__(self, url: str, options: Mapping[str, Any], deadline: float | None = None) -> None:
        self.url, self.options, self.cache_folder = chained_urls.without_cache(url, options)
        self.deadline = retry.parse_deadline(deadline)
        self._opened: tuple[int, Backend, str] | None = None
        self._surroundings: object = None  # Those in which it was opened.
        self._usual = 0.25

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": None, "_surroundings": None}

    def would_reopen_alike(self) -> bool:
        """Whether a process that starts now would reach the same files, with the same credentials."""
        return self.backend.local or self._surroundings == self._current_surroundings()

    def _current_surroundings(self) -> object:
        """What a new connection depends on beside its options: the settings, and for a chain the working folder."""
        # A chain, such as zip://::data.zip, may end in a relative path.
        return settings(), len(chained_urls.links(self.url)) > 1 and os.getcwd()

    @property
    def backend(self) -> Backend:
        return self._open()[0]

    def path(self, name: str = "") -> str:
        """The backend's own path for a file under the URL, or with no name for the URL itself."""
        backend, root = self._open()
        return backend.path(root, name)

    def url_of(self, name: str = "") -> str:
        """The URL of a file under this one, without secrets, as messages show it."""
        outer, *inner = chained_urls.links(shown(self.url))
        folder, query = chained_urls.split_query(outer)
        folder = folder if folder.endswith("://") else folder.rstrip("/") + "/"
        return "::".join([f"{folder}{name}{query}" if name else outer, *inner])

    def scrub(self, text: str) -> str:
        """The text with `***` for the secrets of this URL, its options and the environment."""
        return scrubbed(text, self.url, self.options)

    def fetch(self, name: str, start: int, end: int | None, count: Callable[[str], None] = lambda _: None) -> Fetched:
        """Reads a range, or with no `end` the whole file."""
        backend, root = self._open()
        path = backend.path(root, name)
        started = time.monotonic()
        patience = min(max(_LEAST_PATIENCE, _STRAGGLER * self._usual), self.deadline / 4)
        fetched = failed = None
        if end is not None:
            try:
                # The policy costs as much as reading a cached block, so it waits for a first failure.
                fetched = backend.fetch_inline(path, start, end, patience)
            except (Refusal, ConnectionError) as error:
                failed = retry.FailedTry(started, error.with_traceback(None))
        if fetched or failed:
            count("requests")
        if fetched is None:
            fetched = self._run(functools.partial(backend.fetch, path, start, end), name, patience, count, 0, failed)
        # An outage must not pass for the usual duration.
        self._usual += (min(time.monotonic() - started, patience / 2) - self._usual) / 8
        return fetched

    def retry_damaged(self, read: Callable[[bool], T]) -> T:
        """Calls `read(again)` a few times while it raises `CorruptDataError`, as bytes can be spoiled on their way."""
        reads = _LOCAL_READS if self.backend.local else _REMOTE_READS
        for number in range(reads - 1):
            with contextlib.suppress(CorruptDataError):
                return read(number > 0)
        return read(True)

    def call(
        self,
        name: str,
        work: Callable[[Any, str], T],
        writes: int | None = None,
        count: Callable[[str], None] = lambda _: None,
    ) -> T:
        """Runs `work(filesystem, path)` with retries. If it changes anything, `writes` is how many bytes it sends."""
        path = self.path(name)
        size = writes or 0
        patience = min(_CALL_PATIENCE + min(size, _SMALL_UPLOAD) / _USUAL_RATE, self.deadline / 4)
        credit = max(0, size - _SMALL_UPLOAD) / _SLOW_RATE
        if writes is not None and not self.backend.atomic:
            patience = math.inf
        elif writes is None and not self.backend.shows_progress:
            credit = retry.LONGEST_WAIT * self.deadline  # It may be a long listing.
        result: T = self._run(functools.partial(self.backend.call, work, path), name, patience, count, credit)
        return result

    def _run(
        self,
        work: Callable[[Any], Any],
        name: str,
        patience: float,
        count: Callable[[str], None],
        credit: float = 0,
        failed: retry.FailedTry | None = None,
    ) -> Any:
        """Runs `work(filesystem)` under the retry policy. `retry.Call` describes the arguments."""
        call = retry.Call(work, self.url_of(name), patience, self.deadline, count, self.scrub, credit)
        return retry.run(call, self.backend, failed)

    def _open(self) -> tuple[Backend, str]:
        """The backend and the URL's root path in it. It connects on the first use in each process."""
        if self._opened is None or self._opened[0] != os.getpid():
            try:
                backend = connect(self.url, self.options)
                self._surroundings = self._current_surroundings()
                self._opened = os.getpid(), backend, backend.root(self.url)
                return self._opened[1:]
            except Exception as error:
                failure = classify(error, local=False)
                detail = describe(error)
            raise explain(Failure.REFUSED if failure is Failure.PASSING else failure, self.url_of(), self.scrub(detail))
        return self._opened[1:]
