"""Checking a Dataset's `decode` against its source and its other arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from streamshard.batching.fields import Field
from streamshard.decode.decoder import Decoder
from streamshard.errors import SettingsError
from streamshard.format.manifest import Manifest
from streamshard.source.source import Source
from streamshard.source.views.counted import Count, Counts


def check_decoders(given: Any, fields: Sequence[Field], group_by: str | None, open_ended: bool) -> dict[str, Decoder]:
    """Checks `decode=`, and returns the decoder of each field.

    Its libraries must be installed, a size for each group needs `group_by`, and the field must hold files. A
    `sample_transform` may make any field, so with one they are `open_ended` and that last check is left out.
    """
    if given is None:
        return {}
    if not (isinstance(given, Mapping) and all(isinstance(decoder, Decoder) for decoder in given.values())):
        raise SettingsError(
            f'decode must be a dict of decoders by field, such as {{"data": ss.decode.Image(224)}}, not {given!r:.80}.'
        )
    types = {field.name: field.type for field in fields}
    with_files = ", ".join(name for name, kind in types.items() if _holds_files(kind)) or "none"
    for name, decoder in given.items():
        decoder.check_libraries()
        if not (open_ended or (name in types and _holds_files(types[name]))):
            raise SettingsError(
                f"decode names {name!r}, which is no field of bytes. Those are: {with_files}. For a field of paths, "
                "convert with --file."
            )
        if decoder.groups is not None and not (group_by in types or group_by == "_source"):
            raise SettingsError(
                f'The decoder of "{name}" has a size for each group, so the Dataset needs group_by=, and that field '
                "must be selected."
            )
    return dict(given)


def as_delivered(source: Source, decoders: Mapping[str, Decoder], multiple: int) -> Source:
    """The source with the lengths that its samples have once they are decoded, which is what a budget must count."""
    return source.counting([_counts(part.manifest, decoders, multiple) for part in source.view.parts])


def _counts(manifest: Manifest, decoders: Mapping[str, Decoder], multiple: int) -> Counts:
    """For each stored length that decoding changes, how much of it each decoder delivers."""
    stored = {manifest.indexing.length, *manifest.indexing.further_lengths, *manifest.index_fields}
    counts: dict[str, list[Count]] = {}
    for field, decoder in sorted(decoders.items()):
        for length, count in decoder.counts(multiple).items():
            own = f"{field.removesuffix('_data')}_{length}"  # Where a table names several files, each has its own.
            counts.setdefault(own if own in stored else length, []).append(count)
    return {name: ways for name, ways in counts.items() if name in stored and set(ways) != {Count()}}


def _holds_files(kind: pa.DataType) -> bool:
    """Whether values of this type are bytes, Hugging Face's media structs, or lists of either."""
    if pa.types.is_list(kind):
        kind = kind.value_type
    if pa.types.is_struct(kind):
        return not {"bytes", "array"}.isdisjoint(field.name for field in kind)
    return bool(pa.types.is_binary(kind))
