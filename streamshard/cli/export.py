"""`streamshard export`."""

from __future__ import annotations

from typing import Any

import click
from rich.filesize import decimal

from streamshard.cli import options
from streamshard.cli.terminal import counted, echo, plain_bar


@click.command()
@click.argument("url")
@click.option("-o", "--output", metavar="FILE", required=True, help="A path or URL, such as a.parquet or a.jsonl.gz.")
@click.option("--format", type=click.Choice(["parquet", "jsonl"]), help="Default: by the file's name.")
@click.option("--overwrite", is_flag=True, help="Replace the file, if there is one.")
@options.inputs
@options.storage
def export(
    url: str,
    output: str,
    format: str | None,
    overwrite: bool,
    inputs: str | None,
    storage_options: dict[str, Any] | None,
) -> None:
    """Write a dataset to one Parquet or JSON Lines file."""

    from streamshard.inspection import export as exporting
    from streamshard.source import source
    from streamshard.storage.redaction import shown

    (stored,) = source.open(url, storage_options=storage_options, inputs=inputs).view.parts
    samples = stored.manifest.samples
    with plain_bar("Exporting", samples, redirect_stderr=False) as advance:
        size = exporting.export(stored, output, format, overwrite, storage_options, advance)
    echo(f"Wrote {counted(samples, 'sample')} to {shown(output)}: {decimal(size)}.")
