"""The ids that a recipe's file excludes. They are stored ids, as `Dataset.ids` gives them, whatever the filters."""

from __future__ import annotations

import codecs
import io

import numpy as np

from streamshard.errors import SettingsError
from streamshard.format.nested import Ints
from streamshard.source.source import Source

_MOST_DIGITS = 18


def parse_ids(data: bytes, url: str) -> Ints:
    """Reads a text file with an id on each line. A # begins a comment."""
    ids = []
    for number, line in enumerate(io.BytesIO(data.removeprefix(codecs.BOM_UTF8)), 1):
        text = line.partition(b"#")[0].strip()
        if text.isdigit() and len(text) <= _MOST_DIGITS:
            ids.append(int(text))
        elif text:
            found = text[:80].decode(errors="replace")
            raise SettingsError(f"{url} line {number}: {found!r} is no id. Write one whole number on each line.")
    return np.array(ids, np.int64)


def without(source: Source, ids: Ints) -> Source:
    """Returns the source less the samples with these stored ids. Ids that it already lacks are ignored."""
    selection = source.population().selections[0]
    if len(ids) and ids.max() >= selection.index.samples:
        raise SettingsError(
            f"exclude has the id {ids.max()}, but the dataset has {selection.index.samples:,} samples, numbered from 0."
        )
    ids, places = np.unique(ids, return_index=True)
    positions = selection.before(ids)
    is_there = selection.before(ids + 1) > positions
    positions = positions[is_there][np.argsort(places[is_there])]  # Their order shows which were added to a file.
    return source.exclude(positions) if len(positions) else source
