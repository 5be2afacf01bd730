"""Progress bars, which are drawn on stderr if that is a terminal."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from streamshard.cli.terminal import echo

if TYPE_CHECKING:
    from rich.progress import Progress

_LOG_SECONDS = 10


@contextlib.contextmanager
def plain_bar(title: str, total: int, **settings: Any) -> Iterator[Callable[[int], None]]:
    """Gives a function that moves the bar on by an amount. The `settings` are those of Rich's Progress."""
    with _bar(**settings) as bar:
        task = bar.add_task(title, total=total)
        yield lambda amount: bar.advance(task, amount)


@contextlib.contextmanager
def logged_bar(*columns: Any, **fields: Any) -> Iterator[Callable[..., None]]:
    """Gives a function that takes a line of text and the bar's new values. A log file gets the line now and then."""
    logged = time.monotonic()
    with _bar(*columns, auto_refresh=False) as bar:
        task = bar.add_task("", total=None, **fields)

        def show(line: str, **values: Any) -> None:
            nonlocal logged
            bar.update(task, refresh=True, **values)
            if bar.disable and time.monotonic() - logged > _LOG_SECONDS:
                logged = time.monotonic()
                echo(line, err=True)

        yield show


def _bar(*columns: Any, **settings: Any) -> Progress:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal, **settings)
