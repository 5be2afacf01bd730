"""`streamshard add`."""

from __future__ import annotations

import time
from typing import Any

import click

from streamshard.cli import convert, shared_options
from streamshard.cli.terminal import counted, echo

_LOG_SECONDS = 10
_READING = {"format", "keep", "drop", "type", "encoding", "text_by", "no_header", "delimiter", "quote", "decimal"}
_READING |= {"skip_lines", "proto", "message", "records", "dtype", "split_on", "workers", "engine"}


@click.command()
@click.argument("url")
@click.argument("files", metavar="[FILE]...", nargs=-1)
@click.option("--on", metavar="FIELD", help="The key by which rows are matched to samples. Default: by position.")
@click.option("--index", metavar="FIELD", multiple=True, help="Index this new or stored field. Repeatable.")
@shared_options.storage_options
def add(url: str, files: tuple[str, ...], **settings: Any) -> None:
    """Add the fields in some files to a dataset's samples, or index a field that they have."""
    from rich import progress
    from rich.console import Console
    from rich.filesize import decimal

    from streamshard.curating.adding import Addition, add_fields
    from streamshard.storage.redaction import shown

    context, console = click.get_current_context(), Console(stderr=True)
    given = {k: v for k, v in settings.items() if context.get_parameter_source(k) != click.core.ParameterSource.DEFAULT}
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), "samples", progress.TimeRemainingColumn()
    started = logged = time.monotonic()
    with progress.Progress(
        *columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=None)

        def show(state: Addition) -> None:
            nonlocal logged
            bar.update(task, total=state.total, completed=state.samples, refresh=True)
            if not console.is_terminal and time.monotonic() - logged > _LOG_SECONDS:
                logged = time.monotonic()
                echo(f"{state.samples:,} of {counted(state.total, 'sample')}", err=True)

        done = add_fields(url, files or None, progress=show, **given)
    if done.reused:
        echo(f"Kept {counted(done.reused, 'sample')} from an earlier attempt.", err=True)
    what = f"Added {', '.join(done.fields)} to" if done.fields else f"Indexed {', '.join(settings['index'])} in"
    cost = f"{decimal(done.stored_bytes)}, in {time.monotonic() - started:.1f} s"
    echo(f"{what} {counted(done.samples, 'sample')} at {shown(url)}: {cost}.")


add.params[-1:-1] = [option for option in convert.convert.params if option.name in _READING]
