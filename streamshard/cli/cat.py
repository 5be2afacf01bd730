"""`streamshard cat`."""

from __future__ import annotations

import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from streamshard.cli import options
from streamshard.cli.terminal import counted, echo, printable_json
from streamshard.errors import SettingsError

_FILLER = -1


def _parse_ids(context: click.Context, parameter: click.Parameter, text: str | None) -> list[int] | None:
    """Parses --ids into numbers. Brackets and spaces are allowed, so that a printed list can be pasted."""
    try:
        return None if text is None else [int(word) for word in re.findall(r"[^\s,\[\]]+", text)]
    except ValueError:
        raise click.BadParameter("give whole numbers with commas between them, such as 3,17.") from None


def _local_path(context: click.Context, parameter: click.Parameter, text: str | None) -> Path | None:
    """Parses an option that takes a path on this machine, and no URL."""
    if text is not None and (not text or "://" in text):
        raise click.BadParameter("give a path on this machine.")
    return None if text is None else Path(text).expanduser()


@click.command()
@click.argument("url")
@click.option("--limit", metavar="N", type=click.IntRange(min=0), help="Stop after N samples.")
@click.option("--ids", metavar="3,17", callback=_parse_ids, help="Only these samples, counted from 0, in this order.")
@click.option("--fields", metavar="A,B", multiple=True, help="Only these fields. Repeatable.")
@click.option("--with-ids", is_flag=True, help="Add each sample's position, as _id.")
@click.option("--decode", is_flag=True, help="Show tokens as text, and a loss mask as the texts that are learned.")
@click.option("--tokenizer", metavar="bytes|NAME|FILE", help="Decode with this tokenizer. Implies --decode.")
@click.option(
    "--save", metavar="FOLDER", callback=_local_path, help="Write the media files here, and print their paths."
)
@click.option("--sheet", metavar="FILE.png", callback=_local_path, help="Draw the media on a contact sheet.")
@options.inputs
@options.storage
def cat(
    url: str,
    limit: int | None,
    ids: list[int] | None,
    fields: tuple[str, ...],
    with_ids: bool,
    decode: bool,
    tokenizer: str | None,
    save: Path | None,
    sheet: Path | None,
    inputs: str | None,
    storage_options: dict[str, Any] | None,
) -> None:
    """Print samples as JSON Lines in stored order, with bytes as base64, or save or draw their media."""
    import numpy as np

    from streamshard.cli import cat_media, cat_sheet
    from streamshard.curating.group_files import roots_of
    from streamshard.curating.names import path_of
    from streamshard.format.nested import join_struct, pick
    from streamshard.inspection import sample_reading
    from streamshard.inspection.as_json import as_json
    from streamshard.inspection.decoding import decoder_of
    from streamshard.source import source

    (stored,) = source.open(url, storage_options=storage_options, inputs=inputs).view.parts
    dataset = stored.manifest
    names = _field_names(fields, dataset.summary.schema.names)
    paths = {name: path_of(name, dataset.summary.type, "show") for name in names}
    decoder = decoder_of(stored, tokenizer, storage_options) if decode or tokenizer is not None else None
    if decoder:
        decoder = replace(decoder, fields=tuple(name for name in decoder.fields if name in names))
    if ids is not None:
        ids = _stored_ids(ids, dataset.samples, stored.store.url)[:limit]
    if save or sheet:
        cat_media.check_fields(dataset, names)
    asked = len(ids) if ids is not None else min(limit or 0, dataset.samples)
    drawing = cat_sheet.Sheet(sheet, dataset, asked) if sheet else None

    fetched = roots_of(dataset, [*names, *cat_sheet.LABELS] if sheet else names)
    if ids is None:
        blocks = sample_reading.read_first(stored, limit, fetched)
    else:
        blocks = sample_reading.read_ids(stored, np.array(ids, np.int64), fetched)

    def samples() -> Iterator[tuple[dict[str, Any], Any]]:
        """Each sample's shown fields, and its label for the sheet."""
        for rows in blocks:
            shown = join_struct({name: pick(rows, path) for name, path in paths.items()}, len(rows))
            labels = drawing.labels(rows) if drawing else [None] * len(rows)
            yield from zip(sample_reading.as_dicts(shown), labels, strict=True)

    for id, (sample, label) in zip(ids or itertools.count(), samples(), strict=False):
        if drawing:
            drawing.add(id, label, sample)
        if save:
            sample = cat_media.save(sample, id, save)
        elif drawing and drawing.has_overflowed:
            break
        elif drawing:
            continue
        shown = decoder(sample) if decoder else sample
        line = as_json({"_id": id, **shown} if with_ids else shown)
        sys.stdout.buffer.write(printable_json(line).encode() + b"\n")  # JSON Lines is UTF-8 whatever the locale.
    if drawing:
        drawing.write()


def _field_names(given: Sequence[str], stored: Sequence[str]) -> list[str]:
    """The names in `--fields`, or else all. A stored name may have a comma of its own."""
    names = []
    for text in given:
        names += [text] if text in stored else [name.strip() for name in text.split(",")]
    return names or list(stored)


def _stored_ids(ids: list[int], samples: int, url: str) -> list[int]:
    """The ids without filler. One that the dataset lacks is refused."""
    for id in ids:
        if not _FILLER <= id < samples:
            raise SettingsError(f"There is no sample {id}: {url} has {samples:,}, counted from 0.")
    if fillers := ids.count(_FILLER):
        echo(f"Left out {counted(fillers, 'filler')} (id -1), which only fills a rank's empty step.", err=True)
    return [id for id in ids if id != _FILLER]
