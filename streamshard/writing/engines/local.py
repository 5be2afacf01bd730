"""Running jobs in processes on this machine."""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import os
import pickle
import signal
import stat
import sys
from collections.abc import Generator, Iterator
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from streamshard.errors import SettingsError, StreamshardError
from streamshard.orphans import follow_parent
from streamshard.storage.threads import cores
from streamshard.writing.engines import Work

_MOST_ON_WINDOWS = 61  # It cannot wait for more pipes at once.


def _forks() -> bool:
    """Whether workers are forked. That is unsafe on macOS, and Windows cannot do it."""
    return sys.platform == "linux" and hasattr(os, "fork") and "fork" in multiprocessing.get_all_start_methods()


def run(work: Work, setup: Any, jobs: Iterator[Any], workers: int | None) -> Generator[Any, None, None]:
    """Runs `work(setup, job)` for each job, in local worker processes or in this one, and yields the events."""
    first = list(itertools.islice(jobs, max(2, workers or cores())))
    count = min(cores() if workers is None else workers, len(first))
    if sys.platform == "win32":
        count = min(count, _MOST_ON_WINDOWS)
    jobs = itertools.chain(iter(first), jobs)
    del first
    # A daemon, such as a DataLoader's worker, may have no children.
    if count < 2 or multiprocessing.current_process().daemon:
        for job in jobs:
            yield from work(setup, job)
        return
    # As in a DataLoader, forking lets a transform be a lambda, and a script do without a __main__ guard.
    context: Any = multiprocessing.get_context("fork" if _forks() else "spawn")
    inherited = (work, setup) if _forks() else None
    processes = {}
    try:
        for _ in range(count):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(inherited, theirs, os.getpid(), count >= cores()))
            process.start()
            processes[ours] = process
            theirs.close()
        if not inherited:
            _send_setup(work, setup, processes)
        yield from _dispatch(jobs, processes)
    finally:
        # Freeing a worker's memory takes a while, so all are killed before any is waited for.
        for process in processes.values():
            process.kill()
        for pipe, process in processes.items():
            process.join()
            pipe.close()


def _send_setup(work: Work, setup: Any, processes: dict[Any, Any]) -> None:
    """Sends the conversion to workers that were started afresh, with a clear error if it cannot be pickled.

    As an argument of the process, a large one would hold up each start until that worker had done its imports.
    """
    try:
        pickled = pickle.dumps((work, setup))
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
        raise SettingsError(
            f"This system starts each worker afresh, and the conversion cannot be sent to one: {error}. "
            "Define the transform at the top level of a module, or pass workers=0."
        ) from error
    for pipe, process in processes.items():
        _exchange(pipe.send_bytes, process, pickled)


def _dispatch(jobs: Iterator[Any], processes: dict[Any, Any]) -> Iterator[Any]:
    """Sends each job to an idle worker, and yields the workers' events as they come."""
    idle, working = list(processes), []
    while True:
        while idle and (job := next(jobs, None)):
            working.append(idle.pop())
            _exchange(working[-1].send_bytes, processes[working[-1]], _pickled(job))
        if not working:
            return
        ready: list[Any] = wait(working)
        for pipe in ready:
            if event := _exchange(pipe.recv, processes[pipe]):
                yield event
            else:
                working.remove(pipe)
                idle.append(pipe)


def _pickled(job: Any) -> bytes:
    """A job as bytes for a worker, with a clear error if its samples cannot be pickled."""
    try:
        return pickle.dumps(job)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        advice = "Give samples that pickle, or pass workers=0."
        raise SettingsError(f"The samples cannot be sent to a worker: {error}. {advice}") from error


def _exchange(call: Any, process: Any, *arguments: Any) -> Any:
    """Calls a send or receive on a worker's pipe. If the worker has died, the error says how."""
    try:
        return call(*arguments)
    except (EOFError, ConnectionError):
        process.join(5)
        if process.exitcode == 1 and not _forks():
            raise StreamshardError(
                "A worker ended with the error that it printed above. This system starts each worker by importing "
                'your script, so call convert under `if __name__ == "__main__":`, define the transform in a file, '
                "or pass workers=0."
            ) from None
        raise StreamshardError(
            f"A worker died with exit code {process.exitcode}, perhaps for lack of memory. Finished work is kept: "
            "run the same command again, with fewer --workers if need be."
        ) from None


def _serve(inherited: tuple[Work, Any] | None, pipe: Any, parent: int, crowded: bool) -> None:
    """A worker's main loop: takes jobs from the pipe, and sends back their events."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent, which ends its workers.
    follow_parent(parent)
    if _forks():
        _reopen_files()
    # Where the variable is set, the library keeps using a thread pool that the fork has left without threads.
    if crowded or "TOKENIZERS_PARALLELISM" in os.environ:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if crowded:
        os.environ["FASTOKENS_BPE_THREADS"] = "1"
    try:
        work, setup = inherited or pipe.recv()
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # Its thread pool does not survive a fork.
        while True:
            for event in work(setup, pipe.recv()):
                pipe.send(event)
            sys.stdout.flush()
            pipe.send(None)
    except (EOFError, ConnectionError):
        os._exit(1)


def _reopen_files() -> None:
    """Gives a forked worker its own position in each open file, or workers would read each other's bytes."""
    for number in (number for number in map(int, os.listdir("/proc/self/fd")) if number > 2):
        with contextlib.suppress(OSError):
            flags = int(Path(f"/proc/self/fdinfo/{number}").read_bytes().partition(b"flags:")[2].split()[0], 8)
            if stat.S_ISREG(os.fstat(number).st_mode) and not flags & (os.O_WRONLY | os.O_APPEND):
                position = os.lseek(number, 0, os.SEEK_CUR)
                own = os.open(f"/proc/self/fd/{number}", flags & os.O_ACCMODE)
                os.lseek(own, position, os.SEEK_SET)
                os.dup2(own, number, os.get_inheritable(number))
                os.close(own)
