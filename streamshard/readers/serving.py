"""The program of a reader process. It starts in a fraction of a second, and imports torch only to decode pictures."""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import threading
import traceback
import warnings
from collections import deque
from logging.handlers import QueueHandler
from multiprocessing import reduction
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, NoReturn, TypeVar

import fsspec

from streamshard.batching.allocation import allocating
from streamshard.batching.loaded_steps import with_own_samples
from streamshard.batching.spares import spares
from streamshard.errors import StreamshardError
from streamshard.loading.stream import Stream, Tally
from streamshard.orphans import follow_parent
from streamshard.readers.job import Job
from streamshard.readers.memory_file import MemoryFile, Region
from streamshard.readers.messages import Delivery, IterationRequest, News
from streamshard.readers.parcels import Packed, pack
from streamshard.source.shelf import Shelves

T = TypeVar("T")
_POLL_SECONDS = 0.05
_SENDER = "streamshard-sender"
# A message costs the training process about 50 µs, so small steps come many to one. These bound its time to open one.
_MOST_STEPS = 64
_BUFFER_BYTES = 4 << 20
_PICKLE_BYTES = 128 << 10
# These bound the messages that are not acknowledged yet.
_MOST_AHEAD = 4
_FEWEST_AHEAD = 2
_BYTES_AHEAD = 16 << 20


def main(control_descriptor: int, parent: int) -> NoReturn:
    """Serves each iteration on a thread, until the parent closes the control connection or dies."""
    with contextlib.suppress(OSError):
        # A thread of this class that wakes up never pushes the training loop off its core.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    follow_parent(parent)
    control = Connection(control_descriptor)
    with contextlib.suppress(EOFError, ConnectionError):
        file_arguments, settings = control.recv()
        fsspec.config.conf.update(settings)
        file = MemoryFile(*file_arguments)
        job = control.recv()
        reporter = _Reporter(job)
        spares.keeps = True
        shelves: Shelves = {}
        job.import_ahead()
        while True:
            if control.poll(1):
                sender = _Sender(job, file, reporter, shelves, Connection(reduction.recv_handle(control)))
                threading.Thread(target=sender.serve, name=_SENDER, daemon=True).start()
            elif all(thread.name != _SENDER for thread in threading.enumerate()):
                shelves.clear()
                spares.release()
    os._exit(0)


class _Reporter:
    """Collects this process's counters, warnings and log records, which belong to the training process."""

    def __init__(self, job: Job) -> None:
        self._stores = job.stores
        self._reported = [dict(store.counters) for store in self._stores]
        self._warnings: SimpleQueue[tuple[str, type[Warning]]] = SimpleQueue()
        self._records: SimpleQueue[logging.LogRecord] = SimpleQueue()
        self._lock = threading.Lock()
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = lambda message, category, *_: self._warnings.put((str(message), category))
        log = logging.getLogger("streamshard")
        log.setLevel(logging.INFO)
        log.addHandler(QueueHandler(self._records))

    @property
    def has_warnings_or_logs(self) -> bool:
        return not (self._warnings.empty() and self._records.empty())

    def take(self) -> News | None:
        """The counts, warnings and log records since the last call, or None if there are none."""
        with self._lock:
            counters = [dict(store.counters) for store in self._stores]
            if counters == self._reported and not self.has_warnings_or_logs:
                return None
            increases = [
                {name: count - before[name] for name, count in now.items() if count != before[name]}
                for now, before in zip(counters, self._reported, strict=True)
            ]
            self._reported = counters
            return News(increases, _drained(self._warnings), _drained(self._records))

    def put_back(self, news: News) -> None:
        """Keeps news that were never read for the next message."""
        with self._lock:
            for reported, increases in zip(self._reported, news.counters, strict=True):
                reported.update({name: reported[name] - increase for name, increase in increases.items()})
        for warning in news.warnings:
            self._warnings.put(warning)
        for record in news.records:
            self._records.put(record)


def _drained(queue: SimpleQueue[T]) -> list[T]:
    return [queue.get() for _ in range(queue.qsize())]


class _IterationClosed(Exception):
    """The training process wants no more of this iteration."""


