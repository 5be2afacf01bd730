"""Running chat templates, which are not trusted, in a process with limits on its memory and CPU time."""

from __future__ import annotations

import collections
import contextlib
import faulthandler
import itertools
import os
import pickle
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, Generic, TypeVar, cast

from streamshard.errors import InputError, SettingsError, StreamshardError

MAX_MEMORY = 512 << 20
MAX_SECONDS = 5  # for one call

_BATCH_BYTES = 4 << 20
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_ADVICE = "Pass another --chat-template"
_OUT_OF_TIME = 1 if sys.platform == "win32" else -signal.SIGPROF  # The exit code.

T = TypeVar("T")


class Sandbox(Generic[T]):
    """Calls `function` in another process, which starts at the first call and ends with this object.

    A copy in a forked or spawned worker starts its own process.
    """

    def __init__(self, function: Callable[..., T]) -> None:
        self._function = function
        self._ready_pid: int | None = None  # The id of the process that may send the next batch.
        self._last_call_timed_out = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Sandbox, (self._function,)

    def map(self, calls: Iterable[tuple[Any, ...]]) -> Iterator[T | InputError]:
        """Calls the function on each tuple of arguments.

        A call that raises or passes a limit gives its `InputError`.
        """
        waiting = collections.deque(map(pickle.dumps, calls))
        while waiting:
            totals = itertools.accumulate(map(len, waiting))
            fitting = sum(total <= _BATCH_BYTES for total in totals)
            batch = list(itertools.islice(waiting, max(fitting, 1)))
            try:
                for result in self._results(batch):
                    waiting.popleft()
                    yield result
            except (EOFError, BrokenPipeError, pickle.UnpicklingError):
                waiting.popleft()
                yield self._out_of_time()

    def _results(self, batch: list[bytes]) -> Iterator[T | InputError]:
        """Sends pickled calls to the process, which it starts if need be, and yields the replies in order."""
        if self._ready_pid != os.getpid():
            self._start()
        self._ready_pid = None  # If the batch is given up, its late replies must not be taken for those of the next.
        _send(batch, self._requests)
        for unread in reversed(range(len(batch))):
            reply = pickle.load(self._replies)
            self._last_call_timed_out = False
            if not unread:
                self._ready_pid = os.getpid()
            if isinstance(reply, SettingsError):
                raise reply
            yield reply

    def _start(self) -> None:
        """Starts the process that runs the calls."""
        # A fresh interpreter, since a fork would begin with all the memory and the locks of the user's process.
        command = [sys.executable, "-c", _START, *map(str, sys.path)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        self._requests = cast(IO[bytes], self._process.stdin)
        self._replies = cast(IO[bytes], self._process.stdout)
        weakref.finalize(self, _stop, self._process)
        _send(self._function, self._requests)

    def _out_of_time(self) -> InputError:
        """The error for the call in which the process ended. It raises unless that call alone took too long."""
        code = self._process.wait()
        _stop(self._process)
        if code != _OUT_OF_TIME:
            raise StreamshardError(f"The process that runs the chat template ended with exit code {code}.")
        if self._last_call_timed_out:
            # Skipping would take this long for every record.
            raise SettingsError(f"The chat template takes more than {MAX_SECONDS} s for chat after chat. {_ADVICE}.")
        self._last_call_timed_out = True
        return _past_limit(f"it takes more than {MAX_SECONDS} s")


def serve() -> None:
    """Answers the calls of a `Sandbox` until its process closes the pipe or dies."""
    requests = sys.stdin.buffer
    replies = sys.stdout.buffer
    sys.stdout = sys.stderr
    _limit_memory()
    with contextlib.suppress(EOFError, BrokenPipeError):
        function = pickle.load(requests)
        while True:
            for call in pickle.load(requests):
                _send(_answer(function, call), replies)
    os._exit(0)


def _answer(function: Callable[..., Any], call: bytes) -> Any:
    """Runs one pickled call under the limit of CPU time, and returns its result or its error."""
    _end_after(MAX_SECONDS)
    try:
        return function(*pickle.loads(call))
    except StreamshardError as error:
        return error
    except MemoryError:
        return _past_limit(f"it needs more than {MAX_MEMORY >> 20} MiB of memory")
    finally:
        _end_after(0)


def _past_limit(problem: str) -> InputError:
    """The error for a template that has passed a limit of time or memory."""
    return InputError(f"the chat template raised an error, since {problem}. {_ADVICE} or --on-error skip.")


def _limit_memory() -> None:
    """Limits this process's memory to `MAX_MEMORY`, on Linux."""
    if sys.platform == "linux":  # Other systems do not enforce the limit.
        import resource

        limits = [limit for limit in resource.getrlimit(resource.RLIMIT_AS) if limit != resource.RLIM_INFINITY]
        lowest = min([MAX_MEMORY, *limits])
        resource.setrlimit(resource.RLIMIT_AS, (lowest, lowest))


def _end_after(seconds: float) -> None:
    """Ends this process after so much CPU time, even within one long operation. With 0, it goes on."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, seconds)  # With no handler, the signal ends the process.
    elif seconds:
        faulthandler.dump_traceback_later(seconds, exit=True)  # Windows has no timer of CPU time.
    else:
        faulthandler.cancel_dump_traceback_later()


def _send(value: Any, pipe: IO[bytes]) -> None:
    """Writes a pickled value to the pipe, and flushes it."""
    pipe.write(pickle.dumps(value))
    pipe.flush()


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Kills the sandbox's process, and closes its pipes."""
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()
