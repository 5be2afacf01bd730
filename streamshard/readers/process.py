"""A reader process, as the training process sees it."""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import signal
import subprocess
import sys
import time
import warnings
import weakref
from collections.abc import Iterator
from multiprocessing import Pipe, reduction
from multiprocessing.connection import Connection
from typing import Any

import fsspec

import streamshard
from streamshard.errors import StreamshardError
from streamshard.loading.stream import Tally
from streamshard.readers.job import Job
from streamshard.readers.loans import on_loan
from streamshard.readers.memory_file import MemoryFile, past_standard_streams
from streamshard.readers.messages import Delivery, IterationRequest, News

# A fresh interpreter shares no lock with this one, and does not run the user's script again as a spawned one would.
_PROGRAM = """\
import sys
sys.path[:] = sys.argv[3:]
from streamshard.readers.serving import main
main(int(sys.argv[1]), int(sys.argv[2]))"""
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_EXIT_SECONDS = 2
_LONGEST_WAIT = 2_000_000  # Seconds. The system counts a wait's milliseconds in 31 bits.
_TO_GO_ON = "To go on from this step with a new reader, call loader.load_state_dict(loader.state_dict()) and iterate."
_connections: weakref.WeakSet[Connection] = weakref.WeakSet()


class ReaderProcess:
    """Starts a reader that does a job and writes to `file`. It ends with `stop`, this object or this process."""

    def __init__(self, file: MemoryFile, pickled_job: bytes) -> None:
        self._file = file
        self._unsent_job: bytes | None = pickled_job  # Sending it waits for the reader to start.
        self._control, theirs = _connect()
        paths = [*sys.path, os.path.dirname(streamshard.__path__[0])]
        with theirs, _handled_signals_blocked():
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), str(os.getpid()), *paths],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=os.environ | _ONE_THREAD,
                pass_fds=(theirs.fileno(), file.descriptor),
                start_new_session=True,  # Ctrl-C is for the training process, which may go on afterwards.
            )
        self._iterations: weakref.WeakSet[Connection] = weakref.WeakSet([self._control])
        self.stop = weakref.finalize(self, _stop, self._process, self._iterations, file, os.getpid())

    @property
    def is_alive(self) -> bool:
        return self.stop.alive and not _has_ended(self._process)

    def request(self, request: IterationRequest) -> Connection:
        """Begins an iteration, and returns the connection on which it arrives."""
        ours, theirs = _connect()
        self._iterations.add(ours)
        try:
            with theirs:
                self._send_job()
                reduction.send_handle(self._control, theirs.fileno(), self._process.pid)
            ours.send(request)
        except OSError:
            raise self.why_it_ended() from None
        except BaseException:
            self.stop()  # Half a message may have been sent.
            raise
        return ours

    def _send_job(self) -> None:
        """Sends the reader its job and its shared memory, the first time only.

        The job holds credentials, so it goes through the connection, and not by a file or the command line.
        """
        if self._unsent_job:
            file = self._file
            self._control.send(((file.descriptor, file.key, on_loan(file.key)), fsspec.config.conf))
            self._control.send_bytes(self._unsent_job)
            self._unsent_job = None

    def give_up(self, timeout: float) -> StreamshardError:
        """Stops a reader that has kept the loop waiting, and returns the error for that."""
        self.stop()
        return StreamshardError(
            f"The Loader timed out: its reader process {self._process.pid} gave no batch in timeout={timeout:g} "
            f"seconds. If the storage is just slow, raise timeout or leave it out. {_TO_GO_ON}"
        )

    def why_it_ended(self) -> StreamshardError:
        """The error for a connection that has broken."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        code = self._process.returncode
        if code is not None and code < 0:
            cause = f"was killed by signal {-code} ({signal.strsignal(-code)})."
            if -code == signal.SIGKILL:
                cause += " If memory ran out, lower buffer_size or num_workers."
        else:
            cause = "has stopped. Any error of its own is printed above. With num_workers=0, no process is needed."
        return StreamshardError(f"The Loader's reader process {self._process.pid} {cause} {_TO_GO_ON}")


class ReaderIteration:
    """The items of one request, as they arrive. With `singly`, each is a parcel that is not opened yet."""

    def __init__(
        self, reader: ReaderProcess, job: Job, request: IterationRequest, steps: int, tally: Tally, timeout: float
    ) -> None:
        self._reader = reader
        self._stores = job.stores
        self._tally = tally
        self._steps = steps
        self._singly = request.singly
        self._timeout = timeout
        self._connection = reader.request(request)
        self.loading = True

    def __iter__(self) -> Iterator[Any]:
        left = self._steps
        while left:
            deadline = time.monotonic() + self._timeout
            while not (delivery := self._receive(deadline)).steps:
                pass
            left -= delivery.steps
            items = [delivery.parcel] if self._singly else delivery.parcel.open()[::-1]
            del delivery  # From here on, only the items keep their region.
            while items:
                yield items.pop()

    def close(self) -> None:
        self._connection.close()

    def _receive(self, deadline: float) -> Delivery:
        """The reader's next message, acknowledged and with its news passed on. Raises the error that it carries."""
        try:
            if self._timeout and not self._connection.poll(min(deadline - time.monotonic(), _LONGEST_WAIT)):
                raise self._reader.give_up(self._timeout)
            message = self._connection.recv_bytes()
        except (EOFError, OSError):
            raise self._reader.why_it_ended() from None
        delivery: Delivery = pickle.loads(message)  # First, or Ctrl-C could leave its region to nobody.
        with contextlib.suppress(OSError):  # If the reader has died, what it had sent is still good.
            self._connection.send_bytes(b"")
        self.loading = delivery.loading
        self._tally.add(*delivery.tokens)
        if delivery.news:
            self._publish(delivery.news)
        if delivery.error:
            errors = [delivery.error]
            del delivery  # An error in this frame would form a cycle with its own traceback.
            raise errors.pop()
        return delivery

    def _publish(self, news: News) -> None:
        """Repeats a reader's counts, log records and warnings in this process."""
        for store, increases in zip(self._stores, news.counters, strict=True):
            for name, increase in increases.items():
                store.count(name, increase)
        for record in news.records:
            if (log := logging.getLogger(record.name)).isEnabledFor(record.levelno):
                log.handle(record)
        for message, category in news.warnings:
            warnings.warn(message, category, stacklevel=1)