class _Sender:
    """Makes the items of one iteration, and sends them a little ahead of the training loop."""

    def __init__(
        self, job: Job, file: MemoryFile, reporter: _Reporter, shelves: Shelves, connection: Connection
    ) -> None:
        self._job = job
        self._file = file
        self._reporter = reporter
        self._connection = connection
        self._shelves = shelves
        self._tally = Tally()
        self._room = 0  # Of a new region. It only grows, since room that is left over costs nothing.
        self._ahead: deque[Region | None] = deque()  # The region of each message that is not acknowledged yet.
        self._unread: deque[News | None] = deque()  # The news in each of them.

    def serve(self) -> None:
        """Answers the connection's request, or sends the error, and frees unread messages once it is closed."""
        with self._connection, contextlib.suppress(_IterationClosed):
            try:
                self._serve(self._receive())
            except _IterationClosed:
                pass
            except BaseException as error:
                self._send(error=_sendable(error))
            while True:
                self._take_acknowledgement()
        for news in filter(None, self._unread):
            self._reporter.put_back(news)
        for region in filter(None, self._ahead):
            self._file.withdraw(region)

    def _serve(self, message: bytes) -> None:
        """Sends all the steps that an `IterationRequest` asks for."""
        request: IterationRequest = pickle.loads(message)
        start = self._job.planner.position_of(request.state)
        start = start.at(start.step + request.offset)
        # Weights that were set once will be set again, and all that was made ahead is then dropped.
        singly = request.singly or start.steering is not None
        stream = self._job.stream(start, request.stride, self._tally, self._shelves, to_send=True)
        with contextlib.closing(stream):
            steps = 1
            while stream.left:
                self._wait_to_send(stream)
                sent, packed = self._send_steps(stream, steps)
                steps = 1 if singly else _steps_after(sent, packed)

    def _wait_to_send(self, stream: Stream[Any]) -> None:
        """Waits until the training loop has use for another message, and the next step is loaded."""
        while self._is_far_ahead():
            self._take_acknowledgement()
        while not stream.wait(_POLL_SECONDS):
            while self._connection.poll():
                self._take_acknowledgement()
            if self._reporter.has_warnings_or_logs:
                self._send()

    def _is_far_ahead(self) -> bool:
        """Whether so many messages are unacknowledged that the next must wait."""
        size = sum(region.end - region.start for region in self._ahead if region)
        return len(self._ahead) >= (_FEWEST_AHEAD if size > _BYTES_AHEAD else _MOST_AHEAD)

    def _send_steps(self, stream: Stream[Any], most: int) -> tuple[int, Packed]:
        """Sends up to `most` steps that are in memory, made in a region. Returns their count too."""
        items: list[Any] = []
        draft = self._file.reserve(self._room)
        try:
            with allocating(draft.empty):
                while len(items) < most and stream.left and stream.wait(0):
                    items.append(next(stream))
        finally:  # The steps before one that fails are still delivered.
            items = with_own_samples(items) if self._job.gives == "steps" else items
            packed = pack(items, self._file, draft=draft)
            self._send(len(items), packed, loading=stream.loading)
        if packed.region not in (None, draft.region):  # The message outgrew its region, and was copied to another.
            self._room = int(1.25 * max(self._room, packed.buffer_bytes + packed.pickle_bytes))
        return len(items), packed

    def _send(
        self, steps: int = 0, packed: Packed | None = None, error: BaseException | None = None, loading: bool = True
    ) -> None:
        """Sends one `Delivery` with any news, and remembers it until it is acknowledged."""
        parcel = packed and packed.parcel
        news = self._reporter.take()
        message = pickle.dumps(Delivery(steps, parcel, error, loading, self._tally.take(), news), 5)
        self._ahead.append(packed.region if packed else None)
        self._unread.append(news)
        try:
            self._connection.send_bytes(message)
        except OSError:
            raise _IterationClosed from None

    def _take_acknowledgement(self) -> None:
        """Waits until the training process has received the oldest message, and forgets that message."""
        self._receive()
        self._ahead.popleft()
        self._unread.popleft()

    def _receive(self) -> bytes:
        try:
            return self._connection.recv_bytes()
        except (EOFError, OSError):
            raise _IterationClosed from None


def _steps_after(steps: int, packed: Packed) -> int:
    """How many steps the next message should have, given what these took."""
    factor = min(2, _BUFFER_BYTES / max(1, packed.buffer_bytes), _PICKLE_BYTES / packed.pickle_bytes)
    return max(1, min(_MOST_STEPS, int(steps * factor)))


def _sendable(error: BaseException) -> BaseException:
    """The error in a form that can be unpickled. One that is not ours shows where in the reader it was raised."""
    if isinstance(error, StreamshardError):
        return error
    details = "In the reader process:\n" + "".join(traceback.format_exception(error))
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        return StreamshardError(details)
    vars(copy)["__notes__"] = [details]
    return copy
