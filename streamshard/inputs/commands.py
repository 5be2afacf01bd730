"""The command that converts some raw files, for a user who has tried to open them as a dataset."""

from __future__ import annotations

import re
import shlex
import warnings
from collections.abc import Mapping
from typing import Any

from streamshard.errors import StreamshardError
from streamshard.format import shard
from streamshard.inputs import splitting
from streamshard.inputs.files import find, relative
from streamshard.inputs.options import Options
from streamshard.inputs.tokens import partners
from streamshard.storage.redaction import shown

_LOOKED_AT = 64  # Files. They are enough to tell the format.
_COMPRESSED_TARS = (".tgz", ".tbz", ".tbz2", ".txz", ".tzst")


def advice_for(name: str, storage_options: Mapping[str, Any] | None) -> str | None:
    """What to do with a file, folder or glob, if it stands for raw files in a format that can be converted."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The command gives them.
            found = relative(name, find(name, storage_options, most=_LOOKED_AT))
            ((_, listing),) = partners.gathered([(name, found)], None)
            first = splitting.first_files(listing, _LOOKED_AT)
            format = splitting.format_of(name, listing, Options(), first)
    except (StreamshardError, ValueError):
        return None
    # What is left of a dataset looks like Arrow or protobuf.
    if format.name.startswith("proto") or any(map(shard.NAME.search, listing)):
        return None

    given = re.sub("^-", "./-", shown(name))
    output = _output_for(given)
    words = ["streamshard", "convert", given, "-o", output]
    compressed = any(partners.is_compressed(file) or file.suffix in _COMPRESSED_TARS for file in first.values())
    if format.in_place and not compressed:
        words.append("--in-place")
    options = ", with your options as --storage-options," if storage_options else ","
    return (
        f"{given} is not a dataset, but raw data in the format {format.name}. Run this command once{options} and "
        f"then open {output!r}. Add --limit 1000 for a first look.\n\n    {shlex.join(words)}"
    )


def _output_for(name: str) -> str:
    """A folder here, named after the last file or folder in front of any wildcard."""
    fixed = re.sub(r"[^/]*[*?\[{].*", "", name, flags=re.DOTALL).rstrip("/")
    stem = re.match(r"(\w[\w-]*)?", fixed.rpartition("/")[2])
    return f"{stem[0]}-dataset" if stem and stem[0] else "dataset"