@contextlib.contextmanager
def _handled_signals_blocked() -> Iterator[None]:
    """A process that starts meanwhile never gets the signals that this one handles, and so outlasts them too.

    A scheduler may warn all of a job's processes of its end, and the loop then needs batches until it has saved.
    """
    handled = [number for number in signal.Signals if callable(signal.getsignal(number))]
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, handled)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _connect() -> tuple[Connection, Connection]:
    """The two ends of a new pipe between this process and a reader."""
    ours, theirs = map(_as_connection, Pipe())
    return ours, theirs


def _as_connection(end: Connection) -> Connection:
    """A pipe's end, moved off the descriptors of the standard streams and noted for closing after a fork."""
    with end:
        connection = Connection(past_standard_streams(os.dup(end.fileno())))
    _connections.add(connection)
    return connection


def _has_ended(process: subprocess.Popen[bytes], wait: bool = False) -> bool:
    """Whether a process has ended, which it may `wait` for.

    Ctrl-C can leave the lock of a `Popen` held. Its `poll` then never sees the end, and its `wait` hangs.
    """
    if process.returncode is not None:
        return True
    try:
        return bool(os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT | (0 if wait else os.WNOHANG)))
    except ChildProcessError:  # The program collects its children itself, or ignores SIGCHLD.
        return True


def _stop(
    process: subprocess.Popen[bytes], connections: weakref.WeakSet[Connection], file: MemoryFile, owner: int
) -> None:
    """Kills a reader, closes its connections and frees its memory, but only in the `owner` process."""
    if os.getpid() != owner:
        process.poll()  # A forked child finds that this is no child of its own, and so does not warn of it.
        return
    process.kill()
    _has_ended(process, wait=True)
    process.poll()  # Collects it, which `_has_ended` does not.
    for connection in list(connections):
        connection.close()
    file.trim()


def _close_connections() -> None:
    """Closes a forked child's copies of all connections to readers.

    A closed connection tells a reader that an iteration or its parent has ended, so no fork may keep one open.
    """
    for connection in list(_connections):
        connection.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_connections)
