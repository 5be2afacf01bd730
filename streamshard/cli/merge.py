"""`streamshard merge`."""

from __future__ import annotations

from typing import Any

import click

from streamshard.cli import options
from streamshard.cli.terminal import counted, echo


@click.command()
@click.argument("urls", metavar="URL...", nargs=-1, required=True)
@click.option("-o", "--output", "url", metavar="URL", required=True, help="The folder or prefix of the joined dataset.")
@click.option("--append", is_flag=True, help="Add to the dataset at the output, if there is one.")
@click.option("--overwrite", is_flag=True, help="Replace the dataset at the output, if there is one.")
@options.storage
def merge(
    urls: tuple[str, ...], url: str, append: bool, overwrite: bool, storage_options: dict[str, Any] | None
) -> None:
    """Join datasets, in the order given, by copying their shards as they are."""
    from streamshard.storage.redaction import shown
    from streamshard.writing import merge as merging

    samples = merging.merge(urls, url, append=append, overwrite=overwrite, storage_options=storage_options)
    echo(f"{shown(url)} now has {counted(samples, 'sample')}.")
