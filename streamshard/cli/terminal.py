"""Printing. Names and values come from anyone's files, so every command prints through here, where text stays text."""

from __future__ import annotations

import contextlib
import json
import re
import shutil
import sys
import textwrap
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from rich.progress import Progress

# C0 and C1 controls, marks that reorder or break a line, and the halves of pairs that stand for a name's stray bytes.
_ACTIVE = r"\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufff9-\ufffb"
_IN_TEXT = re.compile(rf"[\x00-\x1f{_ACTIVE}]")
_IN_JSON = re.compile(f"[{_ACTIVE}]")
_WIDTH = 80
_LOG_SECONDS = 10


def printable(text: object) -> str:
    """One line, with each character that a terminal would act on spelt as Python spells it, such as \\x1b."""
    return _IN_TEXT.sub(lambda found: ascii(found[0])[1:-1], str(text))


def printable_message(text: object) -> str:
    """An error or a warning. Its later lines are indented, so that none can pass for a message of its own."""
    return "\n  ".join(map(printable, str(text).split("\n")))


def printable_json(text: str) -> str:
    """JSON with the same value. JSON itself escapes only the C0 controls."""
    if text.isascii() and "\x7f" not in text:
        return text
    return _IN_JSON.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def echo(line: object = "", err: bool = False) -> None:
    """Prints one line, with escapes for what the terminal would act on or cannot encode."""
    encoding = (sys.stderr if err else sys.stdout).encoding or "utf-8"
    click.echo(printable(line).encode(encoding, "backslashreplace").decode(encoding), err=err)


def echo_wrapped(text: str, indent: str = "", err: bool = False) -> None:
    """Prints a paragraph in lines of up to 80 characters, with `indent` before all but the first."""
    wrapper = textwrap.TextWrapper(_WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
    for line in wrapper.wrap(printable(text)):
        echo(line, err)


def echo_json(value: Any) -> None:
    """Prints a value as strict JSON, in ASCII."""
    click.echo(json.dumps(value, indent=2, allow_nan=False))


def echo_table(headers: Sequence[str] | None, rows: Sequence[Sequence[object]], right: Collection[int] = ()) -> None:
    """Prints a table that fits the terminal. The columns numbered in `right` are figures, and are never folded."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    if not rows:
        return
    columns = []
    for number, header in enumerate(headers or [""] * len(rows[0])):
        is_figure = number in right
        title = Text(printable(header))
        columns.append(Column(title, justify="right" if is_figure else "left", no_wrap=is_figure, overflow="fold"))
    table = Table(*columns, box=None, pad_edge=False, show_header=bool(headers))
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=shutil.get_terminal_size().columns)
    for line in console.render_lines(table, pad=False):
        echo("".join(segment.text for segment in line).rstrip())


def counted(number: int, noun: str) -> str:
    """A number with its noun, such as "1 shard" or "1,200 shards"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def as_arguments(arguments: Mapping[str, Any]) -> str:
    """Arguments as a Python call spells them, such as "seed=0, tail='even'"."""
    return ", ".join(f"{name}={value!r}" for name, value in arguments.items())


@contextlib.contextmanager
def plain_bar(title: str, total: int, **settings: Any) -> Iterator[Callable[[int], None]]:
    """A progress bar. Yields a function that moves the bar on by an amount. `settings` go to Rich's Progress."""
    with _bar(**settings) as bar:
        task = bar.add_task(title, total=total)
        yield lambda amount: bar.advance(task, amount)


@contextlib.contextmanager
def logged_bar(*columns: Any, **fields: Any) -> Iterator[Callable[..., None]]:
    """A progress bar that a log file gets as a line now and then. Yields a function of that line and the new values."""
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
    """A bar that is drawn on stderr, if that is a terminal."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal, **settings)
