"""`streamshard cat`."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable
from typing import Any

import click

from streamshard.cli import options
from streamshard.cli.as_json import as_json
from streamshard.errors import SettingsError

# Up to this many samples are fetched by id, which reads only their blocks. More are streamed.
_FEW = 100


def _parse_ids(context: click.Context, parameter: click.Parameter, text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(word) for word in text.split(",")]
    except ValueError:
        raise click.BadParameter("give whole numbers with commas between them, such as 3,17.") from None


@click.command()
@click.argument("url")
@click.option("--limit", metavar="N", type=click.IntRange(min=0), help="Stop after N samples.")
@click.option("--ids", metavar="3,17", callback=_parse_ids, help="Only these samples, counted from 0, in this order.")
@options.storage_options
def cat(url: str, limit: int | None, ids: list[int] | None, storage_options: dict[str, Any] | None) -> None:
    """Print samples as JSON Lines in stored order, with bytes as base64."""
    from streamshard.reading import source

    dataset = source.open(url, storage_options=storage_options)
    for id in ids or ():
        if not 0 <= id < len(dataset):
            raise SettingsError(f"There is no sample {id}: {url} has {len(dataset):,}, counted from 0.")
    if ids is None and limit is not None and limit <= _FEW:
        ids = list(range(min(limit, len(dataset))))
    samples: Iterable[dict[str, Any]] = itertools.islice(dataset, limit) if ids is None else dataset.take(ids[:limit])
    # JSON Lines is UTF-8 whatever the locale.
    for sample in samples:
        sys.stdout.buffer.write(as_json(sample).encode() + b"\n")
