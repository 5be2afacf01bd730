"""`streamshard cat`."""

from __future__ import annotations

import itertools
import re
import sys
from typing import Any

import click

from streamshard.cli import shared_options
from streamshard.cli.terminal import counted, echo, printable_json
from streamshard.errors import SettingsError

_FILLER = -1


def _parse_ids(context: click.Context, parameter: click.Parameter, text: str | None) -> list[int] | None:
    """Brackets and spaces are allowed, so that a printed list can be pasted."""
    try:
        return None if text is None else [int(word) for word in re.findall(r"[^\s,\[\]]+", text)]
    except ValueError:
        raise click.BadParameter("give whole numbers with commas between them, such as 3,17.") from None


@click.command()
@click.argument("url")
@click.option("--limit", metavar="N", type=click.IntRange(min=0), help="Stop after N samples.")
@click.option("--ids", metavar="3,17", callback=_parse_ids, help="Only these samples, counted from 0, in this order.")
@click.option("--with-ids", is_flag=True, help="Add each sample's position, as _id.")
@click.option("--decode", is_flag=True, help="Show tokens as text, and a loss mask as the texts that are learned.")
@click.option("--tokenizer", metavar="bytes|NAME|FILE", help="Decode with this tokenizer. Implies --decode.")
@shared_options.storage_options
def cat(
    url: str,
    limit: int | None,
    ids: list[int] | None,
    with_ids: bool,
    decode: bool,
    tokenizer: str | None,
    storage_options: dict[str, Any] | None,
) -> None:
    """Print samples as JSON Lines in stored order, with bytes as base64."""
    import numpy as np

    from streamshard.inspection import sample_reading
    from streamshard.inspection.as_json import as_json
    from streamshard.inspection.decoding import decoder_of
    from streamshard.source import source

    (stored,) = source.open(url, storage_options=storage_options).view.parts
    decoder = decoder_of(stored, tokenizer, storage_options) if decode or tokenizer is not None else None
    if ids is None:
        parts = sample_reading.read_first(stored, limit)
    else:
        ids = _stored_ids(ids, stored.manifest.samples, stored.store.url)[:limit]
        parts = sample_reading.read_ids(stored, np.array(ids, np.int64))
    samples = itertools.chain.from_iterable(map(sample_reading.as_dicts, parts))
    for id, sample in zip(ids or itertools.count(), samples, strict=False):
        shown = decoder(sample) if decoder else sample
        line = as_json({"_id": id, **shown} if with_ids else shown)
        sys.stdout.buffer.write(printable_json(line).encode() + b"\n")  # JSON Lines is UTF-8 whatever the locale.


def _stored_ids(ids: list[int], samples: int, url: str) -> list[int]:
    for id in ids:
        if not _FILLER <= id < samples:
            raise SettingsError(f"There is no sample {id}: {url} has {samples:,}, counted from 0.")
    if fillers := ids.count(_FILLER):
        echo(f"Left out {counted(fillers, 'filler')} (id -1), which only fills a rank's empty step.", err=True)
    return [id for id in ids if id != _FILLER]
