"""`streamshard clean`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import click
from rich.filesize import decimal

from streamshard.cli import options
from streamshard.cli.terminal import counted, echo


@click.command()
@click.argument("url")
@click.option("--dry-run", is_flag=True, help="List the files, and remove none.")
@click.option("--unfinished", is_flag=True, help="Also remove unfinished work. Any writer that is running then fails.")
@options.storage
def clean(url: str, dry_run: bool, unfinished: bool, storage_options: dict[str, Any] | None) -> None:
    """Remove shards that the dataset does not use, outdated costs and half-written files.

    A run that opened the dataset before an overwrite, a replacement or a drop still reads the old files, so let it
    end first.
    """
    from streamshard.writing import clean as cleaning
    from streamshard.writing.arguments import location

    done = cleaning.clean(
        location(url, "The URL"), dry_run=dry_run, unfinished=unfinished, storage_options=storage_options
    )
    for name in done.removed:
        echo(name)
    echo(f"{'Would remove' if dry_run else 'Removed'} {_files_and_size(done.removed)}.")
    if done.spared:
        echo(f"Spared {_files_and_size(done.spared)} of unfinished work. If that is abandoned, pass --unfinished.")


def _files_and_size(sizes: Mapping[str, int]) -> str:
    """The number of the files and their total size, such as "3 files (1.2 MB)"."""
    return f"{counted(len(sizes), 'file')} ({decimal(sum(sizes.values()))})"
