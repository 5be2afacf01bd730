"""The command that converts some raw files, for a user who has tried to open them as a dataset."""

from __future__ import annotations

import contextlib
import itertools
import re
import shlex
import warnings
from collections.abc import Mapping
from typing import Any

from streamshard.errors import InputError, SettingsError, StreamshardError
from streamshard.format import shard
from streamshard.format.summary import Summary
from streamshard.inputs import registry, splitting
from streamshard.inputs.files import find, relative
from streamshard.inputs.in_place.interface import NotInPlace, not_in_place
from streamshard.inputs.interface import BadRow, Chunk, decode
from streamshard.inputs.options import Options
from streamshard.inputs.tokens import partners
from streamshard.storage.redaction import shown

_LOOKED_AT = 8  # Files. They are enough to tell the format.
_CHUNK_BYTES = 64 << 10


def advice_for(name: str, storage_options: Mapping[str, Any] | None) -> str | None:
    """What to do with a file, folder or glob, if it stands for raw files in a format that can be converted."""
    with warnings.catch_warnings(), contextlib.suppress(StreamshardError, ValueError):
        warnings.simplefilter("ignore")  # The command gives them.
        return _advice(name, storage_options)
    return None


def _advice(name: str, storage_options: Mapping[str, Any] | None) -> str | None:
    """The command for these files, after a trial on the first of them. Raises if they are in no known format."""
    found = relative(name, find(name, storage_options, most=splitting.FEWEST_LISTED))
    ((_, listing),) = partners.gathered([(name, found)], None, _LOOKED_AT)
    format = registry.format_of_input(name, listing, Options(), splitting.first_files(listing, _LOOKED_AT))
    # What is left of a dataset looks like Arrow or protobuf.
    if format.name.startswith("proto") or any(map(shard.NAME.search, listing)):
        return None

    given = re.sub("^-", "./-", shown(name))
    output = _output_for(given)
    words = ["streamshard", "convert", given, "-o", output]
    obstacle = _obstacle(name, storage_options, format.in_place)
    if format.in_place and not isinstance(obstacle, NotInPlace):
        words.append("--in-place")
    options = ", with your options as --storage-options," if storage_options else ","
    advice = f"Run this command once{options} and then open {output!r}. Add --limit 1000 for a first look."
    if obstacle and not isinstance(obstacle, NotInPlace):
        advice += f" But the command needs a change first. {obstacle}"
    return f"{given} is not a dataset, but raw data in the format {format.name}. {advice}\n\n    {shlex.join(words)}"


def _obstacle(name: str, storage_options: Mapping[str, Any] | None, in_place: bool) -> StreamshardError | None:
    """The error that a conversion would meet in the first files or in its first chunk, if any."""
    options = Options(in_place=in_place, limit=1, chunk_bytes=_CHUNK_BYTES)
    try:
        found = splitting.of_files([name], None, options, storage_options, "", _LOOKED_AT if in_place else 1)
        for reader, slice in itertools.islice(found.slices, 1):
            for item in itertools.islice(found.readers[reader].read(slice, options), 1):
                _check(next(iter(decode(item, Summary()))))
    except (InputError, SettingsError) as error:
        return error
    return None


def _check(first: BadRow | Chunk) -> None:
    """Raises what a conversion would for its first bad record or chunk."""
    if isinstance(first, BadRow):
        raise first.error
    if first.placed and not first.placed.values.num_columns:
        raise not_in_place(first.file, "none of its fields lies in it as it is")


def _output_for(name: str) -> str:
    """A folder here, named after the last file or folder in front of any wildcard."""
    fixed = re.sub(r"[^/]*[*?\[{].*", "", name, flags=re.DOTALL).rstrip("/")
    stem = re.match(r"(\w[\w-]*)?", fixed.rpartition("/")[2])
    return f"{stem[0]}-dataset" if stem and stem[0] else "dataset"
