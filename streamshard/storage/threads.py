"""Making several requests at once, on threads that end with the call."""

from __future__ import annotations

import contextvars
import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from streamshard.storage.retry import check_cancelled, sibling_failed

T = TypeVar("T")
R = TypeVar("R")
REMOTE_THREADS = 32


def concurrently(work: Callable[[T], R], tasks: Iterable[T]) -> list[R]:
    """Like `map`, for work that mostly waits for a server."""
    given, results = list(tasks), dict[int, R]()
    run_all(lambda number: results.__setitem__(number, work(given[number])), range(len(given)), REMOTE_THREADS)
    return [results[number] for number in range(len(given))]


def run_all(work: Callable[[T], None], tasks: Sequence[T], threads: int) -> None:
    """Runs the tasks on this thread and a few more, which end with the call. The first failure stops the rest."""
    waiting, errors, failed = iter(tasks), list[BaseException](), threading.Event()

    def drain() -> None:
        sibling_failed.set(failed)
        try:
            for task in waiting:
                check_cancelled()
                work(task)
        except BaseException as error:
            errors.append(error)
            failed.set()

    helpers: list[threading.Thread] = []
    try:
        while len(helpers) < min(threads, len(tasks)) - 1 and operator.length_hint(waiting) and not errors:
            run = contextvars.copy_context().run
            helpers.append(threading.Thread(target=run, args=[drain], name="streamshard-range", daemon=True))
            helpers[-1].start()
        contextvars.copy_context().run(drain)
        for helper in helpers:
            helper.join()
        if errors:
            raise errors[0]
    finally:
        failed.set()  # After Ctrl-C here, the others stop retrying.
        errors.clear()  # Their tracebacks hold this list, and a cycle would keep every caller's memory and files.
