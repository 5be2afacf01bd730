"""Running chat templates, which are not trusted, in a process with limits on its memory and CPU time."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable
from typing import IO, Any, Generic, TypeVar, cast

from streamshard.errors import InputError, SettingsError, StreamshardError

MAX_MEMORY = 512 << 20
MAX_SECONDS = 5  # for one call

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
        self._owner: int | None = None
        self._was_stopped = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Sandbox, (self._function,)

    def __call__(self, *arguments: Any) -> T:
        """The function's result. Passing a limit is an `InputError`, or a `SettingsError` if time runs out twice."""
        try:
            if self._owner != os.getpid():
                self._start()
            _send(arguments, self._requests)
            reply = pickle.load(self._replies)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            self._owner = None
            raise self._why_it_ended() from None
        except BaseException:
            self._owner = None  # Its late reply must not be taken for that of the next call.
            raise
        self._was_stopped = False
        if isinstance(reply, StreamshardError):
            raise reply
        return cast(T, reply)

    def _start(self) -> None:
        # A fresh interpreter, since a fork would begin with all the memory and the locks of the user's process.
        command = [sys.executable, "-c", _START, *map(str, sys.path)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        self._requests = cast(IO[bytes], self._process.stdin)
        self._replies = cast(IO[bytes], self._process.stdout)
        self._owner = os.getpid()
        weakref.finalize(self, _stop, self._process)
        _send(self._function, self._requests)

    def _why_it_ended(self) -> StreamshardError:
        code = self._process.wait()
        _stop(self._process)
        if code != _OUT_OF_TIME:
            return StreamshardError(f"The process that runs the chat template ended with exit code {code}.")
        if self._was_stopped:
            # Skipping would take this long for every record.
            return SettingsError(f"The chat template takes more than {MAX_SECONDS} s for chat after chat. {_ADVICE}.")
        self._was_stopped = True
        return _past_limit(f"it takes more than {MAX_SECONDS} s")


def serve() -> None:
    """Answers the calls of a `Sandbox` until its process closes the pipe or dies."""
    requests, replies = sys.stdin.buffer, sys.stdout.buffer
    sys.stdout = sys.stderr
    _limit_memory()
    with contextlib.suppress(EOFError, BrokenPipeError):
        function = pickle.load(requests)
        while True:
            _send(_answer(function, pickle.load(requests)), replies)
    os._exit(0)


def _answer(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    _end_after(MAX_SECONDS)
    try:
        return function(*arguments)
    except StreamshardError as error:
        return error
    except MemoryError:
        return _past_limit(f"it needs more than {MAX_MEMORY >> 20} MiB of memory")
    finally:
        _end_after(0)


def _past_limit(problem: str) -> InputError:
    return InputError(f"the chat template raised an error, since {problem}. {_ADVICE} or --on-error skip.")


def _limit_memory() -> None:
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
    pipe.write(pickle.dumps(value))
    pipe.flush()


def _stop(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()
