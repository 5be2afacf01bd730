"""`streamshard drop`."""

from __future__ import annotations

from typing import Any

import click

from streamshard.cli import options
from streamshard.cli.terminal import echo


@click.command()
@click.argument("url")
@click.argument("fields", metavar="FIELD...", nargs=-1, required=True)
@options.storage
def drop(url: str, fields: tuple[str, ...], storage_options: dict[str, Any] | None) -> None:
    """Remove fields that were added to a dataset. Their files stay for running jobs, until `clean`."""
    from streamshard.curating.dropping import drop_fields
    from streamshard.storage.redaction import shown

    drop_fields(url, fields, storage_options=storage_options)
    echo(f"Dropped {', '.join(fields)} from {shown(url)}. Once no job reads the old values, `clean` frees their space.")
