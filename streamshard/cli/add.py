"""`streamshard add`."""

from __future__ import annotations

import time
from typing import Any

import click
from rich.filesize import decimal

from streamshard.cli import options
from streamshard.cli.terminal import counted, echo, logged_bar


@click.command()
@click.argument("url")
@click.argument("files", metavar="[FILE]...", nargs=-1)
@click.option(
    "--on",
    metavar="FIELD",
    multiple=True,
    help="The key by which rows are matched to samples, or _id for their position. Give it twice for its name in the "
    "dataset and then in the files. Default: the rows are in stored order.",
)
@click.option(
    "--missing",
    type=click.Choice(["error", "null"]),
    help="With null, samples may lack a row, and rows a sample. Default: error.",
)
@click.option("--replace", is_flag=True, help="Replace added fields of the same names.")
@click.option("--index", metavar="FIELD", multiple=True, help="Index this new or stored field. Repeatable.")
@options.reading
@options.inputs
@options.storage
def add(url: str, files: tuple[str, ...], index: tuple[str, ...], **flags: Any) -> None:
    """Add the fields in some files to a dataset's samples, or index a field that they have."""
    from rich import progress

    from streamshard.curating.adding import Addition, add_fields
    from streamshard.storage.redaction import shown

    columns = progress.BarColumn(), progress.MofNCompleteColumn(), "samples", progress.TimeRemainingColumn()
    started = time.monotonic()
    with logged_bar(*columns) as update:

        def show(state: Addition) -> None:
            update(f"{state.samples:,} of {counted(state.total, 'sample')}", total=state.total, completed=state.samples)

        done = add_fields(url, files or None, index=index, progress=show, **options.given(flags))
    if done.reused:
        echo(f"Kept {counted(done.reused, 'sample')} from an earlier attempt.", err=True)
    what = f"Added {', '.join(done.fields)} to" if done.fields else f"Indexed {', '.join(index)} in"
    cost = f"{decimal(done.stored_bytes)}, in {time.monotonic() - started:.1f} s"
    echo(f"{what} {counted(done.samples, 'sample')} at {shown(url)}: {cost}.")
